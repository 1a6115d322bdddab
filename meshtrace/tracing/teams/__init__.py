"""The running ranks of one plan, among simulated peers or on gloo."""
