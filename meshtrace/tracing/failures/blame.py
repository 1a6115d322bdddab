"""Whether an exception is the job's, or comes from the way that we run it.

Most of the job's own errors pass through our code, since that runs every op. So our frame in a
traceback proves nothing by itself.
"""

import dis
import linecache
import re
from collections.abc import Sequence
from types import FrameType, TracebackType

from meshtrace._torch.frames import CodeOwner, file_of, owner_of

#: What Python raises for a slip in the code, and torch hardly ever for a bad call.
_SLIPS = (AttributeError, LookupError, NameError, TypeError, ArithmeticError, StopIteration)
_BROKEN_INVARIANT = re.compile(r"INTERNAL ASSERT FAILED|please report a bug to PyTorch")
#: With these, torch says that it has no GPU, although the job's machine does.
_LACKS_A_GPU = re.compile(
    r"not compiled with (CUDA|cuDNN|NCCL)|No CUDA GPUs|no NVIDIA driver|CUDA driver version"
    r"|Cannot re-initialize CUDA|without ATen_cuda|dummy base class"
    r"|not linked with support for cuda"
    r"|'torch\._C[\w.]*' has no attribute '_?(cuda|cudnn|nccl)|DispatchStub: missing kernel"
    r"|with arguments from the '\w*CUDA' backend|libcu\w+\.so|cuDNN error: "
    r"|CUDA error: (?!invalid device ordinal|operation not permitted when stream is capturing)"
)
#: With these, torch says that it cannot work out an op's shapes without its values.
_LACKS_SHAPES = re.compile(
    r"UnsupportedOperatorException|UnsupportedFakeTensorException|no fake impl|no abstract impl"
    r"|with arguments from the '\w*Meta' backend|There was no fake impl"
)
_WATCHING = ("Stream.emit", "CallReader.read")
_FAKING = "Shapes."
#: So many of the innermost frames show whose code has called itself without end.
_RECURSION = 400


def is_ours(error: BaseException, *, has_gpus: bool) -> bool:
    text, stack = f"{type(error).__name__}: {error}", _stack(error.__traceback__)
    ours = [frame.f_code.co_qualname for frame, _, _ in stack if _is_our_frame(frame)]
    if _BROKEN_INVARIANT.search(text) or (has_gpus and _LACKS_A_GPU.search(text)):
        return (
            not stack
            or owner_of(file_of(stack[-1][0])) is not CodeOwner.USER
            or not _raises(*stack[-1])
        )
    if _LACKS_SHAPES.search(text) and any(name.startswith(_FAKING) for name in ours):
        return True
    if isinstance(error, AttributeError) and _is_a_stand_in(error.obj):
        return True
    if isinstance(error, RecursionError):
        circle = [owner_of(file_of(frame)) for frame, _, _ in stack[-_RECURSION:]]
        return CodeOwner.USER not in circle and circle.count(CodeOwner.MESHTRACE) > len(circle) / 8
    if isinstance(error, MemoryError) or not isinstance(error, Exception):
        return False
    if (
        any(name in _WATCHING for name in ours)
        and owner_of(file_of(stack[-1][0])) is not CodeOwner.USER
    ):
        return True
    inner = [each for each in stack if owner_of(file_of(each[0])) is not CodeOwner.PYTHON]
    if not inner or not _is_our_frame((last := inner[-1])[0]):
        return False
    if _raises(*last):
        return linecache.getline(file_of(last[0]), last[2]).lstrip().startswith("assert ")
    return isinstance(error, _SLIPS) and not _passes_a_call_on(*last)


def _stack(link: TracebackType | None) -> Sequence[tuple[FrameType, int, int]]:
    """Return each frame, with the instruction and the line at which the exception left it."""
    stack = []
    while link is not None:
        stack.append((link.tb_frame, link.tb_lasti, link.tb_lineno))
        link = link.tb_next
    return stack


def _is_our_frame(frame: FrameType) -> bool:
    return owner_of(file_of(frame)) is CodeOwner.MESHTRACE


def _raises(frame: FrameType, instruction: int, _: int) -> bool:
    return dis.opname[frame.f_code.co_code[instruction]] in ("RAISE_VARARGS", "RERAISE")


def _passes_a_call_on(frame: FrameType, instruction: int, _: int) -> bool:
    """Return whether the frame only hands on its caller's arguments, as in ``op(*args)``."""
    is_spread = dis.opname[frame.f_code.co_code[instruction]] == "CALL_FUNCTION_EX"
    is_ours_to_call = frame.f_globals["__name__"].startswith(
        ("meshtrace.workloads", "meshtrace.exporting", "meshtrace.sharding", "meshtrace.opaque")
    )
    return is_spread or is_ours_to_call or frame.f_code.co_name == "__getattr__"


def _is_a_stand_in(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    if kind.__name__ == "Properties":  # A GPU's properties are all there.
        return False
    return kind.__module__.startswith("meshtrace.machine") or kind.__name__ == "FakeProcessGroup"
