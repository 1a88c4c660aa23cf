"""Argument handling that the operations share."""

from __future__ import annotations

import torch
from torch import Tensor

from .dispatch import eager_on_cpu

NORM_EPSILON = 1e-6


def require(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds everywhere.

    On a GPU this is a device assertion, as PyTorch's own index checks are: reading the answer
    would stall every step.
    """
    holds = condition if condition.dim() == 0 else condition.all()
    if not eager_on_cpu(holds):
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)


def between(values: Tensor, low: int, high: int) -> Tensor:
    return values.clamp(low, high) == values


def check_integers(name: str, values: Tensor) -> None:
    if values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, not {values.dtype}.")


def product_dtype(first: Tensor, *others: Tensor) -> torch.dtype:
    """The type in which to multiply matrices: autocast's, or else the widest of the inputs'."""
    if torch.is_autocast_enabled(first.device.type):
        return torch.get_autocast_dtype(first.device.type)
    dtype = first.dtype
    for other in others:
        dtype = torch.promote_types(dtype, other.dtype)
    return dtype
