"""Gives trained models rows for items that they have not met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankline_contract.errors import DataError
from rankline_contract.settings import RANK, RETRIEVE

from .attributes import CODES_FILE, column_names, encode_with, read_fields
from .estimates import Estimator
from .graphs import SequenceRankerGraph
from .models.encoder import NewItems
from .reading import AttributeTable
from .recipe import Text
from .run import Run
from .text.items import ItemText, item_texts

Say = Callable[[str], None]


def describe_new(
    run: Run, given: AttributeTable, table: AttributeTable, ids: list[str], say: Say
) -> NewItems:
    if not column_names(given):
        raise DataError(
            f"The item file has {len(ids):,} new items, such as {ids[0]!r}, and nothing but their "
            "ids. Add columns that describe them, such as a title or a category."
        )
    codes = text = None
    if CODES_FILE in run.record["checksums"]:
        attributes = encode_with(read_fields(run.folder / CODES_FILE), table, ids)
        codes = torch.from_numpy(attributes.codes).long()
    model = run.record["models"][RETRIEVE]["model"]
    if model == "hllm":
        text = _text_vectors(run, table, ids, say)
    elif model == "two-tower" and codes is not None and codes.shape[1]:
        _count_undescribed(int((~codes.any(1)).sum()), len(ids), say)

    def estimate(rows: Tensor) -> Tensor:
        estimator = Estimator(table, len(rows))
        if not estimator.teachers.any():
            raise DataError(
                f"A {model} model places a new item by the known items that it resembles, and "
                "neither the run nor the item file describes those. Give a file with the whole "
                "catalogue, and check that its ids are spelled as in the log."
            )
        _count_undescribed(estimator.unlike_any, len(ids), say)
        return estimator(rows)

    return NewItems(len(ids), codes, text, estimate)


def _count_undescribed(undescribed: int, new: int, say: Say) -> None:
    if undescribed == new:
        raise DataError(
            "No new item shares a word or an attribute value with known ones, so the model cannot "
            "place them. Give the file the columns that training had, or train with --recipe hllm."
        )
    if undescribed:
        say(f"{undescribed:,} new items share nothing with known ones, and count as average.")


def _text_vectors(run: Run, table: AttributeTable, ids: list[str], say: Say) -> Tensor:
    config = Text(**run.record["recipe"]["retrieval"]["text"])
    texts = item_texts(table, ids, config)
    if not any(texts):
        raise DataError(
            f"No new item has text in {', '.join(config.columns or ())}, which this run's encoder "
            "reads. Give the item file the columns that training had."
        )
    if silent := texts.count(""):
        say(f"{silent:,} new items have no text, and are known by their attributes alone.")
    return ItemText.of_run(config, run.folder, say).vectors(texts)


@torch.no_grad()
def grow(models: dict[str, Any], new: NewItems) -> None:
    encoder, ranker = models[RETRIEVE].eval(), models.get(RANK)
    encoder.add_items(new)
    if isinstance(ranker, SequenceRankerGraph):
        ranker.ranker.add_items(encoder.item_vectors()[-new.number :])
    elif ranker is not None:
        ranker.add_items(new.number, new.codes)
