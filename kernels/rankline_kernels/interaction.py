"""DLRM's interaction: the dot product of every pair of features."""

from __future__ import annotations

import torch
from torch import Tensor

from .checks import product_dtype
from .dispatch import uses_triton


def dot_interaction(features: Tensor) -> Tensor:
    """[batch, F, size] to [batch, F(F-1)/2], ordered (1,0), (2,0), (2,1), (3,0) and so on."""
    if features.dim() != 3:
        raise ValueError(f"Features must be [batch, count, size], not {list(features.shape)}.")
    if uses_triton(features):
        from .gpu.interaction import interact

        return interact(features.to(product_dtype(features)))
    count = int(features.shape[1])
    # A constant list, because ONNX has no operator for the indices of a triangle.
    below = [row * count + column for row in range(count) for column in range(row)]
    products = (features @ features.transpose(1, 2)).flatten(1)
    return products.index_select(1, torch.tensor(below, dtype=torch.int64, device=features.device))
