"""The dynamic tables as a torch module."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.autograd.function import once_differentiable

from rankline_contract.errors import ConfigError, DataError

from . import checkpoints
from .batches import GRADIENTS, Batch, Pushes
from .config import TableConfig
from .sharing import Alone, ParameterServer
from .table import SparseTable


class DynamicEmbedding(nn.Module):
    """Embeds 64-bit keys with no vocabulary. It has no parameters: call `push` after `backward`.

    `widths` has a width for each feature, or is None for the config's `embedx_dim`.
    `slot_features` names the feature of each column of keys. With `servable_only`, eval mode gives
    exactly what a fresh base would serve.

    With `sharing`, the ranks of `torch.distributed` each hold some shards, and all of them must
    make the same calls, apart from the number of batches that they evaluate before a `flush`.
    """

    _placement: Tensor

    def __init__(
        self,
        config: TableConfig,
        widths: Sequence[int] | None,
        slot_features: Sequence[int],
        seed: int = 0,
        *,
        servable_only: bool = False,
        sharing: str | None = None,
        window: int | None = None,
        staleness: int = 2,
        disk_folder: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.config, self.servable_only = config, servable_only
        self.window = config.window if window is None else window
        if sharing not in (None, "sync", "async"):
            raise ConfigError(f"sharing is 'sync', 'async' or None, not {sharing!r}.")
        if self.window < 1 or staleness < 0:
            raise ConfigError("window must be at least 1, and staleness at least 0.")
        self._slot_features = np.array(slot_features, np.int64)
        named = sorted(set(self._slot_features.tolist()))
        widths = [config.embedx_dim] * len(named) if widths is None else widths
        if named != list(range(len(widths))) or np.any(np.diff(self._slot_features) < 0):
            raise ConfigError(
                f"slot_features must name each of the {len(widths)} features from 0 on, in order, "
                f"not {list(slot_features)}."
            )
        table = SparseTable(config, widths, int(seed), Path(disk_folder) if disk_folder else None)
        self.widths: tuple[int, ...] = tuple(table.layout.widths.tolist())
        self._holder = Alone(table)
        if sharing and distributed.is_initialized() and distributed.get_world_size() > 1:
            self._holder = ParameterServer(table, staleness if sharing == "async" else None)
        self._serials = itertools.count()
        self._learnt: dict[int, Batch] = {}
        self._waiting: list[Pushes] = []
        # It follows `.to()`, and so says where the outputs go.
        self.register_buffer("_placement", torch.empty(0), persistent=False)

    def __len__(self) -> int:
        """The number of rows that this rank holds."""
        with self._holder.lock:
            return len(self._holder.table)

    def __bool__(self) -> bool:
        return True

    def forward(self, keys: np.ndarray) -> tuple[Tensor, Tensor]:
        """Sum each feature's slots of uint64 `keys` [B, slots], in which 0 is padding.

        Returns the first-order weights [B, features] and the vectors [B, sum(widths)].
        """
        slots = len(self._slot_features)
        if (
            not isinstance(keys, np.ndarray)
            or keys.dtype != np.uint64
            or keys.shape[1:] != (slots,)
        ):
            found = f"{getattr(keys, 'dtype', type(keys).__name__)} {list(np.shape(keys))}"
            raise DataError(f"keys must be a NumPy uint64 array [B, {slots}], not {found}.")
        batch = Batch(keys, self._slot_features, self._holder.table.layout.widths)
        learning = self.training and torch.is_grad_enabled()
        values = self._holder.pull(batch.keys, learning, self.servable_only and not self.training)
        anchor = torch.empty(0, requires_grad=learning)
        outputs = _Pooling.apply(anchor, batch, values, self._learnt, next(self._serials))
        return outputs[0].to(self._placement), outputs[1].to(self._placement)

    def push(self, labels: Tensor | np.ndarray | float, scale: float = 1.0) -> None:
        """Learn from the batches that `backward` has reached since the last push.

        `labels` has a value from 0 to 1 for each of their examples, in order, or one for all.
        `scale` turns their gradients into a sum over examples: for a mean loss, the batch size.
        """
        batches = [batch for _, batch in sorted(self._learnt.items())]
        if not batches:
            raise ConfigError("There is nothing to push. Call backward() first, in training mode.")
        if not math.isfinite(scale):
            raise ConfigError(f"scale must be finite, not {scale}.")
        ends = list(itertools.accumulate(map(len, batches)))
        clicks = np.split(_checked_labels(labels, ends[-1]), ends[:-1])
        self._learnt.clear()
        parts = [batch.pushes(part, scale) for batch, part in zip(batches, clicks, strict=True)]
        self._waiting.append(Pushes.merge(parts))
        if len(self._waiting) >= self.window:
            self._holder.push(self._take_waiting())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the batches since the last push, as for a step that is skipped."""
        self._learnt.clear()

    def flush(self) -> None:
        """Apply every push that still waits. Ranks meet here, answering others' look-ups."""
        self._holder.finish(self._take_waiting())

    def save(self, folder: str | Path) -> None:
        """Write a checkpoint. It replaces the one in `folder` whole, or not at all."""
        self.flush()
        holder, path = self._holder, Path(folder)
        written = holder.together(lambda: checkpoints.write_shards(holder.table, path))
        files = list(itertools.chain(*written))
        holder.together(
            lambda: None if holder.rank else checkpoints.commit(holder.table, path, files)
        )

    def load(self, folder: str | Path) -> None:
        """Replace every row with a checkpoint's. If that fails, the rows stay."""
        self.flush()
        holder, loaded = self._holder, []
        holder.together(
            lambda: loaded.append(
                checkpoints.read(holder.table, Path(folder), holder.rank, holder.ranks)
            )
        )
        holder.table = loaded[0]
        self._learnt.clear()

    def end_day(self) -> dict[str, int]:
        """Decay the counters, delete faded rows, age the rest and move cold ones to disk.

        Returns the rows `deleted`, `demoted` and left (`rows`), over all ranks.
        """
        self.flush()
        return _total(self._holder.together(self._holder.table.end_day))

    def warm_start(self, folder: str | Path) -> dict[str, int]:
        """Continue from yesterday's checkpoint: `load`, then `end_day`."""
        self.load(folder)
        return self.end_day()

    def statistics(self, all_ranks: bool = False) -> dict[str, int]:
        """Counts for this rank, or with `all_ranks`, which every rank must ask for, their sums."""
        if all_ranks:
            self.flush()
            return _total(self._holder.together(self.statistics))
        with self._holder.lock:
            return self._holder.table.statistics()

    def whole_table(self) -> SparseTable:
        """For the writers of bases and deltas."""
        if self._holder.ranks > 1:
            raise ConfigError(
                "This rank holds only some of the rows. Save a checkpoint, load it without "
                "`sharing`, and export that."
            )
        self.flush()
        return self._holder.table

    def extra_repr(self) -> str:
        return f"widths={list(self.widths)}, rows={len(self):,}"

    def _take_waiting(self) -> Pushes:
        waiting, self._waiting = self._waiting, []
        if waiting:
            return Pushes.merge(waiting)
        sums = np.empty((0, GRADIENTS + 1 + max(self.widths)), np.float32)
        return Pushes(np.empty(0, np.uint64), np.empty(0, np.int64), sums)


