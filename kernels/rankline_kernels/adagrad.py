"""Adagrad with one accumulator for each row of a table, applied during the backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


class RowwiseAdagrad:
    """Pass it to `embedding_bag`, and `backward()` updates `tables` instead of their gradients.

    With g the sum of a row's gradients in one call, squares += mean(g²) and then
    row -= lr · g / (sqrt(squares) + eps). Set `lr` between steps to follow a schedule.
    """

    def __init__(self, tables: Iterable[Tensor] | Tensor, lr: float, eps: float = 1e-8) -> None:
        if not (0 <= lr < math.inf and 0 < eps < math.inf):
            raise ValueError(f"Adagrad needs lr >= 0 and eps > 0, not {lr} and {eps}.")
        self.lr, self.eps = lr, eps
        # The tables are kept, so that their ids cannot be reused.
        self._state = {
            id(table): (table, table.new_zeros(table.shape[0], dtype=torch.float32))
            for table in ([tables] if isinstance(tables, Tensor) else tables)
        }

    def squares_of(self, table: Tensor) -> Tensor:
        """The accumulators of `table`, float32 [rows]."""
        if id(table) not in self._state:
            raise ValueError("This table was not given to the RowwiseAdagrad that is to update it.")
        _, squares = self._state[id(table)]
        if squares.device != table.device or squares.shape[0] != table.shape[0]:
            raise ValueError("A table was moved or resized. Build its RowwiseAdagrad afterwards.")
        return squares

    def state_dict(self) -> dict[str, Tensor]:
        return {f"squares.{i}": squares for i, (_, squares) in enumerate(self._state.values())}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if {k: v.shape for k, v in own.items()} != {k: v.shape for k, v in state.items()}:
            raise ValueError("The saved Adagrad state belongs to other tables.")
        for name, squares in own.items():
            squares.copy_(state[name])


@torch.no_grad()
def update_twin(optimizer: RowwiseAdagrad, table: Tensor, sparse_grad: Tensor) -> None:
    grad = sparse_grad.float().coalesce()
    rows, totals = grad.indices()[0], grad.values()
    squares = optimizer.squares_of(table)
    history = squares.index_select(0, rows) + totals.square().mean(1)
    squares.index_copy_(0, rows, history)
    steps = totals * (-optimizer.lr / (history.sqrt() + optimizer.eps))[:, None]
    table.index_add_(0, rows, steps.to(table.dtype))
