"""Random numbers, which are equal on two ranks if their generators are."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.distributed.tensor import DTensor

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_current_modes, disable_dynamo
from meshtrace.capture.provenance.weights import shard_of


class Draws:
    def __init__(self, *, has_gpus: bool) -> None:
        self._has_gpus = has_gpus
        self._gpu_seed: int | None = None
        #: The DTensor that the next draw is for.
        self.subject: DTensor | None = None

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[[int], None]) -> Callable[[int], None]:
            @disable_dynamo
            def manual_seed(seed: int) -> None:
                self._gpu_seed = int(seed) % (1 << 64)
                original(seed)

            return manual_seed

        return patches.GPU_SEEDS.applied(wrap)

    def fingerprint(self, generator: torch.Generator, *, is_on_activations: bool) -> int | None:
        """Return a hash of the generator's state, or None if that depends on a device which we do
        not know.
        """
        subject, self.subject = self.subject, None
        if self._has_gpus and subject is not None:
            # On GPUs DTensor gives all ranks the state of rank 0, and each shard its own offset.
            return hash(shard_of(subject)[0])
        if self._has_gpus and generator is torch.default_generator:
            if self._gpu_seed not in (None, generator.initial_seed()):
                return None
            if is_on_activations:  # A loader's draws on the CPU do not move the GPU's generator.
                return generator.initial_seed()
        with disable_current_modes():
            return int(
                torch.empty((), dtype=torch.int64).random_(generator=generator.clone_state())
            )
