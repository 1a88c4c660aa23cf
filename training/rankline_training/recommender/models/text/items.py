"""What the text of an item is, and the encoder that a recipe or a run reads it with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from rankline_contract.errors import ConfigError, DataError
from rankline_training.reading import AttributeTable
from rankline_training.recommender.config import Text
from rankline_training.recommender.data.attributes import column_names, values_of
from rankline_training.recommender.data.dataset import Dataset

from ..hllm import Hllm
from .cache import default_folder
from .encoder import ItemReader, TextEncoder
from .hub import ModelFiles

ENCODER_FOLDER = "text_encoder"

Say = Callable[[str], None]


def settle_text(config: Text, data: Dataset) -> Text:
    """Fill in the columns and the exact revision, which the run records and a resume checks."""
    table = data.item_table
    if table is None:
        raise ConfigError("hllm reads each item's text, so it needs an item file. Give --items.")
    columns, names = config.columns or _usual_columns(table), ", ".join(column_names(table))
    if absent := [name for name in columns if values_of(table, name) is None]:
        raise ConfigError(
            f"retrieval.text.columns names {absent[0]!r}, which the item file lacks or leaves "
            f"empty. Its attributes are: {names or 'none'}."
        )
    config = config.model_copy(update={"columns": columns})
    with_events = [data.item_ids[item] for item in set(data.items.tolist())]
    if not any(item_texts(table, with_events, config)):
        raise DataError(
            f"No item of the log has text in the item file, whose attributes are: "
            f"{names or 'none'}. Add a title or description, name columns with --set "
            "'retrieval.text.columns=[NAME]', or use --recipe two-tower."
        )
    revision = ModelFiles.find(config.encoder, config.revision).revision
    return config.model_copy(update={"revision": revision})


def _usual_columns(table: AttributeTable) -> list[str]:
    """The title, the tags, then other text, so that a cut falls on the description."""
    prose = [
        name
        for name, texts in table.text.items()
        if not next(filter(None, texts), "").startswith(("http://", "https://"))
    ]
    return list(dict.fromkeys([*filter(None, [table.title]), *table.multi, *prose]))


def item_texts(table: AttributeTable, ids: Sequence[str], config: Text) -> list[str]:
    """One text for each of `ids`, which is empty where the table says nothing."""
    columns = [values for name in config.columns or () if (values := values_of(table, name))]
    row_of = {id_: row for row, id_ in enumerate(table.ids)}
    texts = []
    for row in map(row_of.get, ids):
        parts = [] if row is None else [", ".join(column[row]).strip() for column in columns]
        text = ". ".join(filter(None, parts))
        texts.append(text and config.prefix + text)
    return texts


class ItemText:
    """An encoder with the settings of its recipe."""

    def __init__(self, config: Text, files: ModelFiles, device: torch.device, say: Say) -> None:
        self.config, self.say = config, say
        self.encoder = TextEncoder(files, config.max_tokens).to(device)

    @classmethod
    def for_training(cls, config: Text, device: torch.device, say: Say) -> ItemText:
        return cls(config, ModelFiles.find(config.encoder, config.revision), device, say)

    @classmethod
    def of_run(cls, config: Text, folder: Path, say: Say) -> ItemText:
        stored = folder / ENCODER_FOLDER
        return cls(config, ModelFiles(str(stored), stored), torch.device("cpu"), say)

    def vectors(self, texts: Sequence[str]) -> Tensor:
        cache, folder = self.config.cache, None
        if cache:
            folder = default_folder() if cache is True else Path(cache).expanduser()
        return self.encoder.vectors(texts, folder, self.say)

    def describe(self, model: Hllm, data: Dataset) -> None:
        """Give an untrained model its items' vectors, and the encoder if that is to learn too."""
        assert data.item_table is not None
        texts = item_texts(data.item_table, data.item_ids, self.config)
        if silent := texts.count(""):
            self.say(f"{silent:,} items have no text, and are known by their events and attributes")
        model.table.start_with(self.vectors(texts))
        if self.config.fine_tune:
            model.fine_tune(ItemReader(self.encoder, texts), self.config.rate)
        else:
            self.encoder.cpu()

    def save(self, folder: Path) -> list[Path]:
        return self.encoder.save(folder / ENCODER_FOLDER, self.config.fine_tune)
