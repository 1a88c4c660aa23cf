"""The gate of an HSTU block: dropout(gate · LayerNorm(attended))."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..checks import NORM_EPSILON
from ..dispatch import eager_on_cpu, exporting, uses_triton

_LEVELS = 1 << 16


def norm_gate_dropout(attended: Tensor, gate: Tensor, p: float, training: bool) -> Tensor:
    """Normalise the last axis, with no affine terms, then gate it and drop a share `p`."""
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout share must lie between 0 and 1, not {p}.")
    if not exporting() and attended.shape != gate.shape:
        raise ValueError(f"The gate is {list(gate.shape)}, but the input {list(attended.shape)}.")
    if uses_triton("norm", attended, attended.numel()):
        from ..gpu.norm import gated_norm

        # Drawn by PyTorch on the device, so seeding, checkpointing and CUDA graphs all work.
        seed = torch.randint(1 << 62, (1,), device=gate.device) if training and p else None
        if gate.dim() == 2:
            # Even a reshape that changes nothing is a step of the backward pass.
            return gated_norm(attended, gate, seed, float(p))
        size = gate.shape[-1]
        rows = gated_norm(attended.reshape(-1, size), gate.reshape(-1, size), seed, float(p))
        return rows.view(gate.shape)
    gated = gate * functional.layer_norm(attended, [int(attended.shape[-1])], eps=NORM_EPSILON)
    return dropout(gated, p, training)


def dropout(values: Tensor, p: float, training: bool) -> Tensor:
    """On a CPU, PyTorch draws a number for each value. Here one draw serves four."""
    dropped = round(p * _LEVELS)
    if not (training and 0 < dropped < _LEVELS and eager_on_cpu(values)):
        return functional.dropout(values, p, training)
    count = values.numel()
    bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(1 << 63), None)
    kept = bits.view(torch.int16)[:count].view(values.shape).float().ge_(dropped - _LEVELS // 2)
    return values * kept.mul_(_LEVELS / (_LEVELS - dropped)).to(values.dtype)
