"""The dense companions of the tables: Paddle's dense rules, and its data norm."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .config import TableConfig

_PRIOR = 1e4
_EPSILON = 1e-5


class DenseRule(torch.optim.Optimizer):
    """Plain SGD (`naive`), or Paddle's `adam`, which does not correct its momentum:

    C = a C + 1;  G = a G + g^2;  m = b m + (1 - b) g;  w -= lr m sqrt((1 + eps) / (G / C + eps))
    """

    def __init__(self, parameters: Iterable[Any], config: TableConfig) -> None:
        self.config = config.dense
        super().__init__(parameters, {"lr": config.dense.learning_rate})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"config": self.config}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if self.config.optimizer == "naive":
                    weight.add_(weight.grad, alpha=-group["lr"])
                else:
                    self._adam(weight, weight.grad, group["lr"])
        return loss

    def _adam(self, weight: Tensor, gradient: Tensor, rate: float) -> None:
        state, config = self.state[weight], self.config
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float64)
            state["squares"], state["momentum"] = torch.zeros_like(weight), torch.zeros_like(weight)
        steps, decay = state["step"].add_(1).item(), config.ada_decay
        count = steps if decay == 1 else (1 - decay**steps) / (1 - decay)
        state["squares"].mul_(decay).addcmul_(gradient, gradient)
        state["momentum"].lerp_(gradient, 1 - config.mom_decay)
        root = state["squares"].div(count).add_(config.ada_epsilon).sqrt_()
        weight.addcdiv_(state["momentum"], root, value=-rate * (1 + config.ada_epsilon) ** 0.5)


class DataNorm(nn.Module):
    """Standardises [..., features] with decayed running sums, and never with the batch's own.

    In training mode a batch joins the sums after it is transformed. Under `torch.distributed`
    every rank's batch does, so all ranks must call it alike.
    """

    count: Tensor
    total: Tensor
    squares: Tensor

    def __init__(self, features: int, config: TableConfig) -> None:
        super().__init__()
        self.decay_rate = config.datanorm_decay_rate
        # In float32 a decay of one in a million would be lost to rounding.
        for name, start in {"count": _PRIOR, "total": 0.0, "squares": _PRIOR}.items():
            self.register_buffer(name, torch.full((features,), start, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        mean, scale = self.total / self.count, (self.count / self.squares).sqrt()
        if self.training:
            self._observe(values.detach().double().flatten(0, -2), mean)
        return (values - mean.to(values.dtype)) * scale.to(values.dtype)

    def _observe(self, batch: Tensor, mean: Tensor) -> None:
        rows = torch.full_like(mean, len(batch))
        gains = torch.stack([rows, batch.sum(0), (batch - mean).square().sum(0) + rows * _EPSILON])
        if distributed.is_initialized():
            distributed.all_reduce(gains)
        # One value that is not finite would spoil its feature for good.
        usable = gains.isfinite().all(0)
        for sums, gain in zip((self.count, self.total, self.squares), gains, strict=True):
            sums.copy_(torch.where(usable, sums * self.decay_rate + gain, sums))
