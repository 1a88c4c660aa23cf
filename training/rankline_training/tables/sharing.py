"""Who holds the rows: this process alone, or each rank its own shards, as a parameter server.

Every rank is both a worker and a server. Pulls and pushes are all-to-all exchanges on two gloo
groups of their own, so pushes can travel on a thread while the next batch is pulled.
"""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import distributed

from rankline_contract import errors

from ..fit.distributed.liveness import timeout
from .batches import Pushes
from .rows import owners_of, starts_of
from .table import SparseTable

_READING, _LEARNING, _WAITING = range(3)


class Alone:
    rank, ranks = 0, 1

    def __init__(self, table: SparseTable) -> None:
        self.table = table
        self.lock = threading.Lock()

    def pull(self, keys: np.ndarray, learning: bool, servable_only: bool) -> np.ndarray:
        with self.lock:
            return self.table.pull(keys, servable_only)

    def push(self, pushes: Pushes) -> None:
        with self.lock:
            self.table.push(pushes)

    def finish(self, pushes: Pushes) -> None:
        """Apply these last pushes, and return when no push is under way."""
        if len(pushes.keys):
            self.push(pushes)

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result, which must suit JSON. If one rank fails, all raise."""
        return [work()]


class ParameterServer(Alone):
    """With `staleness` None, all ranks' pushes of a step are one update, made before `push`
    returns. Otherwise each rank's is its own update, and a pull misses at most that many."""

    def __init__(self, table: SparseTable, staleness: int | None) -> None:
        super().__init__(table)
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self._staleness = staleness
        self._pulls = distributed.new_group(backend="gloo", timeout=timeout())
        self._pushes = distributed.new_group(backend="gloo", timeout=timeout())
        self._sender = ThreadPoolExecutor(1, "table-pushes")
        self._under_way: deque[Future[None]] = deque()

    def pull(self, keys: np.ndarray, learning: bool, servable_only: bool) -> np.ndarray:
        self._wait(self._staleness if learning and self._staleness else 0)
        return self._pull(keys, _LEARNING if learning else _READING, servable_only)[0]

    def push(self, pushes: Pushes) -> None:
        if self._staleness is None:
            self._deliver(pushes)
        else:
            self._under_way.append(self._sender.submit(self._deliver, pushes))

    def finish(self, pushes: Pushes) -> None:
        self._wait(0)
        # Answer the ranks that still have batches to score, until all have come here.
        while not self._pull(np.empty(0, np.uint64), _WAITING, False)[1]:
            pass
        self._deliver(pushes)

    def together(self, work: Callable[[], Any]) -> list[Any]:
        try:
            outcome = {"result": work()}
        except errors.RanklineError as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        text = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
        sent = np.full(self.ranks, len(text))
        sizes = self._swap(self._pulls, sent)
        texts = self._swap(self._pulls, np.tile(text, self.ranks), sent, sizes)
        outcomes = [json.loads(part.tobytes()) for part in np.split(texts, starts_of(sizes)[1:])]
        for found in outcomes:
            if "error" in found:
                raise getattr(errors, found["error"], errors.RanklineError)(found["message"])
        return [found["result"] for found in outcomes]

    def _wait(self, allowed: int) -> None:
        while self._under_way and (len(self._under_way) > allowed or self._under_way[0].done()):
            self._under_way.popleft().result()

    def _pull(self, keys: np.ndarray, state: int, servable_only: bool) -> tuple[np.ndarray, bool]:
        """The keys' rows, and whether every rank is only waiting."""
        order, sent = self._route(keys)
        header = np.column_stack([sent, np.tile([state, servable_only], (self.ranks, 1))])
        asked, states, servable = self._swap(self._pulls, header).T
        if _WAITING in states and _LEARNING in states:
            raise errors.ConfigError(
                "One rank still trains on the tables while another has finished. Give every rank "
                "the same number of steps, with an empty batch if need be."
            )
        if (states == _WAITING).all():
            return np.empty(0), True
        wanted = self._swap(self._pulls, keys[order], sent, asked)
        answers = [
            super(ParameterServer, self).pull(part, False, bool(only))
            for part, only in zip(np.split(wanted, starts_of(asked)[1:]), servable, strict=True)
        ]
        routed = self._swap(self._pulls, np.concatenate(answers), asked, sent)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return routed.take(back, axis=0), False

    def _deliver(self, pushes: Pushes) -> None:
        order, sent = self._route(pushes.keys)
        entry = np.dtype([("key", "u8"), ("feature", "i4"), ("sums", "f4", pushes.sums.shape[1:])])
        entries = np.empty(len(order), entry)
        for name, column in zip(entry.names or (), pushes, strict=True):
            entries[name] = column.take(order, axis=0)
        sizes = self._swap(self._pushes, sent)
        received = self._swap(self._pushes, entries, sent, sizes)
        separate = self._staleness is not None
        for part in np.split(received, starts_of(sizes)[1:]) if separate else [received]:
            super().push(Pushes.summed(part["key"], part["feature"], part["sums"]))

    def _route(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The order that groups the keys by owner, and how many each rank owns."""
        owners = owners_of(keys, self.table.config.shard_num, self.ranks)
        return owners.argsort(kind="stable"), np.bincount(owners, minlength=self.ranks)

    def _swap(
        self,
        group: Any,
        items: np.ndarray,
        sent: np.ndarray | None = None,
        expected: np.ndarray | None = None,
    ) -> np.ndarray:
        """Send each rank its run of `items`, by default one, and return the runs that come."""
        if sent is None or expected is None:
            sent = expected = np.ones(self.ranks, np.int64)
        received = np.empty((expected.sum(), *items.shape[1:]), items.dtype)
        size = items.itemsize * int(np.prod(items.shape[1:]))
        incoming, outgoing = (
            torch.from_numpy(array.reshape(-1).view(np.uint8)) for array in (received, items)
        )
        distributed.all_to_all_single(
            incoming, outgoing, (expected * size).tolist(), (sent * size).tolist(), group
        )
        return received
