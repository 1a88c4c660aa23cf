"""Gives trained models rows for items that they have not met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_training.reading import AttributeTable

from ..config import Text
from ..data.attributes import CODES_FILE, encode_with, read_fields
from ..models.encoder import NewItems
from ..models.graphs import SequenceRankerGraph
from ..models.text.items import ItemText, item_texts
from ..run import Run
from .regression import Estimator

Say = Callable[[str], None]


def describe_new(run: Run, table: AttributeTable, ids: list[str], say: Say) -> NewItems:
    """It never refuses an item: one odd arrival must not stop a nightly export."""
    codes = text = None
    if CODES_FILE in run.record["checksums"]:
        attributes = encode_with(read_fields(run.folder / CODES_FILE), table, ids)
        codes = torch.from_numpy(attributes.codes).long()
    model = run.record["models"][RETRIEVE]["model"]
    if model == "hllm":
        text = _text_vectors(run, table, ids, say)
    elif model == "two-tower" and codes is not None and codes.shape[1]:
        _count_undescribed(int((~codes.any(1)).sum()), say)

    def estimate(rows: Tensor) -> Tensor:
        estimator = Estimator(table, len(rows))
        if not estimator.teachers.any():
            _count_undescribed(len(ids), say)
            return rows.mean(0).expand(len(ids), -1)
        _count_undescribed(estimator.unlike_any, say)
        return estimator(rows)

    return NewItems(len(ids), codes, text, estimate)


def _count_undescribed(undescribed: int, say: Say) -> None:
    if undescribed:
        say(
            f"Warning: {undescribed:,} new items share nothing with known ones, and count as "
            "average. Give the file the columns that training had, or train with --recipe hllm."
        )


def _text_vectors(run: Run, table: AttributeTable, ids: list[str], say: Say) -> Tensor:
    config = Text(**run.record["recipe"]["retrieval"]["text"])
    texts = item_texts(table, ids, config)
    if silent := texts.count(""):
        where = ", ".join(config.columns or ())
        say(f"{silent:,} new items have no text in {where}, and are known by attributes alone.")
    return ItemText.of_run(config, run.folder, say).vectors(texts)


@torch.no_grad()
def grow(models: dict[str, Any], new: NewItems) -> None:
    encoder, ranker = models[RETRIEVE].eval(), models.get(RANK)
    encoder.add_items(new)
    if isinstance(ranker, SequenceRankerGraph):
        ranker.ranker.add_items(encoder.item_vectors()[-new.number :])
    elif ranker is not None:
        ranker.add_items(new.number, new.codes)
