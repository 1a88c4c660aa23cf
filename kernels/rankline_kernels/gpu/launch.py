"""What every operator does around a launch: checks, tile sizes and autotuning."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .tiles import INTERPRETED

# For operators that cache a tensor, which must not come from Inductor's CUDA graph memory.
KEEPS_TENSORS = (torch.Tag.cudagraph_unsafe,)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SMALLEST_DOT = 16


class Tile(NamedTuple):
    """One way to cut up a kernel's work: its `ROWS` and `COLUMNS`, and Triton's two options."""

    rows: int
    columns: int
    warps: int
    stages: int


def tuned(kernel: Any, tiles: tuple[Tile, ...], key: str, sums: str = "") -> Any:
    """`kernel`, with the fastest of `tiles` for each dtype and value of the `key` arguments.

    Trials run on the real arguments, so `sums` must name those that the kernel adds to. They have
    to start at zero, and are cleared before every trial and before the run that counts.
    """
    return _autotuner(kernel, candidates(tiles), key, sums)


def candidates(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    return tiles[:1] if INTERPRETED else tiles


def time_trial(run: Callable[[], Any], quantiles: tuple[float, ...]) -> list[float]:
    return triton.testing.do_bench(run, warmup=3, rep=15, quantiles=quantiles)


@cache
def _autotuner(kernel: Any, tiles: tuple[Tile, ...], key: str, sums: str) -> Any:
    configs = [
        triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps, num_stages=stages)
        for rows, columns, warps, stages in tiles
    ]
    tune = triton.autotune(configs, key.split(), reset_to_zero=sums.split(), do_bench=time_trial)
    return tune(kernel)


def on_device(first: Tensor, *others: Tensor | None) -> AbstractContextManager[Any]:
    """Check the arguments, and select their GPU: Triton launches on the current one."""
    if first.dtype not in _FLOATS:
        raise ValueError(
            f"The GPU kernels take float32, bfloat16 or float16, not {first.dtype}. Convert the "
            'inputs, or use rankline_kernels.force_implementation("pytorch").'
        )
    device = first.device
    for other in others:
        if other is not None and other.device != device:
            raise ValueError(f"Inputs are on {first.device} and {other.device}. Move them to one.")
    if first.is_cuda:
        current = device.index == torch.cuda.current_device()
        return nullcontext() if current else torch.cuda.device(device)
    if not INTERPRETED:
        raise RuntimeError(
            f"The Triton kernels cannot run on {first.device}. Use a GPU, or set "
            "TRITON_INTERPRET=1 before Python starts."
        )
    return nullcontext()


def announce_atomics(operation: str) -> None:
    """Honour `torch.use_deterministic_algorithms`, as PyTorch's own atomic kernels do."""
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = (
        f"The backward kernel of {operation} adds in no fixed order. For repeatable bits, use "
        'rankline_kernels.force_implementation("pytorch").'
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def dot_precision(dtype: torch.dtype) -> str:
    """One TF32 pass where PyTorch would use it. Otherwise three, which restore float32."""
    if dtype != torch.float32 or torch.version.hip:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def block_for(size: int) -> int:
    """The narrowest tile that holds `size` entries and that the tensor cores accept."""
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Kernels follow any stride but the last, so a slice of a projection is not copied."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
