"""Reads of a tensor's value that run no op, and that the dispatch mode therefore cannot see."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace.capture.events import ValueRead
from meshtrace.capture.stream import Stream


def watching_value_reads(stream: Stream) -> AbstractContextManager[None]:
    def wrap(original: Callable[..., str]) -> Callable[..., str]:
        @disable_dynamo
        def __repr__(tensor: torch.Tensor, **options: object) -> str:
            if stream.in_step:
                stream.emit(ValueRead(tensor))
            return original(tensor, **options)

        return __repr__

    return patches.PRINTED_FAKES.applied(wrap)
