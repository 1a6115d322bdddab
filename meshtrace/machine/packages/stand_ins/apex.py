"""apex's fused norms and optimizers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from meshtrace.machine.packages.stand_ins import optimizers
from meshtrace.machine.packages.stand_ins.layers import normalised


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any, eps: float, *, is_rms: bool
) -> Tensor:
    x = x.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled() else x
    return normalised(x, tuple(shape), weight, bias, eps, is_rms=is_rms)


def fused_layer_norm_affine(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Any,
    eps: float = 1e-6,
    *_: object,
    **__: object,
) -> Tensor:
    return _norm(x, weight, bias, normalized_shape, eps, is_rms=False)


def fused_rms_norm_affine(
    x: Tensor,
    weight: Tensor | None,
    normalized_shape: Any,
    eps: float = 1e-6,
    *_: object,
    **__: object,
) -> Tensor:
    return _norm(x, weight, None, normalized_shape, eps, is_rms=True)


def fused_rms_norm(
    x: Tensor, normalized_shape: Any, eps: float = 1e-6, *_: object, **__: object
) -> Tensor:
    return fused_rms_norm_affine(x, None, normalized_shape, eps)


class FusedLayerNormAffineFunction:
    apply = staticmethod(fused_layer_norm_affine)


class FusedLayerNorm(nn.LayerNorm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        return _norm(input, self.weight, self.bias, self.normalized_shape, self.eps, is_rms=False)


class FusedRMSNorm(nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return fused_rms_norm_affine(x, self.weight, self.normalized_shape, self.eps or 0.0)


class FusedAdam(torch.optim.Optimizer):
    """Its ``zero_grad`` takes no heed of its argument, and its count of steps is in each group."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "bias_correction": True,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
    }

    def __init__(self, params: Iterable[Any], lr: float = 1e-3, **options: Any) -> None:
        self.set_grad_none = options.pop("set_grad_none", True)
        self.adam_w_mode = options.pop("adam_w_mode", True)
        super().__init__(params, {"lr": lr, **self._DEFAULTS, **options})

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(self.set_grad_none)

    def step(self, closure: Callable[[], Any] | None = None, **_: object) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                for weight in (each for each in group["params"] if each.grad is not None):
                    if not (state := self.state[weight]):
                        state.update(
                            {n: torch.zeros_like(weight) for n in ("exp_avg", "exp_avg_sq")}
                        )
                    self._update(weight, state["exp_avg"], state["exp_avg_sq"], group)
        return loss

    def _update(
        self, weight: Tensor, mean: Tensor, variance: Tensor, group: dict[str, Any]
    ) -> None:
        lists: Any = [[weight.grad], [weight], [mean], [variance]]
        options = (group["step"], self.adam_w_mode, group["bias_correction"], group["weight_decay"])
        optimizers.multi_tensor_adam(
            0, mean, lists, group["lr"], *group["betas"], group["eps"], *options
        )


class FusedSGD(torch.optim.SGD):
    def __init__(self, *args: Any, **options: Any) -> None:
        own = ("wd_after_momentum", "materialize_master_grads", "set_grad_none")
        super().__init__(
            *args, **{n: value for n, value in options.items() if n not in own}, fused=True
        )


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], flag: Tensor, lists: Any, *args: object) -> Any:
        return op(self.chunk_size, flag, lists, *args)


_NORMS = {
    **dict.fromkeys(("FusedLayerNorm", "MixedFusedLayerNorm"), FusedLayerNorm),
    **dict.fromkeys(("FusedRMSNorm", "MixedFusedRMSNorm"), FusedRMSNorm),
}
_FUNCTIONS = (
    fused_layer_norm_affine,
    fused_rms_norm_affine,
    fused_rms_norm,
    FusedLayerNormAffineFunction,
)
_KERNELS = (
    optimizers.multi_tensor_adam,
    optimizers.multi_tensor_l2norm,
    optimizers.multi_tensor_scale,
)
MODULES = {
    "amp_C": {each.__name__: each for each in _KERNELS},
    "apex.multi_tensor_apply": {
        "MultiTensorApply": MultiTensorApply,
        "multi_tensor_applier": MultiTensorApply(2048 * 32),
    },
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": {**_NORMS, **{f.__name__: f for f in _FUNCTIONS}},
    "apex.optimizers": {"FusedAdam": FusedAdam, "FusedSGD": FusedSGD},
    "apex.contrib.clip_grad": {"clip_grad_norm_": partial(nn.utils.clip_grad_norm_, foreach=True)},
}
