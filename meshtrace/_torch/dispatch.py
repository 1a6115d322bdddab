"""Private names of the dispatcher, of fake tensors, and of autograd."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._library.utils import has_fake_kernel
from torch._ops import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    _get_dispatch_mode_pre_dispatch,
)
from torch._prims_common import infer_size, suggest_memory_format
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
    unset_fake_temporarily,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch as without_dispatch
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "OPDEFS",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "disable_current_modes",
    "has_fake_kernel",
    "infer_size",
    "is_dense",
    "is_fake",
    "pytree",
    "return_and_correct_aliasing",
    "suggest_memory_format",
    "tree_leaves",
    "tree_map_only",
    "unset_fake_temporarily",
    "without_dispatch",
]

DispatchKey = torch._C.DispatchKey
CPU_KEYS = torch._C.DispatchKeySet(DispatchKey.CPU)
_ABOVE_KERNELS = reduce(
    torch._C.DispatchKeySet.add,
    (
        *(DispatchKey.PythonTLSSnapshot, DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA),
        *(DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView),
    ),
    torch._C.DispatchKeySet(DispatchKey.Python),
)
DisableTorchFunction = torch._C.DisableTorchFunction
#: A decorator for our functions that may be called where Dynamo would compile them.
disable_dynamo = torch._disable_dynamo
without_torch_functions = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
current_autograd_node = torch._C._current_autograd_node
schemas_of_operator = torch._C._jit_get_schemas_for_operator
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
PIN_MEMORY = torch.ops.aten._pin_memory.default
#: The op behind ``item()``, ``bool()`` and their kin.
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
attention_order = torch._C._get_sdp_priority_order
set_attention_order = torch._C._set_sdp_priority_order
#: A GradScaler's look for gradients that have overflowed.
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
UNSCALE_GRADIENTS = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
CAST = torch.ops.aten._to_copy.default
#: What an op raises on fake tensors if it cannot do without their values.
NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
MATH_ATTENTION = torch.ops.aten._scaled_dot_product_attention_math.default


@cache
def _written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    formals = enumerate(op._schema.arguments)
    return tuple((n, a.name) for n, a in formals if a.alias_info and a.alias_info.is_write)


def written_tensors(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[torch.Tensor]:
    given = [args[n] if n < len(args) else kwargs.get(name) for n, name in _written_arguments(op)]
    flat = (each for arg in given for each in (arg if isinstance(arg, list | tuple) else [arg]))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def holds_tensors(node: object) -> bool:
    """Return whether an autograd node still has a tensor that it has saved."""
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    try:
        lists = (each if type(each) is tuple else (each,) for each in saved)
        return any(getattr(e, "data", None) is not None for each in lists for e in each)
    except RuntimeError:  # A list of tensors has been freed.
        return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's ops go straight to their kernels, as a Parameter's do."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


class hidden_from_modes:
    """Inside the block, ops go straight to their kernels: past modes, autocast and autograd."""

    __slots__ = ("_functions", "_keys")

    def __enter__(self) -> None:
        self._keys = torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)
        self._functions = torch._C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


@contextmanager
def with_modes_again() -> Iterator[None]:
    """Inside the block, subclasses and new modes work, though modes were hidden or are on."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.PythonTLSSnapshot, False),
        disable_current_modes(),
    ):
        yield


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def sparse_tensor_like(
    like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *(indices.size(0), values.dim() - 1, like.shape, indices, values),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=like.is_coalesced(),
    )


def storage_number(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def backward_number() -> int:
    """Return the number of the running backward pass, or -1 outside of any."""
    return int(torch._C._current_graph_task_id())


def forbid_data_pointer(fake: torch.Tensor) -> torch.Tensor:
    torch._C._set_throw_on_mutable_data_ptr(fake)
    return fake


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def fake_mode_is_on() -> bool:
    """Return whether a compiler is tracing, or DTensor is working out a result's shape on fakes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def export_is_tracing() -> bool:
    """Return whether export's tracer is on. It steps aside while an op runs."""
    return _get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY) is not None


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Return a key that is equal for a tensor and its views.

    It holds no data, and is never reused.
    """
    dense = dense_part(tensor)
    return StorageWeakRef((tensor if dense is None else dense).untyped_storage())


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself, or the first one that a subclass such as DTensor wraps."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def dense_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that holds the values, if there is one."""
    if tensor.layout is torch.strided:
        return None if tensor.is_nested else tensor
    with disable_current_modes():
        return tensor._values() if tensor.is_sparse else None


@cache
def reads_only_shapes(op: OpOverload) -> bool:
    return bool(op._opname.endswith("_like") or op._opname.startswith(("new_", "sym_", "is_")))


@cache
def works_on_lists(op: OpOverload) -> bool:
    """Whether it does the same for each place in its lists, as an optimizer's ops do."""
    return bool(op._opname.startswith(("_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd")))


@cache
def is_foreach(op: OpOverload) -> bool:
    """Return whether each place in an op's lists is a call of its own, which needs no other.

    ``addcmul`` and ``addcdiv`` may be given their factors as one tensor, with an element for each.
    """
    takes_factors = op._opname.startswith("_foreach_addc") and op._overloadname == "Tensor"
    return op._opname.startswith("_foreach_") and not takes_factors


@cache
def is_random(op: OpOverload) -> bool:
    """Return whether an op draws numbers. A backward only uses its forward's again."""
    return torch.Tag.nondeterministic_seeded in op.tags and "backward" not in op._opname


def generator_of(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], device: torch.device
) -> torch.Generator | None:
    """Return what a call on this device draws from.

    Attention and dropout draw nothing unless they drop something.
    """
    if not is_random(op):
        return None
    formals = op._schema.arguments
    given = {arg.name: arg.default_value for arg in formals}
    given |= {**dict(zip(given, args, strict=False)), **kwargs}
    if given.get("dropout_p") == 0 or given.get("train") is False:
        return None
    return given.get("generator") or default_generator(device)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
