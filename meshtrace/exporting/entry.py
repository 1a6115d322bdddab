"""``meshtrace.compile``, ``meshtrace.export`` and ``meshtrace.lower``."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from meshtrace._torch.rank_reads import RankReads
from meshtrace.errors import UsageError
from meshtrace.exporting.portability import (
    UnevenSizeReads,
    note_rank_dependence,
    uneven_shards,
)
from meshtrace.opaque import install, lowering
from meshtrace.opaque.export_support import DistributedProgram
from meshtrace.opaque.registry import install_mesh_identity


def compile(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """``torch.compile``, right for equal meshes with different groups and for shared disk caches.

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


class _FunctionModule(nn.Module):
    def __init__(self, fn: Callable[..., object]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.fn(*args, **kwargs)


def export(
    module: nn.Module | Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None = None,
    strict: bool = False,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """``torch.export.export`` for a module that uses DTensors. It calls ``opaque.install()``.

    Args:
        module: A module or a function.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        strict: Whether to trace with Dynamo.
        dynamic_shapes: As for ``torch.export.export``. It needs a module.

    Returns:
        The program. If it is distributed it is for inference, and a backward through it raises.

    Raises:
        UsageError: If the module is under FSDP, whose hooks export cannot trace.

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
        module = _FunctionModule(module)
    if any(hasattr(part, "_get_fsdp_state") for part in module.modules()):
        raise UsageError(
            "FSDP gathers its parameters in hooks, which export cannot trace. "
            "Export the module before fully_shard, or use meshtrace.compile."
        )
    install()
    run = functools.partial(
        torch.export.export, module, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes
    )
    ranks, sizes = RankReads(), UnevenSizeReads()
    with ranks.watching(), nullcontext() if strict else sizes:
        program = run(strict=strict)
    if strict and any(uneven_shards(program)):
        # Dynamo reads sizes without a call that could be watched, so they take a second export.
        with sizes:
            run(strict=False)
    note_rank_dependence(program, [*ranks.sources], sizes.sources)
    return program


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
