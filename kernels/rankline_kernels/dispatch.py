"""Chooses between a Triton kernel and its PyTorch twin. Nothing here falls back."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_forced: str | None = None
_chosen: dict[str, set[str]] = {}
# The largest calls at which plain PyTorch was measured to be quicker, on an H200. For attention
# that counts pairs of positions, and for the norm numbers.
_TWIN_UP_TO = {"attention": 128 * 200**2, "norm": 25_600 * 50}


def implementation(device: torch.device | str) -> str:
    """Name what runs large calls on `device`: "triton" or "pytorch"."""
    chosen = _forced or ("triton" if torch.device(device).type == "cuda" else "pytorch")
    if chosen == "triton" and not _TRITON_INSTALLED:
        raise RuntimeError(
            "The GPU kernels need the triton package. Run `pip install triton`, or choose the "
            'slower path with rankline_kernels.force_implementation("pytorch").'
        )
    return chosen


@contextmanager
def force_implementation(name: str) -> Iterator[None]:
    """Use "triton" or "pytorch" on every device and thread until the block ends."""
    global _forced
    if name not in ("triton", "pytorch"):
        raise ValueError(f'The implementation is "triton" or "pytorch", not {name!r}.')
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def exporting() -> bool:
    if torch.jit.is_tracing():
        return True
    # In torch 2.11, is_exporting() is true under torch.compile too. The flag behind it is not.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def uses_triton(operation: str, tensor: Tensor, size: int = 0) -> bool:
    if exporting():
        return False
    name = implementation(tensor.device)
    if not _forced and size <= _TWIN_UP_TO.get(operation, -1):
        name = "pytorch"
    if not torch.compiler.is_compiling():
        _chosen.setdefault(operation, set()).add(name)
    return name == "triton"


def take_choices() -> dict[str, list[str]]:
    """Which implementations have run each operation since the last call."""
    return {operation: sorted(_chosen.pop(operation)) for operation in sorted(_chosen)}


def eager_on_cpu(tensor: Tensor) -> bool:
    """Whether hand-written loops and backward passes may run: no graph is being recorded."""
    return tensor.device.type == "cpu" and not (exporting() or torch.compiler.is_compiling())
