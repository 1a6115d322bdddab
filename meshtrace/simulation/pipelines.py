"""Let torch.distributed.pipelining start on fake ranks as it does on real ones.

Before the first step, stages vote on whether all of them know their shapes. Fake peers cast no
vote, so we send ours and supply the result.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from meshtrace._torch import patches
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError

_NO_SHAPES = (
    "a pipeline stage learns its shapes from its neighbours, and fake ones cannot "
    "answer. Give PipelineStage its input_args and output_args (with DTensors, "
    "input_grads and output_grads too), or trace with --real."
)


class _AsIfReal:
    """torch.distributed, for schedules. From 2.14 they skip the vote on a fake backend."""

    def __getattr__(self, name: str) -> object:
        return getattr(dist, name)

    def get_backend(self, group: dist.ProcessGroup | None = None) -> str:
        return "gloo"

    def all_reduce(self, tensor: torch.Tensor, **options: Any) -> dist.Work | None:
        if options.get("op") == dist.ReduceOp.MIN:  # The vote, from torch 2.15.
            if not tensor.item():
                raise UsageError(_NO_SHAPES)
            tensor = tensor.clone()  # A fake tensor that is written to forgets its value.
        return dist.all_reduce(tensor, **options)


def _passed_along(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Up to torch 2.14 the vote goes from stage to stage, and its result comes back."""
    from torch.distributed.pipelining.stage import InferenceMode

    def result(stage: Any, *args: object, **kwargs: object) -> torch.Tensor:
        if InferenceMode.needs_dynamic(stage._user_meta, stage.has_backward):
            raise UsageError(_NO_SHAPES)
        original(stage, *args, **kwargs)
        return torch.tensor([1], dtype=torch.int32)

    return result


def stages_without_peers() -> AbstractContextManager[None]:
    if "torch.distributed.pipelining.schedules" not in sys.modules:
        return nullcontext()
    return together(
        patches.PIPELINE_VOTE.applied_at("dist", lambda _: _AsIfReal()),
        patches.PIPELINE_VOTE.applied_at("_warmup_backward_result", _passed_along),
    )
