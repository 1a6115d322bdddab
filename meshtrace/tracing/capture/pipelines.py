"""Let torch.distributed.pipelining start on fake ranks."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from meshtrace._compat.patching import patch
from meshtrace.errors import UsageError


def stages_without_peers() -> AbstractContextManager[None]:
    """Stages vote on whether all know their shapes. The vote is sent, and we give the result."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None or not hasattr(module.PipelineStage, "_warmup_backward_result"):
        return nullcontext()

    def wrap(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def result(stage: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            if module.InferenceMode.needs_dynamic(stage._user_meta, stage.has_backward):
                raise UsageError(
                    "a pipeline stage learns its shapes from its neighbours, and fake ones cannot "
                    "answer. Give PipelineStage its input_args and output_args (with DTensors, "
                    "input_grads and output_grads too), or trace with --real."
                )
            original(stage, *args, **kwargs)
            return torch.tensor([1], dtype=torch.int32)

        return result

    return patch("pipeline-vote", module.PipelineStage, "_warmup_backward_result", wrap)
