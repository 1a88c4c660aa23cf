"""A finished title run: the trained weights, and copies of the two pretrained models."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from ..fit.checkpoint import copy_weights, write_tensors
from ..fit.devices import has_bfloat16
from ..runs.artifacts import Call
from ..runs.stored import StoredRun
from ..text.encoder import TextEncoder
from ..text.hub import ModelFiles
from .config import TitleRecipe
from .creator import Creator
from .prompt import Prompt
from .report import render_title_report
from .writer import Writer

STAGE = "creator"
_LANGUAGE_MODEL, _ENCODER = "language_model", "text_encoder"


def precision_on(device: str, recipe: TitleRecipe) -> str:
    if recipe.precision != "auto":
        return recipe.precision
    return "bf16" if has_bfloat16(device) else "fp32"


def build(recipe: TitleRecipe, writer: Writer, encoder: TextEncoder) -> Creator:
    offered = recipe.arguments() | {"writer": writer, "text_size": encoder.size}
    return recipe.model_class.build(offered)


class TitleRun(StoredRun):
    @cached_property
    def recipe(self) -> TitleRecipe:
        return TitleRecipe.of(self.record.recipe, self.named)

    def models(self, device: str) -> tuple[Creator, TextEncoder]:
        recipe, prompt = self.recipe, Prompt(*self.record.settings["prompt"])
        encoder = TextEncoder(self._files(_ENCODER), recipe.title_tokens).to(device)
        writer = Writer(self._files(_LANGUAGE_MODEL), recipe, prompt, precision_on(device, recipe))
        model = build(recipe, writer, encoder)
        model.load_weights(self.weights_file(STAGE))
        return model.move_to(torch.device(device)).eval(), encoder

    def save(self, model: Creator, language_model: ModelFiles, encoder: ModelFiles) -> list[str]:
        write_tensors(self.weights_file(STAGE), copy_weights(model))
        files: list[Path] = [
            self.weights_file(STAGE),
            *language_model.copy_to(self.folder / _LANGUAGE_MODEL),
            *encoder.copy_to(self.folder / _ENCODER),
        ]
        return [path.relative_to(self.folder).as_posix() for path in files]

    def graphs(self) -> Iterator[tuple[str, str, nn.Module, list[Call]]]:
        """None of it runs in a request."""
        yield from ()

    def report(self) -> str:
        return render_title_report(self.record, self.folder.resolve().name)

    def _files(self, name: str) -> ModelFiles:
        return ModelFiles(str(self.folder / name), self.folder / name)
