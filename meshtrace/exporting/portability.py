"""Whether one rank's exported graph is right for all ranks.

DTensor ops are. What is not: code that asked for its rank, and sizes read from an uneven shard.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import frames
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import HigherOrderOperator
from meshtrace._torch.dtensor import uneven_dims
from meshtrace._torch.frames import is_user_file, source_name
from meshtrace.errors import UsageError
from meshtrace.exporting.constructors import values_from_the_rank
from meshtrace.opaque.lowering import all_nodes

_REASON, _BUILT = "meshtrace_rank_dependence", "meshtrace_built_from_the_rank"
_SIZE_READS = ("shape", "size", "numel", "nelement", "stride", "__len__", "__iter__", "unbind")


def uneven_shards(program: ExportedProgram) -> Iterator[tuple[fx.Node, list[int]]]:
    """Return the plain tensors that are a shard of an unevenly split DTensor, with the uneven
    dimensions.
    """
    for node in all_nodes(program.graph_module):
        if str(node.target) == "meshtrace.to_local.default":
            shard, whole = node, node.all_input_nodes[0].meta["val"]
        elif str(node.target) == "meshtrace.from_local.default":
            shard, whole = node.all_input_nodes[0], node.meta["val"]
        else:
            continue
        if dims := list(uneven_dims(whole._spec)):
            yield shard, dims


class UnevenSizeReads(TorchFunctionMode):
    """Notes the lines that read the size of an uneven shard, or of anything computed from one."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: list[str] = []
        self._derived = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_dynamo_compiling():  # It traces the body of a higher-order op.
            return result
        if str(func) == "meshtrace.to_local.default" and uneven_dims(args[0]._spec):
            self._derived[result] = True
        elif self._derived and any(map(self._derived.get, tensors_in((args, kwargs)))):
            if getattr(getattr(func, "__self__", func), "__name__", "") in _SIZE_READS:
                self._note(sys._getframe(1))
            elif isinstance(func, HigherOrderOperator):  # What its body read was not seen.
                self.sources.append(f"the body of {func.name()} at {frames.user_line()}")
            self._derived.update(
                (t, True) for t in tensors_in(result) if not isinstance(t, DTensor)
            )
        return result

    def _note(self, frame: FrameType) -> None:
        reader = frames.caller_past_modes(frame)
        if is_user_file(file := frames.file_of(reader)) or frames.NN.runs(reader):
            self.sources.append(source_name(file, reader.f_lineno))


def note_rank_dependence(
    program: ExportedProgram, module: nn.Module, rank_reads: list[str], size_reads: list[str]
) -> None:
    reasons = [
        *(
            f"{line} asks for its rank. Keep what differs by rank in a persistent buffer, or cut "
            "a tensor with DTensor's redistribute"
            for line in rank_reads
        ),
        *(
            f"{line} reads a size of this rank's uneven shard. Write it as -1"
            for line in size_reads
        ),
        *(
            f"{name} is one rank's shard. Use to_local() instead"
            for name in program.constants
            if name.endswith("_local_tensor")
        ),
    ]
    program.graph_module.meta[_REASON] = next(iter(reasons), None)
    program.graph_module.meta[_BUILT] = list(values_from_the_rank(module))


def require_portable(program: ExportedProgram) -> None:
    if _REASON not in program.graph_module.meta:
        raise UsageError(
            "save takes a program from meshtrace.export, which checks it for all ranks"
        )
    if reason := program.graph_module.meta[_REASON]:
        raise UsageError(f"cannot save one file for all ranks: {reason}.")


def require_built_alike(program: ExportedProgram, constants: Sequence[str]) -> None:
    """Raise if a constructor has computed a number, or one of these constants, from its rank."""
    for reason, tensor in program.graph_module.meta[_BUILT]:
        if tensor is None or tensor in constants:
            raise UsageError(
                f"cannot save one file for all ranks: {reason}. Keep it in a persistent buffer. If "
                "it is in fact the same everywhere, export on all real ranks, which then compare."
            )
