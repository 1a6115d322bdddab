"""The kernels of an RNN. A trace runs the ops of each time step, where cuDNN makes one call."""

import msgspec
from torch import nn

from meshtrace.capture.sites import Sites
from meshtrace.estimating.taping.tape import Work


class Rnns:
    def __init__(self, sites: Sites) -> None:
        self._sites, self._named = sites, 0
        self._rnns: set[str] = set()

    def __contains__(self, name: str | None) -> bool:
        """Of several modules that one variable has held, the last counts."""
        if self._sites.named != self._named:
            latest = {own: module for module, own in self._sites.names.items()}
            self._rnns = {own for own, module in latest.items() if isinstance(module, nn.RNNBase)}
            self._named = self._sites.named
        return name in self._rnns


def under_cudnn(work: Work) -> Work | None:
    """Return what is left of an op's work. cuDNN fuses all but the products, and takes TF32."""
    if work.kind != "matmul":
        return None
    return msgspec.structs.replace(work, precision="tf32") if work.precision == "full" else work
