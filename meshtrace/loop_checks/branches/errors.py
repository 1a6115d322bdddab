"""Whether an error in a trial is one that the real rank would meet too."""

import dis
import errno

from meshtrace._torch import frames
from meshtrace.tracing.failures.failure import chain


def is_raised_on_purpose(error: BaseException) -> bool:
    """Return whether a ``raise`` or an ``assert`` of the user's began it."""
    last = chain(error)[-1].__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not frames.is_own_file(frames.file_of(last.tb_frame)):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def is_cut_off(error: BaseException) -> bool:
    """Return whether it comes from a socket or a pipe of the rank's, which a trial lacks."""
    return any(
        isinstance(link, EOFError) or getattr(link, "errno", None) == errno.ENOTSOCK
        for link in chain(error)
    )
