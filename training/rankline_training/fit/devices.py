"""What differs between training on a CPU and on a GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def has_bfloat16(device: str) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cuda.is_bf16_supported(including_emulation=False)


def sent(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory a copy joins the GPU's queue, so the host can prepare the next batch."""
    tensor = torch.as_tensor(values)
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """As `unique` with its inverse. On a GPU repeats stay, unused, or the host would wait."""
    if values.is_cpu:
        return values.unique(return_inverse=True)
    ordered = values.flatten().sort().values
    return ordered, torch.searchsorted(ordered, values.contiguous())
