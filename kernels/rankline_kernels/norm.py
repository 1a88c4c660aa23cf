"""The gate of an HSTU block: dropout(gate · LayerNorm(attended))."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

EPSILON = 1e-6


def norm_gate_dropout(attended: Tensor, gate: Tensor, p: float, training: bool) -> Tensor:
    """Normalise the last axis, with no affine terms, then gate it and drop a share `p`."""
    gated = gate * functional.layer_norm(attended, [int(attended.shape[-1])], eps=EPSILON)
    return functional.dropout(gated, p, training)
