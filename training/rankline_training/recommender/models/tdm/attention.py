"""The multi-window attention network, which scores a history against nodes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_training.fit.devices import sent

# In events, the newest first.
WINDOWS = (1, 1, 1, 2, 2, 2, 5, 6, 10, 20)
EVENTS = sum(WINDOWS)
_UNITS, _HIDDEN = 8, (64, 32)


def window_weights(ages: Tensor) -> Tensor:
    """From each event's age [..., events] to [..., windows, events], which average each window."""
    sizes = sent(torch.tensor(WINDOWS), ages.device)[:, None]
    ends = sizes.cumsum(0)
    starts = ends - sizes
    inside = ((ages[..., None, :] >= starts) & (ages[..., None, :] < ends)).float()
    return inside / inside.sum(-1, keepdim=True).clamp(min=1)


class WindowAttention(nn.Module):
    """An event is weighed by [h, h ⊙ q, q], with no softmax. Each window is pooled apart."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.event, self.node = nn.Linear(width, _UNITS), nn.Linear(width, _UNITS, bias=False)
        self.product = nn.Parameter(torch.randn(_UNITS, width))
        self.weight = nn.Linear(_UNITS, 1)
        self.hidden = nn.Linear((len(WINDOWS) + 1) * width, _HIDDEN[0])
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(*_HIDDEN), nn.ReLU())
        self.output = nn.Linear(_HIDDEN[1], 1, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, events: Tensor, windows: Tensor, nodes: Tensor) -> Tensor:
        """[rows, events, width], its `window_weights` and [rows, nodes, width] to [rows, nodes]."""
        rows, width = events.shape[0], events.shape[2]
        # One product gives every node's terms with every event.
        by_unit = events[:, :, None] * self.product + self.node.weight
        units = torch.baddbmm(
            self.event(events).reshape(rows, 1, -1),
            nodes,
            by_unit.reshape(rows, -1, width).transpose(1, 2),
        )
        weights = self.weight(units.relu().reshape(rows, -1, events.shape[1], _UNITS))[..., 0]
        # The first layer is linear, so each event can pass through its window's part beforehand.
        parts = self.hidden.weight.reshape(_HIDDEN[0], -1, width)
        spread = (windows.transpose(1, 2)[..., None] * events[:, :, None]).flatten(2)
        passed = spread @ parts[:, 1:].flatten(1).T
        hidden = weights @ passed + functional.linear(nodes, parts[:, 0], self.hidden.bias)
        return self.output(self.rest(hidden))[..., 0]
