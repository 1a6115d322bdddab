"""A rank's weights at a few moments of each step, and who says that they have replicas."""

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from functools import cache
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import wrappers
from meshtrace._torch.c10d import members_of
from meshtrace._torch.dispatch import disable_current_modes, disable_dynamo, local_part
from meshtrace.capture.provenance.contents import Contents, digest
from meshtrace.capture.sites import Sites
from meshtrace.capture.variables import names_of
from meshtrace.ir.lineage import Moment, Ranks, Weight

_Replicas = tuple[tuple[Ranks, str], ...]


@cache
def _place_in(group: dist.ProcessGroup) -> tuple[Ranks, int]:
    return (members := members_of(group)), members.index(dist.get_rank())


def shard_of(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[Ranks, ...], _Replicas]:
    """Return the fields ``shard``, ``cut_over`` and ``replicas`` of a weight, by its placements."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh._coordinate_on_dim is None:
        return (), (), ()
    axes = [
        (*_place_in(tensor.device_mesh.get_group(dim)), placement.is_replicate())
        for dim, placement in enumerate(tensor.placements)
    ]
    return (
        tuple(position for _, position, is_whole in axes if not is_whole),
        tuple(members for members, _, is_whole in axes if not is_whole),
        tuple((members, "its placement") for members, _, is_whole in axes if is_whole),
    )


def may_have_replicas(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, DTensor) or any(e.is_replicate() for e in tensor.placements)


class Weights:
    def __init__(self, contents: Contents, sites: Sites, *, are_real: bool, keeps: bool) -> None:
        """Unless it ``keeps`` them, a weight that the script drops is left out of ``tensors``."""
        self._contents, self._are_real = contents, are_real
        self._modules, self._wrappers = sites.names, sites.wrappers
        self._loose = sites.parameters
        #: FSDP swaps a module's parameters, so these are the ones that were found first. One that
        #: FSDP1 later turns into a shard is left out.
        self.tensors: MutableMapping[str, torch.Tensor] = {} if keeps else WeakValueDictionary()
        self._unflattened = set[str]()
        self._names = WeakIdKeyDictionary()
        self.known: dict[str, Weight] = {}

    def watching(self) -> AbstractContextManager[object]:
        @disable_dynamo
        def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if isinstance(parent, DistributedDataParallel) and name == "module":
                self._wrappers.add(parent)

        return register_module_module_registration_hook(note)

    def forget(self) -> None:
        self.tensors.clear()
        self._names, self.known = WeakIdKeyDictionary(), {}

    def find(self, others: Iterable[torch.Tensor] = ()) -> None:
        """Look for new weights. ``others`` are an optimizer's, which may be its own copies."""
        for name, tensor in list(self.tensors.items()):
            if name in self._unflattened and wrappers.is_flattened(tensor):
                del self.tensors[name], self._names[tensor]
        found: list[tuple[str, str, torch.Tensor]] = [
            (f"{path}.{name}".lstrip("."), path, tensor)
            for module, path in list(self._modules.items())
            for name, tensor in module._parameters.items()
            if tensor is not None
        ]
        found += ((name, "", tensor) for name, tensor in self._loose.items())
        self._add(found, is_named=True)
        if rest := [each for each in others if each not in self._names]:
            names = {n: name for n, name in names_of(rest).items() if name not in self.known}
            numbered = (
                (names.get(id(each), f"parameter {number} (an optimizer's own)"), "", each)
                for number, each in enumerate(rest, len(self.known))
            )
            self._add(numbered, is_named=False)

    def _add(self, found: Iterable[tuple[str, str, torch.Tensor]], *, is_named: bool) -> None:
        wrapped = None
        for name, module, tensor in found:
            if tensor in self._names or name in self.known or nn.parameter.is_lazy(tensor):
                continue
            wrapped = dict(self._wrapped()) if wrapped is None else wrapped
            shard, cut_over, replicas = shard_of(tensor)
            if wrapper := wrapped.get(id(tensor)):
                replicas += ((_place_in(wrapper.process_group)[0], "DDP"),)
            self.tensors[name], self._names[tensor] = tensor, name
            if not wrappers.is_flattened(tensor):
                self._unflattened.add(name)
            self.known[name] = Weight(
                module=module,
                is_named=is_named,
                shape=tuple(tensor.shape),
                shard=shard,
                cut_over=cut_over,
                replicas=replicas,
            )

    def _wrapped(self) -> Iterator[tuple[int, DistributedDataParallel]]:
        for wrapper in self._wrappers:
            for name, tensor in wrapper.module.named_parameters():
                if name not in wrapper.parameters_to_ignore and hasattr(wrapper, "reducer"):
                    yield id(tensor), wrapper

    def names_of(self, tensors: Iterable[torch.Tensor]) -> tuple[str, ...]:
        return tuple(self._names[each] for each in tensors if each in self._names)

    def values(self) -> dict[str, int]:
        return {name: self._contents.value(local_part(each)) for name, each in self.tensors.items()}

    def note(self, moment: Moment) -> None:
        for name, tensor in self.tensors.items():
            if moment not in (weight := self.known[name]).history:
                local = local_part(tensor)
                weight.history[moment] = self._contents.value(local)
                if (content := self._digest(local)) is not None:
                    weight.digests[moment] = content

    def _digest(self, local: torch.Tensor) -> int | None:
        if not self._are_real or local.is_sparse or not local.untyped_storage().nbytes():
            return None
        with disable_current_modes():
            return digest(local.detach().contiguous())

    def note_gradients(self, *, are_final: bool) -> None:
        """Note the weights' gradients.

        They are final if the step leaves them without running an optimizer.
        """
        wrapped = dict(self._wrapped()) if are_final else {}
        for name, tensor in self.tensors.items():
            weight = self.known[name]
            if weight.gradient is None and tensor.is_leaf and tensor.grad is not None:
                weight.gradient = self._contents.value(local_part(tensor.grad))
                if are_final:
                    weight.gradient_digest = self._digest(local_part(tensor.grad))
                    weight.gradient_replicas = shard_of(tensor.grad)[2]
                    # DDP turns this off in a forward under no_sync.
                    if (wrapper := wrapped.get(id(tensor))) and wrapper.require_forward_param_sync:
                        weight.gradient_replicas += ((_place_in(wrapper.process_group)[0], "DDP"),)
