"""Programs, the ranks that run them, and what is captured there.

The modules that the calling process needs (``program``, ``tracer``, ``processes.client``) import
no torch; only ranks pay for it.
"""
