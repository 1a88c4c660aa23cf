"""Draws the items that a target competes with."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rankline_contract.errors import DataError
from rankline_training.fit.devices import sent
from rankline_training.reading import read_events

from ..data.dataset import Dataset

NO_ITEM = -1
_MINED_POOL = 50
_USERS_AT_ONCE = 256


class Sampler:
    """Draws items with replacement, in proportion to (events + 1) to the given power."""

    def __init__(self, counts: Tensor, power: float) -> None:
        weights = (counts.double() + 1) ** power
        self.log_q = (weights / weights.sum()).log().float()
        # torch.multinomial stops at 2^24 categories and passes over all of them at each call.
        self._cumulative = weights.cumsum(0) / weights.sum()

    def draw(self, *shape: int, generator: torch.Generator | None = None) -> Tensor:
        device = self._cumulative.device if generator is None else generator.device
        points = torch.rand(shape, dtype=torch.float64, device=device, generator=generator)
        points = sent(points, self._cumulative.device)
        return torch.searchsorted(self._cumulative, points).clamp_(max=len(self._cumulative) - 1)


class HardNegatives:
    """Each user's own pool of items, from which a few join the negatives of every position."""

    def __init__(self, users: Tensor, items: Tensor, user_count: int) -> None:
        self._counts = torch.bincount(users, minlength=user_count)
        self._starts = self._counts.cumsum(0) - self._counts
        self._items = torch.cat((items[users.argsort(stable=True)], items.new_tensor([NO_ITEM])))

    def draw(self, users: Tensor, count: int) -> Tensor:
        """[users, count], with NO_ITEM for a user whose pool is empty."""
        counts = self._counts[users, None]
        steps = torch.randint(2**62, (len(users), count), device=users.device) % counts.clamp(min=1)
        return self._items[torch.where(counts > 0, self._starts[users, None] + steps, -1)]

    @classmethod
    def from_file(cls, path: str, data: Dataset, device: torch.device) -> HardNegatives:
        """Read user and item pairs, such as impressions that were passed over."""
        frame = read_events(path).frame
        users, items = (
            frame[role].replace_strict(ids, range(len(ids)), default=NO_ITEM).to_numpy()
            for role, ids in (("user", data.user_ids), ("item", data.item_ids))
        )
        known = (users != NO_ITEM) & (items != NO_ITEM)
        if not known.any():
            raise DataError(f"No row of {path} has both a user and an item that the log has.")
        pairs = (torch.from_numpy(ids[known].astype(np.int64)) for ids in (users, items))
        return cls(next(pairs).to(device), next(pairs).to(device), len(data.user_ids))

    @classmethod
    def mine(cls, user_vectors: Tensor, item_vectors: Tensor, data: Dataset) -> HardNegatives:
        """The items that the model likes best for each user, among those the user never chose."""
        device, pools = item_vectors.device, []
        users, items = (torch.from_numpy(a).to(device).long() for a in (data.users, data.items))
        for start in range(0, len(user_vectors), _USERS_AT_ONCE):
            scores = user_vectors[start : start + _USERS_AT_ONCE] @ item_vectors.T
            events = slice(data.offsets[start], data.offsets[start + len(scores)])
            scores[users[events] - start, items[events]] = -torch.inf
            best = scores.topk(min(_MINED_POOL, len(item_vectors)))
            pools.append(best.indices.masked_fill(best.values.isinf(), NO_ITEM))
        pool = torch.cat(pools)
        kept = pool != NO_ITEM
        return cls(kept.nonzero()[:, 0], pool[kept], len(user_vectors))
