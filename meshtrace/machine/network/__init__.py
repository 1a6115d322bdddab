"""A rank's peers: gloo over loopback, or simulated ones that pass on the values that they know."""
