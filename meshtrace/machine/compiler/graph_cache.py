"""Keeps ranks off AOTAutograd's cache on disk, whose keys are the same for all of them."""

from contextlib import AbstractContextManager

from meshtrace._torch import patches


def without_graph_cache() -> AbstractContextManager[None]:
    """Neither read nor write the cache, whatever torch's options say."""
    return patches.NO_GRAPH_CACHE.applied(lambda _: lambda: False)
