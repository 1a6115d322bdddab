"""The fence on Linux: seccomp stops each call on a path or an address, and the gatekeeper answers.

Landlock backs that up, by refusing any write outside the scratch folder that still gets through.
Neither needs a privilege or a namespace.
"""
