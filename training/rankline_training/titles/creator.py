"""HLLM-Creator (Chen et al., 2025): the user model joined to a language model by one token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..fit.model import Model, ParameterGroups
from .claims import fault_of
from .config import TitleRecipe
from .prompt import ItemText
from .user_model import UserModel, perceptron
from .writer import Writer

# The user model has learned beforehand, and should hold still while the adapters learn to read it.
_USER_MODEL_RATE = 0.3
_WRITTEN_AT_ONCE = 64


class Written(NamedTuple):
    title: str
    fault: str | None


class Creator(Model):
    Config = TitleRecipe

    def __init__(self, writer: Writer, text_size: int, width: int, max_length: int) -> None:
        super().__init__()
        self.writer, self.adapters = writer, writer.adapters
        self.user = UserModel(text_size, width, max_length)
        self.title_token = perceptron(width, 2 * width, writer.size)
        self.profile_token = perceptron(width, 2 * width, writer.size)

    def move_to(self, device: torch.device) -> Creator:
        self.writer.model.to(device)
        if device.type == "cpu":
            # The fused backward pass is slower there.
            self.writer.model.set_attn_implementation("eager")
        return self.to(device)

    def parameter_groups(self) -> ParameterGroups:
        own = [p for name, p in self.named_parameters() if not name.startswith("adapters.")]
        return [(list(self.adapters.parameters()), 1.0), (own, _USER_MODEL_RATE)]

    @torch.no_grad()
    def write(
        self,
        items: Sequence[ItemText],
        users: Tensor,
        show: Callable[[float], None] = lambda _: None,
    ) -> list[Written]:
        """A title for each pair of an item and a user's vector, and why it may not be shown."""
        # A batch takes as long as its longest title.
        order = [row for row, item in enumerate(items) if self.writer.can_repeat(item.title)]
        order.sort(key=lambda row: len(items[row].title))
        titles: dict[int, str | None] = dict.fromkeys(range(len(items)))
        for start in range(0, len(order), _WRITTEN_AT_ONCE):
            rows = order[start : start + _WRITTEN_AT_ONCE]
            found = self.writer.write([items[row] for row in rows], self.title_token(users[rows]))
            titles.update(zip(rows, found, strict=True))
            show((start + len(rows)) / len(order))
        return [
            Written("", "too long")
            if title is None
            else Written(title, fault_of(title, items[row]))
            for row, title in sorted(titles.items())
        ]
