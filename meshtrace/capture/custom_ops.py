"""Collectives inside the kernels of custom ops.

With values a kernel runs, and its collectives are seen like any others. With blank tensors
only the op's fake implementation would run, so we find out by running the kernel ourselves: on
copies of the blanks and, if it needs data, on made-up values.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Literal

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.comm_ops import NAMESPACES
from meshtrace._torch.dispatch import (
    CPU_KEYS,
    OPDEFS,
    OpOverload,
    disable_current_modes,
    forbid_data_pointer,
    tree_map_only,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands
from meshtrace._torch.registration import has_cpu_kernel
from meshtrace._torch.storages import is_blank
from meshtrace.capture.kernel_names import names_a_collective, only_computes, turns_modes_off
from meshtrace.capture.stream import Stream

Kernel = Callable[..., object]
#: A kernel is tried on real tensors only if its operands take no more than this.
_MAX_TRIAL_BYTES = 64 << 20
#: The namespaces of our stand-ins and of other CUDA kernels that are known not to communicate.
_ONLY_COMPUTING = ("meshtrace_kernels", "xformers_flash", "bitsandbytes")
_TRIAL_VALUES = (0, 1, -1)
_FOR_ANY_DEVICE = (None, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

#: Kernels that the user's code gave to ``Library.impl``, by op and dispatch key.
_registered: dict[str, dict[str | None, Kernel]] = {}


class Communicates(BaseException):
    """Ends a trial at its first collective. A kernel's own ``except Exception`` lets it pass."""


