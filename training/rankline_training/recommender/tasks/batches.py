"""Cuts histories into windows, draws a target for each position, and batches by length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rankline_training.fit.devices import sent
from rankline_training.fit.distributed import ranks
from rankline_training.fit.distributed.samplers import balanced_share

from ..config import Retrieval
from ..data.dataset import Dataset
from ..models.encoder import Sequences

NO_TARGET = -1
_SHORTEST_TO_CUT = 32
# Each position lists what came before it, so a very long history would cost its square.
_MOST_SEEN = 1_000
# A small night replays as if it filled this many batches, or the model would follow its whims.
_LEAST_NEW_BATCHES = 12


@dataclass(frozen=True)
class WindowBatch:
    sequences: Sequences
    users: Tensor
    positions: Tensor
    """Flat indices of the positions that have a target."""
    targets: Tensor
    all_targets: Tensor
    """Those of the whole batch, of which this rank may have only a share."""
    weight: float
    """This rank's part of the whole batch's targets."""
    seed: int
    """For draws that all ranks make alike."""
    seen: Tensor | None = None
    """[2, N] pairs each target with the items that `exclude_seen` would remove at its position."""


@dataclass(frozen=True)
class Epoch:
    """One shuffle of the data: the batches' windows, as (start, end) rows, and what they hold.

    It does not depend on the number of ranks. Each takes a share of every batch's windows.
    """

    source: WindowBatcher
    order: np.ndarray
    targets: np.ndarray
    windows: list[np.ndarray]
    untimed_users: np.ndarray
    seeds: np.ndarray
    seen_items: np.ndarray | None
    """The items in `order`, and -1 for an event that does not count as seen."""

    def __len__(self) -> int:
        return len(self.windows)

    def __iter__(self) -> Iterator[WindowBatch]:
        return self.starting_at(0)

    def starting_at(self, step: int) -> Iterator[WindowBatch]:
        return (self.batch(n, ranks.rank(), ranks.count()) for n in range(step, len(self)))

    def batch(self, number: int, rank: int, count: int) -> WindowBatch:
        data, tensor, whole = self.source.data, self.source.tensor, self.windows[number]
        own = balanced_share(whole[:, 1] - whole[:, 0], rank, count)
        # A rank with no share still has to take the step, so it repeats a window at no weight.
        windows = whole[own] if len(own) else whole[:1]
        starts, ends = windows[:, :1], windows[:, 1:]
        events, targets = self._laid_out(windows)
        positions = (targets != NO_TARGET).nonzero()[0]
        everyones = targets if count == 1 else self._laid_out(whole)[1]
        everyones = everyones[everyones != NO_TARGET]
        users = data.users[windows[:, 0]]

        times = next_times = None
        if self.source.next_times is not None and data.times is not None:
            timed = ~self.untimed_users[users, None]
            times = tensor(data.times[events] * timed)
            next_times = tensor(self.source.next_times[events] * timed)
        shuffled = self.order[events]
        types = None if data.types is None else tensor(data.types[shuffled])
        lengths = tensor((ends - starts)[:, 0])
        sequences = Sequences(tensor(data.items[shuffled]), lengths, times, next_times, types)
        weight = len(positions) / len(everyones) if len(own) else 0.0
        return WindowBatch(
            sequences,
            tensor(users),
            tensor(positions),
            tensor(targets[positions]),
            tensor(everyones),
            weight,
            int(self.seeds[number]),
            self._seen(events.ravel()[positions]),
        )

    def _seen(self, events: np.ndarray) -> Tensor | None:
        data = self.source.data
        if self.seen_items is None:
            return None
        counts = np.minimum(events + 1 - data.offsets[data.users[events]], _MOST_SEEN)
        pairs = np.empty((2, counts.sum()), np.int64)
        pairs[0] = np.arange(len(events)).repeat(counts)
        places = (events + 1 - counts.cumsum()).repeat(counts) + np.arange(pairs.shape[1])
        pairs[1] = self.seen_items.take(places)
        if data.event_types is not None:
            pairs = pairs.compress(pairs[1] >= 0, axis=1)
        return self.source.tensor(pairs)

    def _laid_out(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The events in padded rows, and their targets in one flat row."""
        starts, ends = windows[:, :1], windows[:, 1:]
        places = starts + np.arange(self.source.width_for(ends - starts).max())
        events = np.minimum(places, ends - 1)
        return events, np.where(places < ends, self.targets[events], NO_TARGET).ravel()


