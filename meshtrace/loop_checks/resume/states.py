"""Finds a job's state: its models' weights and buffers, and what its optimizers keep."""

from collections import Counter
from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from meshtrace._torch.optimizers import weights_of
from meshtrace.capture.hand_updates import living
from meshtrace.capture.sites import Sites, clean_name
from meshtrace.capture.variables import names_of, own_objects, under_their_classes, variables
from meshtrace.loop_checks.resume.facts import UNNAMED, Label
from meshtrace.loop_checks.resume.shadows import Shadows

#: The id of a weight and a key of its optimizer's state, or that of a holder and a name in it.
Slot = tuple[int, str]


class States:
    """A slot is known before its name is, which takes a call of the model and of the optimizer."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._modules: list[nn.Module] = []
        self._optimizers = WeakValueDictionary[int, Optimizer]()
        #: What the script calls each module, by its id.
        self._variables: dict[int, str] = {}
        #: By their ids. FSDP swaps a module's weights, so those that were once found are kept.
        self._weights: dict[int, torch.Tensor] = {}
        self._of_weights: dict[int, Label] = {}
        self._of_buffers: dict[Slot, Label] = {}
        self.optimized: set[Label] = set()
        self._shadows = Shadows((), (), ())

    def find(self) -> None:
        self._modules = [each for each in living(nn.Module) if "_parameters" in vars(each)]
        optimizers = (each for each in living(Optimizer) if "state" in vars(each))
        self._optimizers.update((id(each), each) for each in optimizers)
        named = [each[:2] for each in variables(under_their_classes(own_objects()))]
        self._variables = {id(v): name for name, v in named if issubclass(type(v), nn.Module)}
        for module in self._modules:
            self._weights.update((id(each), each) for each in module.parameters(recurse=False))
        for optimizer in self._optimizers.values():
            self._weights.update((id(each), each) for each in _tensors_of(optimizer))
        held = [w for each in self._optimizers.values() for w in _tensors_of(each)]
        trained = {id(w): w for w in held or self._weights.values() if w.requires_grad}.values()
        others = [each for _, each in self.slots() if isinstance(each, torch.Tensor)]
        self._shadows = Shadows([w for w in trained if not nn.parameter.is_lazy(w)], others, named)

    def name(self, optimizer: Optimizer | None) -> None:
        """Name what is new, after an update by this optimizer."""
        if not (self._of_weights or self._of_buffers):
            self._name_modules()
        held = list(_tensors_of(optimizer)) if optimizer else []
        new = [each for each in held if id(each) not in self._of_weights]
        names = names_of(new) if new else {}
        for weight in held:
            if id(weight) not in self._of_weights:
                taken = {each.name for each in self._of_weights.values() if each.kind == "master"}
                name = names.get(id(weight))
                name = name if name and name not in taken else f"{UNNAMED} {len(taken) + 1}"
                self._of_weights[id(weight)] = Label("master", name)
                self._weights[id(weight)] = weight
            self.optimized.add(self._of_weights[id(weight)])
        if optimizer:
            self._optimizers[id(optimizer)] = optimizer

    def _name_modules(self) -> None:
        paths, counts = dict(self._sites.names), Counter[str]()
        inner = {id(child) for module in self._modules for child in module.children()}
        for root in (each for each in self._modules if id(each) not in inner):
            if not any(each in paths for each in root.modules()):  # Such as an average of weights.
                counts[kind := type(root).__name__] += 1
                prefix = self._variables.get(id(root), f"<{kind} {counts[kind]}>")
                paths.update((m, clean_name(path)) for path, m in root.named_modules(prefix=prefix))
            else:
                prefix = f"<{type(root).__name__}>"
                others = ((m, clean_name(path)) for path, m in root.named_modules(prefix=prefix))
                paths = dict(others) | paths
        for module, path in paths.items():
            for name, weight in module.named_parameters(path, recurse=False):
                self._of_weights.setdefault(id(weight), Label("weight", name))
                self._weights[id(weight)] = weight
            for name, _ in module.named_buffers(recurse=False):
                self._of_buffers[id(module), name] = Label("buffer", f"{path}.{name}".lstrip("."))
        self._modules = [each for each in paths if next(each.buffers(False), None) is not None]

    def label_of(self, slot: Slot) -> Label | None:
        if (weight := self._of_weights.get(slot[0])) is None:
            return self._of_buffers.get(slot) or self._shadows.labels.get(slot)
        return weight._replace(key=slot[1]) if slot[1] else weight

    def slots(self) -> Iterator[tuple[Slot, object]]:
        for number, weight in self._weights.items():
            if not nn.parameter.is_lazy(weight):
                yield (number, ""), weight
        for module in self._modules:
            for name, buffer in module.named_buffers(recurse=False):
                yield (id(module), name), buffer
        yield from self._shadows.slots()
        for optimizer in self._optimizers.values():
            for weight, state in optimizer.state.items():
                for key, value in state.items() if isinstance(state, dict) else ():
                    yield (id(weight), str(key)), value

    def broadcast_buffers(self) -> frozenset[Label]:
        wrappers = (m for m in self._sites.names if isinstance(m, DistributedDataParallel))
        modules = {id(each) for ddp in wrappers if ddp.broadcast_buffers for each in ddp.modules()}
        return frozenset(label for slot, label in self._of_buffers.items() if slot[0] in modules)


def _tensors_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    yield from weights_of(optimizer)
    yield from (each for each in optimizer.state if isinstance(each, torch.Tensor))
