"""From a model's output for each label to that label's prediction and loss.

A conditional label is its condition's chance times its own output, and only that product has a
loss (ESMM: Ma et al., 2018).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.clicks.rows import Label

# A gain must move much further than a weight does, at the same learning rate.
_GAIN_SPEED, _MOST_LOG_GAIN = 20.0, 4.0
_SUREST = 1e-6


class Heads(nn.Module):
    """It also adds up the first-order weights, with a learned gain for each feature and label.

    One rate cannot suit both a user's three rows and a device's million. In a first epoch each row
    is new to the tables, so a gain learns how far its feature's weights can be trusted. Later
    epochs would only teach it to overfit.
    """

    def __init__(self, labels: Sequence[Label], features: int) -> None:
        super().__init__()
        self.labels, names = labels, [label.name for label in labels]
        self.conditions = [names.index(label.given) if label.given else None for label in labels]
        self.log_gains = nn.Parameter(torch.zeros(len(labels), features))
        self.learns = True

    def forward(self, first_order: Tensor) -> Tensor:
        """[batch, labels · features] to [batch, labels]."""
        weights = first_order.reshape(-1, *self.log_gains.shape)
        gains = (self.log_gains * _GAIN_SPEED).clamp(-_MOST_LOG_GAIN, _MOST_LOG_GAIN).exp()
        if not self.training:
            return (weights * gains).sum(2)
        gains = gains.detach() + (gains - gains.detach()) * self.learns
        # The tables' gradient lacks the gain, so that their rules keep their meaning.
        return (weights.detach() * gains + (weights - weights.detach())).sum(2)

    def starts(self) -> Tensor:
        """The outputs that predict each label's mean."""
        rates = [
            0.5 if label.is_number else min(max(self._mean(place), _SUREST), 1 - _SUREST)
            for place, label in enumerate(self.labels)
        ]
        return torch.tensor([math.log(rate / (1 - rate)) for rate in rates])

    def standardised(self, place: int, numbers: Any) -> Any:
        """A number in the units of its head."""
        return (numbers - self._mean(place)) / self._deviation(place)

    def margins(self, outputs: Tensor, bounded: bool = True) -> Tensor:
        """For each label over all impressions: a logit, or a number's mean."""
        found: list[Tensor] = []
        for place, (label, condition) in enumerate(zip(self.labels, self.conditions, strict=True)):
            own = outputs[:, place].float()
            if label.is_number:
                own = own * self._deviation(place) + self._mean(place)
                own = own.clamp(label.low, label.high) if bounded else own
                own = own if condition is None else own * found[condition].sigmoid()
            elif condition is not None:
                # The logit of a product of two sigmoids.
                own = -torch.stack((-own, -found[condition], -own - found[condition])).logsumexp(0)
            found.append(own)
        return torch.stack(found, 1)

    def expected(self, outputs: Tensor) -> Tensor:
        """Probabilities, and the means of numbers."""
        if not any(label.is_number or label.given for label in self.labels):
            return outputs.sigmoid()
        pairs = zip(self.labels, self.margins(outputs).unbind(1), strict=True)
        return torch.stack([own if label.is_number else own.sigmoid() for label, own in pairs], 1)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[batch, labels], with none for a label that is not known."""
        margins, real = self.margins(outputs, bounded=False), labels.nan_to_num()
        found = [
            ((own - target) / label.deviation).square() / 2
            if label.is_number
            else functional.binary_cross_entropy_with_logits(own, target, reduction="none")
            for label, own, target in zip(self.labels, margins.T, real.T, strict=True)
        ]
        return torch.stack(found, 1) * ~labels.isnan()

    def _share(self, place: int) -> float:
        """Of the rows that have the label's condition."""
        condition = self.conditions[place]
        return 1.0 if condition is None else max(self.labels[condition].mean, _SUREST)

    def _mean(self, place: int) -> float:
        return self.labels[place].mean / self._share(place)

    def _deviation(self, place: int) -> float:
        return self.labels[place].deviation / math.sqrt(self._share(place))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # A run of version 4 or before has no gains.
        state.setdefault(f"{prefix}log_gains", torch.zeros_like(self.log_gains))
        super()._load_from_state_dict(state, prefix, *rest)
