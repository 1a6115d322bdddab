"""Turns the machine's news of checkpoints into events."""

import torch

from meshtrace.capture.events import TensorLoaded, TensorSaved
from meshtrace.capture.stream import Stream
from meshtrace.machine.tensors.listener import Listener


class Saves(Listener):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def saving(self, tensor: torch.Tensor, *, is_for_a_file: bool) -> int | None:
        self._stream.emit(event := TensorSaved(tensor, is_for_a_file))
        return event.tag

    def loaded(self, tensor: torch.Tensor, tag: int) -> None:
        self._stream.emit(TensorLoaded(tensor, tag))
