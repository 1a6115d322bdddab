"""Whether the step computes in 16 bits or fewer anywhere, which explains larger rounding errors."""

import torch

from meshtrace.capture.events import OpRan
from meshtrace.capture.stream import Observer


class Precision(Observer):
    def on_op(self, event: OpRan) -> None:
        result = event.result
        if type(result) is torch.Tensor and result.is_floating_point() and result.itemsize < 4:
            self.stream.notes.mixed_precision = True
