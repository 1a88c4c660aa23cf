"""Who attends to whom, and across what distance and time. Built once a batch, for all blocks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import between, require
from .dispatch import exporting, uses_triton

TIME_BUCKETS = 129
BUCKET_WIDTH = 0.301
BAD_LENGTHS = "Each sequence needs 0 <= num_targets <= length <= the width or max_length."


@dataclass(frozen=True)
class Pairs:
    """What the PyTorch path knows of each query and key: [batch or 1, width, width]."""

    visible: Tensor
    distances: Tensor
    buckets: Tensor | None


@dataclass(frozen=True)
class AttentionLayout:
    """The result of `attention_layout`. Pass it on; its fields are private to this package."""

    lengths: Tensor
    width: int
    times: Tensor | None
    query_times: Tensor | None
    num_targets: Tensor | None
    pairs: Pairs | None


def attention_layout(
    lengths: Tensor,
    width: int,
    times: Tensor | None = None,
    query_times: Tensor | None = None,
    num_targets: Tensor | None = None,
) -> AttentionLayout:
    """Describe a right-padded batch of `lengths` [batch] sequences, `width` positions wide.

    `times` and `query_times` are int64 seconds, [batch, width]; the second defaults to the first.
    The last `num_targets` [batch] entries of a sequence, which `lengths` counts, are candidates:
    they share the position after the history, and each sees the history and itself alone.
    """
    if query_times is None:
        query_times = times
    if not exporting():
        check_sequences(lengths, num_targets, times, query_times, (lengths.shape[0], width))
    pairs = None
    if uses_triton("attention", lengths, lengths.shape[0] * width**2):
        # The kernels use lengths as addresses. The PyTorch path cannot leave its tensors.
        require(lengths_fit(lengths, width, num_targets), BAD_LENGTHS)
    else:
        pairs = pair_up(lengths, width, times, query_times, num_targets)
    return AttentionLayout(lengths, width, times, query_times, num_targets, pairs)


def check_sequences(
    lengths: Tensor,
    num_targets: Tensor | None,
    times: Tensor | None,
    query_times: Tensor | None,
    time_shape: tuple[int, ...],
) -> None:
    if lengths.dim() != 1 or lengths.is_floating_point():
        raise ValueError("Give the sequences as one row of integers.")
    if num_targets is not None and num_targets.shape != lengths.shape:
        raise ValueError(f"num_targets needs one entry for each of {len(lengths)} sequences.")
    if times is None and query_times is not None:
        raise ValueError("query_times needs times as well.")
    for value in (times, query_times):
        if value is not None and (value.dtype != torch.int64 or value.shape != time_shape):
            raise ValueError(
                f"Times must be int64 seconds of shape {list(time_shape)}, "
                f"not {value.dtype} of shape {list(value.shape)}."
            )


def lengths_fit(lengths: Tensor, width: int, num_targets: Tensor | None) -> Tensor:
    fit = between(lengths, 0, width)
    return fit if num_targets is None else fit & (num_targets >= 0) & (num_targets <= lengths)


def pair_up(
    lengths: Tensor,
    width: int,
    times: Tensor | None,
    query_times: Tensor | None,
    num_targets: Tensor | None,
) -> Pairs:
    # Padding needs no mask: it lies to the right of every real query.
    positions = torch.arange(width, device=lengths.device)[None]
    rows, columns = positions[:, :, None], positions[:, None, :]
    visible = columns <= rows
    if num_targets is not None:
        history = (lengths - num_targets).to(torch.int64)[:, None, None]
        visible = visible & ((columns < history) | (columns == rows))
        rows, columns = torch.minimum(rows, history), torch.minimum(columns, history)
    buckets = None
    if times is not None and query_times is not None:
        buckets = time_buckets(query_times[:, :, None] - times[:, None, :])
    return Pairs(visible, (rows - columns).clamp(min=0), buckets)


def time_buckets(gaps: Tensor) -> Tensor:
    """floor(ln(max(|gap|, 1)) / 0.301), at most 128. In float32, gaps of a week would differ."""
    if exporting():
        # The ONNX exporter rounds Python numbers to float32.
        width = torch.tensor([BUCKET_WIDTH], dtype=torch.float64, device=gaps.device)
    else:
        width = gaps.new_full((1,), BUCKET_WIDTH, dtype=torch.float64)
    scaled = gaps.to(torch.float64).abs_().clamp_(min=1).log_().div_(width)
    return scaled.clamp_(max=TIME_BUCKETS - 1).to(torch.int64)