class WindowBatcher:
    """Every event of a history is learned from, however many windows that takes."""

    def __init__(
        self,
        data: Dataset,
        config: Retrieval,
        baskets: bool,
        timed: bool,
        device: torch.device,
        lists_seen: bool = False,
    ) -> None:
        self.seen_items = data.items if lists_seen else None
        if lists_seen and data.event_types is not None and data.types is not None:
            self.seen_items = np.where(np.take(data.event_types.seen, data.types), data.items, -1)
        self.data, self.config, self.device = data, config, device
        self.step_starts, self.step_ends = data.steps(baskets)
        user_ends = data.offsets[1:][data.users]
        self.next_times = None
        if timed and data.times is not None:
            self.next_times = data.times[np.minimum(self.step_ends, user_ends - 1)]

        # Each event's next step with targets in it, as a range of `target_events`.
        self.target_events = np.append(data.is_target.nonzero()[0], len(data.items))
        self.next_first = self.target_events.searchsorted(self.step_ends)
        following = self.target_events[self.next_first]
        self.has_next = following < user_ends
        step_ends = self.step_ends[np.minimum(following, len(data.items) - 1)]
        self.next_count = self.target_events.searchsorted(step_ends) - self.next_first
        self.is_new = None
        if data.fresh is not None:
            self.is_new = data.fresh | (self.has_next & np.append(data.fresh, False)[following])

    def tensor(self, values: np.ndarray) -> Tensor:
        return sent(values.astype(np.int64, copy=False), self.device)

    def width_for(self, lengths: np.ndarray) -> np.ndarray:
        """Rounded up to four significant bits, which pads by an eighth at most."""
        assert self.config.max_length is not None
        unit = 1 << np.maximum(np.frexp(lengths)[1] - 4, 0)
        return np.minimum(-(-lengths // unit) * unit, self.config.max_length)

    def epoch(self, random: np.random.Generator) -> Epoch:
        order, targets = self._draw_targets(random)
        windows = self._windows(targets, random)
        if self.is_new is not None:
            windows = self._new_and_replayed(windows, self.is_new, random)
        untimed = random.random(len(self.data.user_ids)) < self.config.time_dropout
        groups = self._group(windows, random)
        seeds = random.integers(2**62, size=len(groups))
        seen_items = None if self.seen_items is None else self.seen_items[order]
        return Epoch(self, order, targets, groups, untimed, seeds, seen_items)

    def _draw_targets(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Shuffle each basket, then aim each position at the next basket or the rest of its own."""
        data, count = self.data, len(self.data.items)
        order = (self.step_starts + random.random(count)).argsort(kind="stable")
        drawn = self.next_first + (random.random(count) * self.next_count).astype(np.int64)
        targets = np.full(count, NO_TARGET)
        targets[self.has_next] = data.items[self.target_events[drawn[self.has_next]]]

        neighbours = np.roll(order, -1)
        own = (np.arange(1, count + 1) < self.step_ends) & data.is_target[neighbours]
        own &= ~self.has_next | (random.random(count) < self.config.same_basket)
        targets[own] = data.items[neighbours[own]]
        return order, targets

    def _windows(self, targets: np.ndarray, random: np.random.Generator) -> np.ndarray:
        data, longest = self.data, self.config.max_length
        assert longest is not None
        useful = (targets != NO_TARGET).nonzero()[0]
        last = useful[np.diff(data.users[useful], append=-1) != 0]
        first = data.offsets[data.users[last]]
        # Counted back from the end, as a request's window is.
        counts = (last - first) // longest + 1
        back = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        ends = np.repeat(last + 1, counts) - back * longest
        starts = np.maximum(ends - longest, np.repeat(first, counts))

        # Cutting some in two shows an event at another position, in another context, each epoch.
        halved = (ends - starts > _SHORTEST_TO_CUT) & (
            random.random(len(ends)) < self.config.window_cuts
        )
        middles = random.integers(starts[halved] + 1, ends[halved])
        starts = np.concatenate((starts[~halved], starts[halved], middles))
        ends = np.concatenate((ends[~halved], middles, ends[halved]))

        # Stochastic length (Zhai et al., 2024): most long windows keep only their latest events.
        short = max(int(longest ** (self.config.stochastic_length / 2)), 1)
        cut = random.random(len(ends)) > (short / (ends - starts)) ** 2
        starts[cut] = ends[cut] - short
        has_target = useful.searchsorted(ends) > useful.searchsorted(starts)
        return np.column_stack((starts, ends))[has_target]

    def _new_and_replayed(
        self, windows: np.ndarray, is_new: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """A warm start learns from every window with new events, and from a sample of the rest."""
        counted = np.append(0, is_new.cumsum())
        kept = counted[windows[:, 1]] > counted[windows[:, 0]]
        lengths = windows[:, 1] - windows[:, 0]
        old = random.permutation((~kept).nonzero()[0])
        before = lengths[old].cumsum() - lengths[old]
        new = max(lengths[kept].sum(), _LEAST_NEW_BATCHES * (self.config.batch_events or 1))
        kept[old[before < self.config.replay * new + (not kept.any())]] = True
        return windows[kept]

    def _group(self, windows: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        """Batches of about `batch_events` events, in few shapes: bfloat16 compiles for each."""
        assert self.config.batch_events is not None
        lengths = windows[:, 1] - windows[:, 0]
        widths = self.width_for(lengths)
        order = np.lexsort((random.random(len(widths)), -widths))
        groups, start = [], 0
        while start < len(order):
            # Shorter windows fill up the last batch of a width.
            rows = order[start : start + max(self.config.batch_events // widths[order[start]], 1)]
            groups.append(windows[rows])
            start += len(rows)
        return [groups[index] for index in random.permutation(len(groups))]
