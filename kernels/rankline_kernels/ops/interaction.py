"""DLRM's interaction: the dot product of every pair of features."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..checks import product_dtype
from ..dispatch import eager_on_cpu, exporting, uses_triton

# ONNX Runtime makes a call for each product of a batch, which costs more than so few pairs do.
_FEW = 4


def dot_interaction(features: Tensor) -> Tensor:
    """[batch, F, size] to [batch, F(F-1)/2], ordered (1,0), (2,0), (2,1), (3,0) and so on."""
    if features.dim() != 3:
        raise ValueError(f"Features must be [batch, count, size], not {list(features.shape)}.")
    if uses_triton("interaction", features):
        from ..gpu.interaction import interact

        return interact(features.to(product_dtype(features)))
    if eager_on_cpu(features) and features.shape[1] > 1:
        # Many tiny products are slower in bfloat16.
        with torch.autocast("cpu", enabled=False):
            products = _Pairs.apply(features.float())
        return products.to(product_dtype(features))
    # A constant list, because ONNX has no operator for the indices of a triangle.
    count, size = map(int, features.shape[1:])
    below = torch.tensor(_below(count), dtype=torch.int64, device=features.device)
    if exporting() and 1 < count <= _FEW:
        products = features.index_select(1, below // count) * features.index_select(
            1, below % count
        )
        return (products.flatten(0, 1) @ features.new_ones(size, 1)).reshape(-1, len(below))
    return (features @ features.transpose(1, 2)).flatten(1).index_select(1, below)


def _below(count: int) -> list[int]:
    return [row * count + column for row in range(count) for column in range(row)]


@cache
@torch.inference_mode(False)
def _triangle(count: int) -> tuple[Tensor, Tensor]:
    """The pairs' places in the square, and the pair at each place of it."""
    below, square = torch.tensor(_below(count)), torch.zeros(count * count, dtype=torch.int64)
    square[below] = torch.arange(len(below))
    square = square.reshape(count, count)
    return below, (square + square.T).flatten()


class _Pairs(torch.autograd.Function):
    """The products are symmetric, so their gradient takes one product where autograd takes two."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        below, _ = _triangle(features.shape[1])
        return (features @ features.transpose(1, 2)).flatten(1).index_select(1, below)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (features,) = ctx.saved_tensors
        count = features.shape[1]
        _, pairs = _triangle(count)
        square = grad.gather(1, pairs.expand(len(grad), -1)).view(len(grad), count, count)
        square.diagonal(dim1=1, dim2=2).zero_()
        return square @ features
