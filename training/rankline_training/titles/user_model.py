"""The item encoder's trained part, the user model, and the two losses that need no writing."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_TEMPERATURE, _LEAST_TEMPERATURE = 0.05, 0.01
_NEGATIVES = 8
# Bounded, so that no weight of a served history rounds to zero.
_MOST_SALIENCE = 4.0


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class UserModel(nn.Module):
    """A learned token attends over the items' vectors, and its output is the user's vector.

    That is a weighted mean, so a request finds its exact cluster by adding up rows of a table.
    """

    def __init__(self, text_size: int, width: int, max_length: int) -> None:
        super().__init__()
        self.item = nn.Sequential(
            nn.LayerNorm(text_size), perceptron(text_size, 2 * width, width), nn.LayerNorm(width)
        )
        self.query = nn.Parameter(torch.zeros(width))
        self.recency = nn.Parameter(torch.zeros(max_length))
        self.to_profile = nn.Linear(width, text_size)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_TEMPERATURE)))
        self.matcher = perceptron(3 * width, width, 1)

    def weights(self, items: Tensor, texts: Tensor) -> Tensor:
        """Attention before recency and normalising. An item with no text gets none."""
        salience = _MOST_SALIENCE * torch.tanh(items @ self.query / len(self.query))
        return salience.exp() * texts.any(-1)

    def forward(self, texts: Tensor) -> Tensor:
        """[users, max_length, text_size], with the latest event last, to [users, width]."""
        items = self.item(texts)
        weights = self.weights(items, texts) * self.recency.exp()
        return (functional.normalize(weights, p=1, dim=1)[:, :, None] * items).sum(1)

    def match(self, users: Tensor, items: Tensor) -> Tensor:
        """The logit that a user chooses an item. The two broadcast."""
        users, items = torch.broadcast_tensors(users, items)
        product = users * items
        direct = product.sum(-1) / math.sqrt(product.shape[-1])
        return direct + self.matcher(torch.cat((users, items, product), -1))[..., 0]

    def match_loss(self, users: Tensor, texts: Tensor) -> Tensor:
        """Each user's own item against those of the next rows."""
        rows = torch.arange(len(users), device=users.device)
        chosen = (rows[:, None] + rows[: _NEGATIVES + 1]) % len(rows)
        labels = (texts[chosen] == texts[:, None]).all(-1).float()
        logits = self.match(users[:, None], self.item(texts)[chosen])
        return functional.binary_cross_entropy_with_logits(logits - math.log(_NEGATIVES), labels)

    def alignment_loss(self, users: Tensor, profiles: Tensor) -> Tensor:
        """InfoNCE in both directions, between users' vectors and those of their profiles."""
        cosines = functional.normalize(self.to_profile(users), dim=1) @ profiles.T
        logits = cosines.float() / self.log_temperature.exp().clamp(min=_LEAST_TEMPERATURE)
        own = torch.arange(len(users), device=users.device)
        return (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2
