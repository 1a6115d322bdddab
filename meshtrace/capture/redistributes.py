"""Watching the one function through which DTensor changes placements."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from meshtrace._torch import patches
from meshtrace._torch.compiler import never_compiled
from meshtrace._torch.dtensor import DTensorSpec
from meshtrace.capture.events import Redistribution
from meshtrace.capture.stream import Stream


def watching_redistributes(stream: Stream) -> AbstractContextManager[None]:
    def wrap(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def redistribute_local_tensor(
            local_tensor: torch.Tensor,
            current_spec: DTensorSpec,
            target_spec: DTensorSpec,
            **options: object,
        ) -> torch.Tensor:
            stream.emit(event := Redistribution(local_tensor, current_spec, target_spec))
            outer, stream.under_way.redistribution = stream.under_way.redistribution, event
            try:
                return original(local_tensor, current_spec, target_spec, **options)
            finally:
                stream.under_way.redistribution = outer

        # Called from a frame that Dynamo skipped, it would be compiled as if it were the user's.
        return never_compiled(redistribute_local_tensor)

    return patches.REDISTRIBUTES.applied(wrap)
