"""HLLM (Chen et al., 2024): an item is what a text encoder makes of it.

The user model is an HSTU, or a pretrained language model as in the paper.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional

from rankline_training.fit.devices import distinct
from rankline_training.fit.model import ParameterGroups
from rankline_training.fit.progress import Say
from rankline_training.fit.trainer import Trainer
from rankline_training.layers.standardise import Standardise
from rankline_training.text.encoder import ItemReader, TextEncoder
from rankline_training.text.hub import ModelFiles

from ..data.dataset import Dataset
from .encoder import INITIAL_SPREAD, AttentionConfig, NewItems, appended
from .hstu import Hstu, ServingHstu
from .llm_id import BackboneEncoder
from .text.backbone import Backbone, settle_backbone
from .text.items import Text, item_texts, settle_text

_ENCODER_FOLDER = "text_encoder"
# Weights that all items share get a gradient at every step. At the ids' pace they blur known items.
_SHARED_PACE = 0.25
_RIDGE = 1.0


class DescribedItems(nn.Module):
    """Stands in for an embedding table: text, plus attributes, plus a correction for the id.

    The correction keeps apart known items of like text. It is often dropped in training, so that
    the rest must serve alone, as it does for an item with no events.
    """

    text: Tensor
    codes: Tensor
    has_events: Tensor

    def __init__(
        self, items: int, width: int, text_size: int, attributes: int, codes: int, id_dropout: float
    ) -> None:
        super().__init__()
        self.id_dropout = id_dropout
        self.register_buffer("text", torch.zeros(items, text_size))
        self.register_buffer("codes", torch.zeros(items, attributes, dtype=torch.int64))
        self.register_buffer("has_events", torch.ones(items, 1))
        self.standardise = Standardise(text_size)
        self.direct = nn.Linear(text_size, width)
        self.hidden = nn.Linear(text_size, 2 * width)
        self.output = nn.Linear(2 * width, width, bias=False)
        nn.init.normal_(self.hidden.weight, std=0.5)
        nn.init.zeros_(self.output.weight)
        self.attributes = nn.Embedding.from_pretrained(torch.zeros(codes, width), False, 0)
        self.ids = nn.Embedding(items, width)
        nn.init.trunc_normal_(self.ids.weight, std=INITIAL_SPREAD)
        self.reader: nn.Module | None = None
        self._text_is_stale = False

    @property
    def weight(self) -> Tensor:
        return self._rows(torch.arange(len(self.text), device=self.text.device))

    def forward(self, items: Tensor) -> Tensor:
        # A text encoder costs more for a repeat than waiting for a GPU does.
        each, places = items.unique(return_inverse=True) if self.reader else distinct(items)
        return functional.embedding(places, self._rows(each))

    def _rows(self, items: Tensor) -> Tensor:
        known = self.has_events[items]
        if self.training:
            known = known * (torch.rand_like(known) >= self.id_dropout)
        if self.training and self.reader is not None:
            text, self._text_is_stale = self.reader(items), True
        else:
            text = self.text[items]
        text = self._centred(text)
        bent = self.output(functional.silu(self.hidden(text))) / self.output.in_features**0.5
        codes = self.codes[items]
        present = (codes > 0).sum(1, keepdim=True).clamp(min=1).float()
        attributes = self.attributes(codes).sum(1) / present.sqrt()
        return (self.direct(text) + bent + attributes) * _SHARED_PACE + self.ids(items) * known

    def _centred(self, text: Tensor) -> Tensor:
        """Of about unit length, without what all texts share. No text counts as the average."""
        root = text.shape[1] ** 0.5
        return self.standardise(text * root) / root * text.any(1, keepdim=True)

    def start_with(self, text: Tensor) -> None:
        """Take each item's unit vector, or zeros where it has no text."""
        self.text.copy_(text)
        self.standardise.fit(self.text[self.text.any(1)] * text.shape[1] ** 0.5)

    @torch.no_grad()
    def start_from(self, wanted: Tensor) -> None:
        """The text explains what it can of `wanted`, by ridge regression, and the ids the rest."""
        seen = wanted.any(1)
        text = self._centred(self.text[seen])
        penalty = _RIDGE * torch.eye(text.shape[1], device=text.device)
        shared = wanted[seen] / _SHARED_PACE
        self.direct.bias.copy_(shared.mean(0))
        spread = shared - self.direct.bias
        self.direct.weight.copy_(torch.linalg.solve(text.T @ text + penalty, text.T @ spread).T)
        self.ids.weight[seen] += wanted[seen] - self.direct(text) * _SHARED_PACE

    def train(self, mode: bool = True) -> DescribedItems:
        """Outside training the stored vectors stand for the encoder, so they follow its weights."""
        super().train(mode)
        if not mode and self.reader is not None and self._text_is_stale:
            with torch.no_grad():
                self.text.copy_(self.reader(torch.arange(len(self.text), device=self.text.device)))
            self._text_is_stale = False
        return self


