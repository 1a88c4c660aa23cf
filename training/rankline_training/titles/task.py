"""The four losses, as a task for the trainer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..fit.devices import sent
from ..fit.distributed import ranks
from ..fit.distributed.samplers import balanced_share, strided
from .config import TitleRecipe
from .creator import Creator
from .examples import Examples
from .writer import Completion

# This many batches are sorted by length together, which saves most of the padding.
_SORTED_BATCHES = 32
_USERS_A_BATCH = 64


@dataclass
class UserTask:
    """What the user model learns first. It runs no language model, and so takes seconds."""

    model: Creator
    data: Examples
    rows: np.ndarray
    texts: Tensor
    profiles: Tensor
    """Both are the text encoder's vectors, in the order of the examples' own."""
    recipe: TitleRecipe

    def batches(self, random: np.random.Generator) -> list[np.ndarray]:
        return _in_batches(random.permutation(self.rows), _USERS_A_BATCH)

    def loss(self, batch: np.ndarray) -> Tensor:
        """Each token also starts out as the words of the user's profile, less those of all users.

        A small model learns to ignore a random token long before it learns to read one.
        """
        model, users = self.model, self.users(batch)
        words = model.writer.mean_words([self.data.profiles[row] for row in batch])
        tokens = torch.stack((model.title_token(users), model.profile_token(users)))
        distance = 1 - torch.cosine_similarity(tokens, words - words.mean(0), dim=2).mean()
        return self._user_loss(batch, users) + distance / ranks.count()

    def users(self, rows: np.ndarray) -> Tensor:
        return self.model.user(_take(self.texts, self.data.histories[rows]))

    def _user_loss(self, batch: np.ndarray, users: Tensor) -> Tensor:
        """Alignment and match take their negatives from the batch, so every rank has all of it."""
        model, weights = self.model.user, self.recipe.losses
        alignment = model.alignment_loss(users, _take(self.profiles, batch))
        match = model.match_loss(users, _take(self.texts, self.data.targets[batch]))
        return (weights.alignment * alignment + weights.match * match) / ranks.count()


class TitleTask(UserTask):
    """Generation, reconstruction, alignment and match."""

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.array([2 * len(title) + len(about) for title, about in self.data.items])

    def batches(self, random: np.random.Generator) -> list[np.ndarray]:
        size, rows, batches = self.recipe.batch_size, random.permutation(self.rows), []
        for part in _in_batches(rows, size * _SORTED_BATCHES):
            batches += _in_batches(part[self._lengths[part].argsort(kind="stable")], size)
        return [batches[place] for place in random.permutation(len(batches))]

    def loss(self, batch: np.ndarray) -> Tensor:
        model, users = self.model, self.users(batch)
        own = balanced_share(self._lengths[batch], ranks.rank(), ranks.count())
        total = self._token_loss(self.titles(batch), model.title_token(users), own)
        if weight := self.recipe.losses.reconstruction:
            profiles = [model.writer.profile_completion(self.data.profiles[row]) for row in batch]
            total = total + weight * self._token_loss(profiles, model.profile_token(users), own)
        return total + self._user_loss(batch, users)

    def titles(self, rows: np.ndarray) -> list[Completion]:
        data, writer = self.data, self.model.writer
        return [writer.title_completion(data.items[row], data.responses[row]) for row in rows]

    @torch.no_grad()
    def title_losses(self, rows: np.ndarray, users: Tensor) -> np.ndarray:
        """Each row's, in nats for the whole title, given these users' vectors."""
        tokens, order = self.model.title_token(users), self._lengths[rows].argsort(kind="stable")

        def work(batches: Sequence[np.ndarray]) -> list[np.ndarray]:
            losses = (self.model.writer.losses(self.titles(rows[b]), tokens[b]) for b in batches)
            return [each.cpu().numpy() for each in losses]

        losses = strided(work, _in_batches(order, self.recipe.batch_size))
        return np.concatenate(losses)[order.argsort()]

    def _token_loss(self, batch: list[Completion], tokens: Tensor, own: np.ndarray) -> Tensor:
        """This rank's part of the mean over the batch's tokens."""
        if not len(own):
            return tokens.new_zeros(())
        losses = self.model.writer.losses([batch[place] for place in own], _take(tokens, own))
        return losses.sum() / sum(len(completion.response) for completion in batch)


def _take(table: Tensor, rows: np.ndarray) -> Tensor:
    return table[sent(rows, table.device)]


def _in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))
