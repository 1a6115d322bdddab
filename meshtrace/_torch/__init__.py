"""All that meshtrace takes from torch's private parts, and all that it changes in torch.

No other folder imports a private name of torch's, so an upgrade is mended here. The names lose
their leading underscore on the way. ``frames``, ``patches``, ``patching`` and ``version`` load no
torch, so the calling process may use them.
"""
