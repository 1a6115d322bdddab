"""``meshtrace.compile``, ``meshtrace.export`` and ``meshtrace.lower``."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from meshtrace._torch.dispatch import pytree
from meshtrace._torch.rank_reads import RankReads
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.exporting import agreement
from meshtrace.exporting.grad_modes import keeping_grad_modes
from meshtrace.exporting.gradients import (
    HOOKS,
    require_no_module_hooks,
)
from meshtrace.exporting.portability import (
    UnevenSizeReads,
    note_rank_dependence,
    uneven_shards,
)
from meshtrace.exporting.saving import publish_digest
from meshtrace.exporting.watching import WatchedExport
from meshtrace.opaque import install, lowering
from meshtrace.opaque.call_checks import TRAINING, Training
from meshtrace.opaque.dtensor_ops import for_training
from meshtrace.opaque.export_support import DistributedProgram
from meshtrace.opaque.lowering import placeholders
from meshtrace.opaque.registry import install_mesh_identity


def compile(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile as ``torch.compile`` does, and get equal meshes with different groups, and shared
    disk caches, right.

    The guard and the cache rule are installed for the process, until ``opaque.uninstall()``.

    Args:
        fn: The function or module. Without it, the result is a decorator.
        **options: Passed on to ``torch.compile``.

    Returns:
        What ``torch.compile`` returns.

    Example:
        >>> scale = meshtrace.compile(lambda x, mesh: x * mesh.size(), backend="eager")
        >>> scale(torch.ones(2), mesh["tp"])
        tensor([2., 2.])
    """
    if fn is None:
        return functools.partial(compile, **options)
    install_mesh_identity()
    return torch.compile(fn, **options)


class FunctionModule(nn.Module):
    """A function as a module. It has the weights of ``owner``; any others become constants."""

    def __init__(self, fn: Callable[..., object], owner: object = None) -> None:
        super().__init__()
        self.fn = fn
        if isinstance(owner, nn.Module):
            # Export swaps the entries of these tables, and the function must see that.
            for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
                vars(self)[table] = vars(owner)[table]
            self.training = owner.training

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.fn(*args, **kwargs)


def export(
    module: nn.Module | Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None = None,
    strict: bool = False,
    dynamic_shapes: Any = None,
    *,
    training: bool = False,
) -> ExportedProgram:
    """Export a module that uses DTensors, as ``torch.export.export`` would.

    It calls ``opaque.install()``.

    Args:
        module: A module or a function.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        strict: Whether to trace with Dynamo.
        dynamic_shapes: As for ``torch.export.export``. It needs a module.
        training: Whether gradients may be taken through the program. They then equal eager's.

    Returns:
        The program. Without ``training``, a backward through a distributed one raises.

    Raises:
        UsageError: If the module is under FSDP, whose hooks export cannot trace, if it keeps state
            between calls outside its buffers, or if ``training`` is set and export would drop a
            part of the backward.

    Example:
        >>> from torch.distributed.tensor import DTensor, Shard
        >>> rows = DTensor.from_local(torch.ones(2), mesh["tp"], [Shard(0)])
        >>> program = meshtrace.export(lambda x: x.full_tensor(), (rows,))
        >>> [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
        ['meshtrace.redistribute.default', 'meshtrace.to_local.default']
    """
    if not isinstance(args, tuple | list):
        raise UsageError("args must be a tuple; one argument needs its comma: export(module, (x,))")
    if not isinstance(module, nn.Module):
        if dynamic_shapes is not None:
            raise UsageError("dynamic_shapes needs an nn.Module; wrap the function in one")
        module = FunctionModule(module, getattr(module, "__self__", None) if training else None)
    if any(hasattr(part, "_get_fsdp_state") for part in module.modules()):
        raise UsageError(
            "FSDP gathers its parameters in hooks, which export cannot trace. "
            "Export the module before fully_shard, or use meshtrace.compile."
        )
    install()
    run = functools.partial(
        torch.export.export, module, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes
    )
    with agreement.exporting():
        program = _exported(module, run, strict=strict, training=training)
        publish_digest(program)
    return program


def _exported(
    module: nn.Module, run: Callable[..., ExportedProgram], *, strict: bool, training: bool
) -> ExportedProgram:
    ranks, sizes = RankReads(), UnevenSizeReads()
    watched = WatchedExport(module, functools.partial(run, strict=False), training=training)
    if training:
        require_no_module_hooks(module)
    with ranks.watching(), _keeping_the_backward() if training else nullcontext():
        try:  # Dynamo makes no calls that could be watched, so a strict export needs this one too.
            with sizes:
                program = watched.run()
        except Exception as error:
            if not strict or training or isinstance(error, MeshtraceError):
                raise
            program = run(strict=True)
            if any(uneven_shards(program)):
                raise
        else:
            if strict and not watched.has_more_than_strict:
                program = run(strict=True)
    note_rank_dependence(program, module, [*ranks.sources], sizes.sources)
    if training:
        gradients = watched.gradients
        program.graph_module.meta[HOOKS] = (
            gradients.backwards.unsavable,
            gradients.backwards.known_hooks,
        )
        program.graph_module.meta[TRAINING] = Training(
            module.training, _frozen(program), next(iter(gradients.dormant), None), _ties(module)
        )
        program.__class__ = DistributedProgram
    return program


@contextmanager
def _keeping_the_backward() -> Iterator[None]:
    """Turn gradients on for the export.

    Under the caller's ``no_grad``, the module's own would leave no mark in the graph.
    """
    before = for_training.set(True)
    try:
        with torch.inference_mode(False), torch.enable_grad(), keeping_grad_modes():
            yield
    finally:
        for_training.reset(before)


def _ties(module: nn.Module) -> tuple[tuple[str, ...], ...]:
    names: dict[int, list[str]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        names.setdefault(id(value), []).append(name)
    return tuple(tuple(tied) for tied in names.values() if len(tied) > 1)


def _frozen(program: ExportedProgram) -> tuple[str, ...]:
    arguments = [node.name for spec, node in placeholders(program) if not spec.target]
    examples = zip(arguments, pytree.tree_leaves(program.example_inputs), strict=True)
    named = (*program.named_parameters(), *program.named_buffers(), *examples)
    return tuple(name for name, each in named if not getattr(each, "requires_grad", True))


def lower(program: ExportedProgram) -> ExportedProgram:
    """Turn an exported program into this rank's plain ATen ops and collectives.

    Args:
        program: What ``meshtrace.export`` returned.

    Returns:
        A program whose state, inputs and outputs are local shards. One that holds no DTensor is
        returned as it is.

    Raises:
        UsageError: If an input is sharded along a dynamic size.

    Example:
        >>> from torch.distributed.tensor import DTensor, Shard
        >>> rows = DTensor.from_local(torch.ones(2), mesh["tp"], [Shard(0)])
        >>> lowered = meshtrace.lower(meshtrace.export(lambda x: x.full_tensor(), (rows,)))
        >>> "all_gather_into_tensor" in lowered.graph_module.code
        True
    """
    install()
    lowered = lowering.lower(program)
    lowered.__class__ = DistributedProgram if lowered is not program else type(program)
    return lowered
