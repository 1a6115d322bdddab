"""What an exported module keeps of its original, and checks in a way that Dynamo can trace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.export import ExportedProgram

from meshtrace._torch.exports import AttrKind, assign_attr
from meshtrace.errors import UsageError
from meshtrace.opaque.lowering import placeholders

#: The key in ``graph_module.meta`` of a program that was exported for training.
TRAINING = "meshtrace_training"


@dataclass(frozen=True)
class Training:
    """What was true of the module when its gradients were checked."""

    #: Its ``training`` flag, which the graph has baked in.
    mode: bool
    #: The weights, and the arguments by their node's name, that took no gradient.
    frozen: tuple[str, ...]
    #: A place whose gradient would be wrong if one of those took one.
    dormant: str | None
    #: For each weight or buffer that has several names, all of them. Strict export keeps only one.
    ties: tuple[tuple[str, ...], ...]

    def require_still_frozen(self, tensors: Iterable[tuple[str, object]]) -> None:
        if self.dormant is None or not torch.is_grad_enabled():
            return
        for name, tensor in tensors:
            if name in self.frozen and isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                raise UsageError(
                    f"{name} took no gradient when the program was exported, and its gradient "
                    f"could be wrong: {self.dormant}."
                )


def restore_ties(module: nn.Module, training: Training) -> None:
    held = dict(module.named_parameters(remove_duplicate=False))
    held |= module.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
    for names in training.ties:
        tensor = next((held[name] for name in names if name in held), None)
        kind = AttrKind.PARAMETER if isinstance(tensor, nn.Parameter) else AttrKind.BUFFER
        for name in names:
            if tensor is not None and name not in held:
                assign_attr(tensor, module, name, kind)


def training_of(program: ExportedProgram) -> Training | None:
    return program.graph_module.meta.get(TRAINING)


class InputCheck:
    """A forward pre-hook for ``program.module()``."""

    def __init__(self, program: ExportedProgram) -> None:
        inputs = [node for spec, node in placeholders(program) if not spec.target]
        self.placements = [(node.name, _placements(node.meta["val"])) for node in inputs]
        self.structure = program.call_spec.in_spec
        self.training = training_of(program)

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        try:
            leaves = self.structure.flatten_up_to((args, kwargs))
        except ValueError:
            return  # torch's own check says what is wrong with the structure.
        given = []
        for (name, was), value in zip(self.placements, leaves, strict=False):
            if was != (now := _placements(value)):
                raise UsageError(f"the input {name} was exported with {was}, and has {now}")
            given.append((name, value))
        if self.training is not None and self.training.dormant is not None:
            state = (*module.named_parameters(), *module.named_buffers())
            self.training.require_still_frozen([*given, *state])


def _placements(value: object) -> object:
    return getattr(value, "placements", "no DTensor")
