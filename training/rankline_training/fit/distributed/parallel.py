"""Data parallelism, applied to a task from outside."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from . import ranks


class _Loss(nn.Module):
    """A task may use any method of its model, and DDP watches only `forward`."""

    def __init__(self, model: nn.Module, loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        # DDP warns every user if it looks for unused weights in a step that has none.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, batch: Callable[[], Any]) -> Tensor:
        return self.loss(batch())


def data_parallel(model: nn.Module, loss: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """`loss` gives this rank's part of the whole batch's loss, so gradients are summed."""
    if ranks.count() == 1:
        return loss
    with warnings.catch_warnings():
        # Older versions of PyTorch lack its successor.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        wrapped = DistributedDataParallel(
            _Loss(model, loss),
            broadcast_buffers=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
    wrapped.register_comm_hook(None, _sum)
    # In a closure, which keeps DDP from taking the batch apart in search of tensors.
    return lambda batch: wrapped(lambda: batch)


def _sum(_: None, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    work = distributed.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


# DDP checks a hook's annotations, and takes strings for mistakes.
_sum.__annotations__.clear()
