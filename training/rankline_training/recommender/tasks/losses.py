"""The retrieval losses. A negative that happens to be the target is always masked."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from rankline_kernels import softmax_loss
from rankline_training.fit.devices import distinct, sent

from ..config import Loss
from ..models.encoder import Encoder
from .batches import WindowBatch
from .negatives import NO_ITEM, Sampler

# Past this many different items in a batch, gathering each position's own beats scoring them all.
_DENSE_ITEMS_PER_NEGATIVE = 64


class RetrievalLoss:
    def __init__(self, config: Loss, counts: Tensor, eligible: Tensor | None = None) -> None:
        """Only the items that `eligible` marks are negatives, and every target must be one."""
        assert config.temperature is not None
        self.config, self.temperature = config, config.temperature
        self.catalogue_size = len(counts)
        # In-batch negatives are targets, so they come in proportion to their counts.
        power = 1.0 if config.negatives == "in-batch" else config.popularity_power
        self.eligible = None if eligible is None or eligible.all() else eligible
        self.pool = None if self.eligible is None else self.eligible.nonzero()[:, 0]
        self.sampler = Sampler(counts if self.pool is None else counts[self.pool], power)
        self.log_q = self.sampler.log_q if power else None
        if self.log_q is not None and self.pool is not None:
            self.log_q = self.log_q.new_zeros(len(counts)).index_copy(0, self.pool, self.log_q)

    def __call__(
        self,
        model: Encoder,
        queries: Tensor,
        targets: Tensor,
        hard: Tensor | None = None,
        whole: WindowBatch | None = None,
    ) -> Tensor:
        """`hard` [positions, count] adds negatives of each position's own.

        With `whole`, the batch that the ranks share, all of them draw the same pool.
        """
        config, temperature = self.config, model.temperature(self.temperature)
        if config.negatives == "full":
            seen, vectors = whole.seen if whole else None, model.item_vectors(self.pool)
            if self.pool is not None:
                targets = torch.searchsorted(self.pool, targets)
                if seen is not None:
                    seen = torch.stack((seen[0], torch.searchsorted(self.pool, seen[1])))
            return softmax_loss(queries, vectors, targets, temperature, excluded=seen)
        if hard is not None and self.eligible is not None:
            hard = hard.masked_fill(~self.eligible[hard], NO_ITEM)
        drawn = self._draw(targets, whole)
        parts = [targets, drawn] if hard is None else [targets, drawn, hard.clamp(min=0)]
        items, vectors, (positives, negatives, *extra) = self._vectors(model, parts)
        log_q = None if self.log_q is None else self.log_q[items]
        if config.kind == "softmax" and drawn.dim() == 1 and hard is None:
            return softmax_loss(queries, vectors, positives, temperature, negatives, log_q)

        positive = (queries * vectors[positives]).sum(1, keepdim=True)
        scores, masked = _scores(queries, vectors, negatives), drawn == targets[:, None]
        corrections = None if log_q is None else log_q[negatives] - log_q[positives, None]
        if hard is not None:
            scores = torch.cat((scores, _scores(queries, vectors, extra[0])), 1)
            masked = torch.cat((masked, (hard == targets[:, None]) | (hard == NO_ITEM)), 1)
            if corrections is not None:
                corrections = functional.pad(corrections, (0, hard.shape[1]))
        leads = (scores - positive).float()
        if config.kind == "hinge":
            violations = (config.margin + leads).relu().masked_fill(masked, 0)
            return (violations.sum(1) / (~masked).sum(1).clamp(min=1)).mean()
        logits = leads / temperature - (0 if corrections is None else corrections)
        return functional.pad(logits.masked_fill(masked, -torch.inf), (1, 0)).logsumexp(1).mean()

    def _draw(self, targets: Tensor, whole: WindowBatch | None = None) -> Tensor:
        count = self.config.count
        assert count is not None
        common = None if whole is None else torch.Generator().manual_seed(whole.seed)
        if self.config.negatives == "in-batch":
            pool = targets if whole is None else whole.all_targets
            return pool[sent(torch.randperm(len(pool), generator=common)[:count], pool.device)]
        if self.config.negatives == "per-position":
            drawn = self.sampler.draw(len(targets), count)
        else:
            drawn = self.sampler.draw(count, generator=common)
        return drawn if self.pool is None else self.pool[drawn]

    def _vectors(self, model: Encoder, parts: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Encode each item once. Returns the items, their vectors, and `parts` as rows of them."""
        if sum(part.numel() for part in parts) >= self.catalogue_size:
            everything = torch.arange(self.catalogue_size, device=parts[0].device)
            return everything, model.item_vectors(), parts
        items, rows = distinct(torch.cat([part.flatten() for part in parts]))
        pieces = rows.split([part.numel() for part in parts])
        reshaped = [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]
        return items, model.item_vectors(items), reshaped


def _scores(queries: Tensor, vectors: Tensor, rows: Tensor) -> Tensor:
    """[positions, negatives] for a shared list of rows, or a list for each position."""
    if rows.dim() == 1:
        return queries @ vectors[rows].T
    if len(vectors) <= _DENSE_ITEMS_PER_NEGATIVE * rows.shape[1]:
        return (queries @ vectors.T).gather(1, rows)
    return (functional.embedding(rows, vectors) @ queries[:, :, None]).squeeze(2)