def remembering_kernels() -> AbstractContextManager[None]:
    """Keep each Python kernel that is registered, since the dispatcher does not give it back."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def impl(
            library: torch.library.Library,
            op_name: str | OpOverload,
            fn: Kernel,
            dispatch_key: str = "",
            **options: object,
        ) -> None:
            original(library, op_name, fn, dispatch_key, **options)
            if frames.is_user_file(_file_of(fn := _without_torchs_wrapper(fn))):
                fn = partial(fn, CPU_KEYS) if options.get("with_keyset") else fn
                name = op_name if isinstance(op_name, str) else op_name.name()
                name = name if "::" in name else f"{library.ns}::{name}"
                _registered.setdefault(name, {})[dispatch_key or library.dispatch_key] = fn

        return impl

    return patches.CUSTOM_KERNELS.applied(wrap)


def _without_torchs_wrapper(kernel: Kernel) -> Kernel:
    """Return the user's own kernel.

    ``register_kernel`` registers a function of its own, whose closure holds the user's.
    """
    inner = inspect.unwrap(kernel)
    is_torchs = inspect.isfunction(inner) and frames.torch_module(inner.__code__.co_filename)
    return frames.closure_of(inner).get("func", kernel) if is_torchs else kernel


def _file_of(kernel: Kernel) -> str:
    """Return the file of a function, or of what a partial or a callable object runs."""
    function = inspect.unwrap(getattr(kernel, "func", kernel))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else "<built-in>"


@cache
def python_kernel(op: OpOverload, on_gpus: bool = False) -> Kernel | None:
    """Return an op's Python kernel.

    torch's own ops have none, except those of its distributed package.
    """
    if op.namespace in NAMESPACES or op.namespace in _ONLY_COMPUTING:
        return None
    kernels = dict(_registered.get(op.name(), {}))
    if definition := OPDEFS.get(op.name()):
        # Each is a wrapper, whose closure holds the function that was registered.
        for device, wrapper in definition._backend_fns.items():
            kernels[device] = frames.closure_of(inspect.unwrap(wrapper))["fn"]
    keys = ("cpu", "CPU", *_FOR_ANY_DEVICE, "cuda", "CUDA")[:: -1 if on_gpus else 1]
    kernel = next((kernels[key] for key in keys if key in kernels), None)
    module = frames.torch_module(file := _file_of(kernel)) if kernel else ""
    return None if module and not frames.DISTRIBUTED.holds(file) else kernel


class ReadsValues(Exception):
    """Raised in a kernel that is being tried out on blanks, where it looks at their values."""


class CustomOps:
    def __init__(self, mode: LocalMode, stream: Stream) -> None:
        self._mode, self._stream = mode, stream
        self._on_real_tensors: dict[Hashable, Literal["communicates", "silent", "fails"]] = {}

    def kernel_to_run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Kernel | None:
        """Return the kernel, if we must run it in the op's place to see what it sends."""
        if python_kernel(op) is None:
            return None
        on_gpus = any(tensor.is_cuda for tensor in operands(args, kwargs))
        kernel = python_kernel(op, on_gpus)
        assert kernel is not None
        if self._stream.has_weights:
            return None if on_gpus or has_cpu_kernel(op) else kernel
        if turns_modes_off(kernel):  # Native code would then compute at full size, on zeros.
            self._report_unrunnable(op, kernel, args, kwargs, "no_dispatch")
            return None
        if self._stream.under_way.is_trial:
            return kernel
        try:
            copies = tree_map_only(torch.Tensor, _without_data, (args, kwargs))
            with self._trial(), self._mode:
                kernel(*copies[0], **copies[1])
        except Communicates:
            return kernel
        except Exception as error:
            self._report_unrunnable(op, kernel, args, kwargs, type(error).__name__)
        return None

    def run(self, op: OpOverload, kernel: Kernel, args: Args, kwargs: Kwargs) -> object:
        calls = self._stream.notes.journal.collectives
        was_tried = not (self._stream.has_weights or self._stream.under_way.is_trial)
        before = len(calls)
        try:
            with self._mode:
                result = kernel(*args, **kwargs)
        except Exception as error:
            if not was_tried:
                raise
            self._report_incomplete(op, type(error).__name__)
            return op(*args, **kwargs)
        if was_tried and len(calls) == before:
            self._report_incomplete(op, "it keeps state between calls")
        return result

    @contextmanager
    def _trial(self) -> Iterator[None]:
        outer, self._stream.under_way.is_trial = self._stream.under_way.is_trial, True
        try:
            yield
        finally:
            self._stream.under_way.is_trial = outer

    def _report_incomplete(self, op: OpOverload, obstacle: str) -> None:
        self._stream.report(
            "unknown-collective",
            f"{op} communicates, and its kernel does not run on blank tensors "
            f"({obstacle}). To see its calls, {self._stream.fitted('{real tensors}')}.",
        )

    def _report_unrunnable(
        self, op: OpOverload, kernel: Kernel, args: Args, kwargs: Kwargs, obstacle: str
    ) -> None:
        if only_computes(kernel):
            return
        key = (op, str(tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape), (args, kwargs))))
        if key not in self._on_real_tensors:
            self._on_real_tensors[key] = self._try_on_real_tensors(kernel, args, kwargs)
        outcome = self._on_real_tensors[key]
        if outcome == "communicates" or names_a_collective(kernel):
            self._report_incomplete(op, obstacle)
        else:
            why = "cannot run here" if outcome == "fails" else "needs its tensors' values"
            self._stream.report(
                "unseen-kernel",
                f"the kernel of {op} {why} ({obstacle}), so a collective in it could "
                + self._stream.fitted(
                    "be missing\n  Allow this if it has none, or {real tensors}."
                ),
            )

    def _try_on_real_tensors(
        self, kernel: Kernel, args: Args, kwargs: Kwargs
    ) -> Literal["communicates", "silent", "fails"]:
        sizes = [tensor.numel() * tensor.itemsize for tensor in operands(args, kwargs)]
        if not all(isinstance(size, int) for size in sizes) or sum(sizes) > _MAX_TRIAL_BYTES:
            return "fails"
        has_finished = False
        for value in _TRIAL_VALUES:
            try:
                with self._trial(), disable_current_modes(), torch.random.fork_rng(devices=[]):
                    filled = tree_map_only(torch.Tensor, _filler(value), (args, kwargs))
                    kernel(*filled[0], **filled[1])
                has_finished = True
            except Communicates:
                return "communicates"
            except Exception:
                continue  # It may well refuse made-up values of one kind.
        return "silent" if has_finished else "fails"


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy on which native code fails, where it would otherwise read zeros."""
    copy = tensor.clone()
    return forbid_data_pointer(copy) if is_blank(copy) else copy


def _filler(value: int) -> Callable[[torch.Tensor], torch.Tensor]:
    # Integers are often indices, which must not be negative.
    return lambda like: torch.full(
        like.shape,
        value if like.is_floating_point() else abs(value),
        dtype=like.dtype,
        device=like.device,
    )
