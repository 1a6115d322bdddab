"""A ``cuda`` device with no GPU. Its tensors are ordinary ones, and its memory is the host's.

``device.plug_in`` is the way in. docs/reference/machine.md tells how it works.
"""
