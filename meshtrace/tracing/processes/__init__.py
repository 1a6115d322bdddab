"""The caller's handles on the process tree behind every rank.

    caller -- server (torch imported and warm) -- loader (the user's code loaded) -- ranks

Each fork talks to the caller over sockets of its own. A process dies when the caller closes its
socket, so nothing outlives the caller, however that ends.
"""
