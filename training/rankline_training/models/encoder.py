"""What every retrieval model offers to the trainer and to export."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn


class Sequences(NamedTuple):
    """A batch of histories, padded on the right. All but `lengths` are int64 [batch, width]."""

    items: Tensor
    lengths: Tensor
    times: Tensor | None = None
    next_times: Tensor | None = None
    """When the prediction at each position is asked for."""
    types: Tensor | None = None


class Encoder(nn.Module):
    """Maps users and items to unit vectors, whose dot product is the score."""

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        """The user's vector after each event: [batch, width, size].

        `users` holds attribute codes, [batch, attributes], for the models that read them.
        """
        raise NotImplementedError

    def latest(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        """The user's vector after the last event: [batch, size]."""
        return at_last(self(sequences, users), sequences.lengths)

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        """The vectors of `items`, or of the whole catalogue."""
        raise NotImplementedError


def at_last(values: Tensor, lengths: Tensor) -> Tensor:
    """[batch, width, size] to [batch, size], taken at each row's last real position."""
    last = (lengths - 1)[:, None, None].expand(-1, 1, values.shape[2])
    return values.gather(1, last).squeeze(1)
