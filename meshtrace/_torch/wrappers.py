"""The state of DDP and FSDP that decides which collectives a forward or a backward makes."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

#: ``Module.__call__`` calls this attribute in the place of the module, and no pickle holds it.
CALL_IN_PLACE = "_compiled_call_impl"
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IN_FSDP1 = "_fsdp_wrapped_module"
_FSDP_SWITCHES = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")

#: An object's variables, and the name of one.
Switch = tuple[dict[str, Any], str]
Table = dict[str, Any]


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def named_members(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that a module keeps apart from its ``__dict__``, but for parameters.

    A batch norm's count of batches changes in each forward, and decides no collective.
    """
    return {} if isinstance(module, nn.modules.batchnorm._NormBase) else module._buffers


def all_members(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters, buffers and children."""
    tables = (vars(module).get(each, {}) for each in ("_parameters", "_buffers", "_modules"))
    return {name: each for table in tables for name, each in table.items()}


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module that DDP, the first FSDP or ``torch.compile`` has wrapped, or else this."""
    members = all_members(module)
    inner = members.get("_orig_mod", members.get(_IN_FSDP1))
    inner = module.module if isinstance(module, DistributedDataParallel) else inner
    return module if inner is None else unwrapped(inner)


def is_joined(wrapper: DistributedDataParallel) -> bool:
    """Whether a ``Join`` has it, under which ranks take different numbers of steps."""
    return hasattr(wrapper, "_join_config") and wrapper._join_config.enable


def _fsdp_states(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrapped = (each for each in modules if fsdp and isinstance(each, fsdp.FSDPModule))
    return [each._get_fsdp_state() for each in wrapped]


def switches_of(modules: Sequence[nn.Module]) -> list[Switch]:
    """Return the booleans that ``train()``, ``no_sync()`` and the like set."""
    switches: list[Switch] = [
        (vars(each), "training") for each in modules if "training" in vars(each)
    ]
    for each in modules:
        if isinstance(each, DistributedDataParallel) or _is_fsdp1(each):
            switches += ((vars(each), name) for name, on in vars(each).items() if type(on) is bool)
    for state in _fsdp_states(modules):
        switches.append((vars(state._state_ctx), "is_last_backward"))
        switches += ((vars(g), name) for g in state._fsdp_param_groups for name in _FSDP_SWITCHES)
    return switches


def gathering_of(modules: Sequence[nn.Module]) -> Callable[[], tuple[bool, ...]]:
    """Return a function that says which of FSDP's groups hold their whole weights now."""
    groups = [group for state in _fsdp_states(modules) for group in state._fsdp_param_groups]
    handles = [vars(each)["_handle"] for each in modules if _is_fsdp1(each)]
    return lambda: (
        *(group.is_unsharded for group in groups),
        *(not handle.needs_unshard() for handle in handles if handle),
    )


def tables_of(modules: Sequence[nn.Module]) -> tuple[list[Table], list[Table]]:
    """Return the dicts of the modules' children, and those of their parameters."""
    return [each._modules for each in modules], [each._parameters for each in modules]


def lists_weights_as_torch_does(modules: Sequence[nn.Module]) -> bool:
    """The first of them is the model."""
    return all(
        getattr(type(each), name) is getattr(nn.Module, name)
        for name, own in (("named_parameters", modules[:1]), ("named_modules", modules))
        for each in own
    )


def is_wrapping(parent: nn.Module, name: str) -> bool:
    """Return whether a child of this name is the model that DDP or the first FSDP wraps."""
    return name == ("module" if isinstance(parent, DistributedDataParallel) else _IN_FSDP1)


def shells_of(module: nn.Module) -> list[nn.Module]:
    """Return a module, and the one that it wraps if it is a DDP."""
    return [module, module.module] if isinstance(module, DistributedDataParallel) else [module]


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in all_members(module) or vars(module).get(CALL_IN_PLACE) is not None


def is_sharded(module: nn.Module) -> bool:
    """Return whether either FSDP has hooks on this very module."""
    return bool(_fsdp_states([module])) or _is_fsdp1(module)


def _is_fsdp1(module: nn.Module) -> bool:
    return "_sync_gradients" in vars(module)


class DeferringReducer:
    """Stands in for DDP's reducer, and tells it of a backward only once that is about to run.

    A reducer that has been told expects gradients until they come, even under ``no_sync``.
    """

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._variables, self._reducer = vars(wrapper), wrapper.reducer
        self._outputs: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def stand_in(self, *, is_on: bool) -> None:
        self._variables["reducer"] = self if is_on else self._reducer

    def prepare_for_backward(self, outputs: list[Any]) -> None:
        self._outputs = outputs

    def see_backward(self, *, runs: bool) -> None:
        outputs, self._outputs = self._outputs, None
        if runs and outputs is not None:
            self._reducer.prepare_for_backward(outputs)


def is_flattened(weight: object) -> bool:
    """Return whether the first FSDP has made a weight a part of a flat one."""
    return getattr(weight, "_fsdp_flattened", False)
