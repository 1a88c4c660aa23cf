"""What the text of an item is, and the settings that it is read with."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from rankline_contract.errors import ConfigError, DataError
from rankline_training.config.base import Factor, Name, Section
from rankline_training.reading import AttributeTable
from rankline_training.recommender.data.attributes import (
    column_names,
    describing_columns,
    values_of,
)
from rankline_training.recommender.data.dataset import Dataset
from rankline_training.text.cache import default_folder
from rankline_training.text.hub import ModelFiles


class Text(Section):
    KEPT = ("encoder", "revision", "columns", "prefix", "max_tokens")
    AUTOMATIC = ("revision", "columns")

    encoder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    """The text encoder, as a Hugging Face name or a folder. The default is for English."""
    revision: Name | None = None
    """A branch, tag or commit of the encoder. The run records the commit, and `--resume` refuses
    another. Automatic: the latest."""
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    """The columns of the item file to read, in order. Automatic: the title, then multi-valued
    columns such as tags, then other text apart from links."""
    prefix: str = ""
    """Text to put before each item's, such as `'query: '` for E5 models."""
    max_tokens: Annotated[int, Field(ge=4, le=10**18)] = 128
    """Longer texts are cut to this many tokens, or to the encoder's own limit if that is lower."""
    id_dropout: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The share of items that train without their id embedding in each step. More favours new
    items, and less favours known ones."""
    fine_tune: bool = False
    """Train the text encoder too. With a real encoder this calls for a GPU."""
    rate: Factor = 0.005
    """The encoder's learning rate, as a share of `retrieval.learning_rate`."""
    cache: bool | Name = True
    """Where encoded texts are cached: true for `$XDG_CACHE_HOME/rankline/text`, the name of another
    folder, or false for no cache."""

    def cache_folder(self) -> Path | None:
        if isinstance(self.cache, str):
            return Path(self.cache).expanduser()
        return default_folder() if self.cache else None


def settle_text(config: Text, data: Dataset) -> Text:
    """Fill in the columns and the exact revision, which the run records and a resume checks."""
    table = data.item_table
    if table is None:
        raise ConfigError("hllm reads each item's text, so it needs an item file. Give --items.")
    columns, names = config.columns or describing_columns(table), ", ".join(column_names(table))
    if absent := [name for name in columns if values_of(table, name) is None]:
        raise ConfigError(
            f"retrieval.text.columns names {absent[0]!r}, which the item file lacks or leaves "
            f"empty. Its attributes are: {names or 'none'}."
        )
    config = config.model_copy(update={"columns": columns})
    with_events = [data.item_ids[item] for item in np.unique(data.items).tolist()]
    if not any(item_texts(table, with_events, config)):
        raise DataError(
            f"No item of the log has text in the item file, whose attributes are: "
            f"{names or 'none'}. Add a title or description, name columns with --set "
            "'retrieval.text.columns=[NAME]', or use --recipe two-tower."
        )
    revision = ModelFiles.find(config.encoder, config.revision).revision
    return config.model_copy(update={"revision": revision})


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
