"""Reading gloo's errors, which are plain RuntimeErrors that only their text tells apart."""

import re

_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Read error|Timed out waiting|Failed to recv"
    r"|connectFullMesh|DistNetworkError|DistStoreError"
)


def says_a_peer_is_gone(error: str) -> bool:
    """Whether the first line of an error only says that another rank has gone."""
    return bool(_PEER_IS_GONE.search(error.partition("\n")[0]))


def comes_from_gloo(error: str) -> bool:
    return "gloo" in error.partition("\n")[0]