class HllmConfig(AttentionConfig):
    BY_CONTENT = True

    text: Text = Text()
    backbone: Backbone = Backbone()

    @model_validator(mode="after")
    def _names_its_backbone(self) -> HllmConfig:
        if self.backbone != Backbone() and not self.backbone.name:
            raise ValueError("the backbone settings need backbone.name, or else --recipe llm-id")
        return self

    @property
    def items_are_costly(self) -> bool:
        return self.text.fine_tune

    def settled(self, data: Dataset) -> HllmConfig:
        backbone = settle_backbone(self.backbone) if self.backbone.name else self.backbone
        return self.model_copy(update={"text": settle_text(self.text, data), "backbone": backbone})

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "id_dropout": self.text.id_dropout,
            "backbone_rate": self.backbone.rate,
        }


class _ItemText:
    """The text encoder with its settings. It is no module, so the model's weights lack its own."""

    def __init__(self, config: Text, files: ModelFiles) -> None:
        self.config, self.encoder = config, TextEncoder(files, config.max_tokens)

    def vectors(self, texts: list[str], say: Say) -> Tensor:
        return self.encoder.vectors(texts, self.config.cache_folder(), say)


class Hllm(BackboneEncoder, Hstu):
    Config = HllmConfig
    HOLDS_IN_BF16 = False
    text: _ItemText

    def __init__(
        self,
        items: int,
        width: int,
        blocks: int,
        heads: int,
        max_length: int,
        dropout: float,
        timed: bool,
        event_types: int,
        item_attributes: int,
        item_codes: int,
        text_size: int,
        id_dropout: float,
        backbone_config: dict[str, Any] | None = None,
        backbone_rate: float | None = None,
    ) -> None:
        blocks = 0 if backbone_config else blocks
        super().__init__(1, width, blocks, heads, max_length, dropout, timed, event_types)
        if backbone_config:
            self.attach(backbone_config, backbone_rate or 0, width, max_length)
        self.input.items = DescribedItems(
            items, width, text_size, item_attributes, item_codes, id_dropout
        )

    @classmethod
    def untrained(
        cls, config: HllmConfig, data: Dataset, trainer: Trainer, build: Callable[..., Hllm]
    ) -> Hllm:
        text = _ItemText(config.text, ModelFiles.find(config.text.encoder, config.text.revision))
        build = partial(build, text_size=text.encoder.size)
        model = cls.pretrained(config, build) if config.backbone.name else build()
        model.text = text
        vectors = model._read(data, trainer)
        if silent := int((~vectors.any(1)).sum()):
            trainer.progress.say(
                f"{silent:,} items have no text, and are known by their events and attributes"
            )
        model.table.start_with(vectors)
        return model

    def write_files(self, folder: Path) -> list[Path]:
        return self.text.encoder.save(folder / _ENCODER_FOLDER, self.text.config.fine_tune)

    def reopen(self, config: HllmConfig, folder: Path) -> None:
        stored = folder / _ENCODER_FOLDER
        self.text = _ItemText(config.text, ModelFiles(str(stored), stored))

    def refresh(self, data: Dataset, trainer: Trainer) -> None:
        self.table.text.copy_(self._read(data, trainer)[: len(self.table.text)])

    def _read(self, data: Dataset, trainer: Trainer) -> Tensor:
        """Every item's vector. The table also gets the encoder, if that is to learn."""
        assert data.item_table is not None
        texts = item_texts(data.item_table, data.item_ids, self.text.config)
        self.text.encoder.to(trainer.device)
        vectors = self.text.vectors(texts, trainer.progress.say)
        if self.text.config.fine_tune:
            self.table.reader = ItemReader(self.text.encoder, texts)
        else:
            self.text.encoder.cpu()
        return vectors

    @property
    def table(self) -> DescribedItems:
        return self.input.items

    def prepare(self, item_codes: Tensor, has_events: Tensor) -> None:
        self.table.codes.copy_(item_codes)
        self.table.has_events.copy_(has_events[:, None])

    def start_from(self, unit_vectors: Tensor) -> None:
        self.table.start_from(self.input.starting_rows(unit_vectors))

    def finish(self) -> None:
        self.table.reader = None

    def parameter_groups(self, *slower: tuple[nn.Module | None, float]) -> ParameterGroups:
        return super().parameter_groups((self.table.reader, self.text.config.rate), *slower)

    def add_items(self, new: NewItems) -> None:
        assert new.table is not None
        table, texts = self.table, item_texts(new.table, new.ids, self.text.config)
        if silent := texts.count(""):
            where = ", ".join(self.text.config.columns or ())
            new.say(
                f"{silent:,} new items have no text in {where}, and are known by attributes alone."
            )
        table.text = torch.cat((table.text, self.text.vectors(texts, new.say)))
        table.codes = torch.cat((table.codes, new.codes))
        table.has_events = functional.pad(table.has_events, (0, 0, 0, len(texts)))
        table.ids = appended(table.ids, torch.zeros(len(texts), table.ids.embedding_dim))

    @torch.no_grad()
    def for_serving(self) -> nn.Module:
        """The user model alone, with a table that holds what the items come to."""
        table = nn.Embedding.from_pretrained(self.table.weight)
        inputs = copy.deepcopy(self.input, {id(self.table): table})
        if self.backbone_rate is None:
            return ServingHstu(inputs, self.blocks)
        plain = BackboneEncoder()
        plain.input, plain.backbone_rate = inputs, self.backbone_rate
        plain.backbone, plain.inward, plain.outward = self.backbone, self.inward, self.outward
        return plain.for_serving()
