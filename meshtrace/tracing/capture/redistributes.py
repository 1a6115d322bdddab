"""Being around DTensor's one function that changes placements."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch.distributed.tensor import _api, _dispatch, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from meshtrace._compat.patching import patch, together

#: Gets the local tensor, the specs before and after, and the frame that asked for the change.
Around = Callable[[torch.Tensor, DTensorSpec, DTensorSpec, FrameType], AbstractContextManager[Any]]


def around_redistributes(around: Around) -> AbstractContextManager[None]:
    def wrap(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def redistribute_local_tensor(
            local_tensor: torch.Tensor,
            current_spec: DTensorSpec,
            target_spec: DTensorSpec,
            **options: Any,
        ) -> torch.Tensor:
            with around(local_tensor, current_spec, target_spec, sys._getframe(2)):
                return original(local_tensor, current_spec, target_spec, **options)

        # Called from a frame that Dynamo skipped, it would be compiled as if it were the user's.
        return torch._dynamo.disable(redistribute_local_tensor)

    modules = (_api, _dispatch, _redistribute)
    return together(
        *(patch("redistributes", m, "redistribute_local_tensor", wrap) for m in modules)
    )