class _Pooling(torch.autograd.Function):
    """A batch is kept for `push` only once a gradient reaches it, so others cannot pile up."""

    @staticmethod
    def forward(
        context: Any, _: Tensor, batch: Batch, values: np.ndarray, learnt: Any, serial: int
    ) -> tuple[Tensor, ...]:
        context.batch, context.learnt, context.serial = batch, learnt, serial
        return tuple(map(torch.from_numpy, batch.pool(values)))

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        context.batch.add_gradients(*(part.detach().contiguous().numpy() for part in gradients))
        context.learnt[context.serial] = context.batch
        return (None,) * 5


def _checked_labels(labels: Tensor | np.ndarray | float, count: int) -> np.ndarray:
    if isinstance(labels, Tensor):
        labels = labels.detach().to("cpu", torch.float32).numpy()
    values = np.array(labels, np.float32)
    if values.ndim and values.size != count:
        raise DataError(
            f"push got {values.size} labels for the {count} examples since the last push."
        )
    if not np.all((values >= 0) & (values <= 1)):
        raise DataError("Labels must lie between 0 and 1.")
    return values.ravel() if values.ndim else np.full(count, values)


def _total(counts: list[dict[str, int]]) -> dict[str, int]:
    return {name: sum(part[name] for part in counts) for name in counts[0]}
