"""Labelled titles, in the columns of HLLM-Creator's authors, and their split by user."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import polars as pl

from rankline_contract.errors import DataError

from ..reading import Columns, Source
from ..reading.formats.grid import Hints
from ..reading.formats.records import text_of
from ..reading.formats.table import batches, join
from ..reading.names import matching
from ..reading.options import BAD_ROWS
from ..reading.report import PLACE, Cells, ReadReport, listed
from .prompt import ItemText, Prompt, common_prompt

_NEEDED = ["title_list", "original_title", "user_profile", "response"]
_OPTIONAL = ["original_description", "prompt1", "prompt2", "user_id"]
_BLANKS = " \t\r\n\0"
_HELD_OUT_SHARE, _MOST_HELD_OUT, _LEAST_USERS = 0.1, 1_000, 20


@dataclass(frozen=True)
class Examples:
    texts: list[str]
    """Every distinct title of an item. The first is empty, for none."""
    histories: np.ndarray
    """[rows, max_length] places in `texts`, with the latest event last."""
    targets: np.ndarray
    items: list[ItemText]
    profiles: list[str]
    responses: list[str]
    users: np.ndarray
    prompt: Prompt
    fingerprint: str

    def split(self, seed: int) -> dict[str, np.ndarray]:
        """The rows of each part. No user is in two."""
        count = int(self.users.max()) + 1
        held_out = min(round(_HELD_OUT_SHARE * count), _MOST_HELD_OUT)
        parts = np.random.default_rng(seed).permutation(count)[self.users] // held_out
        masks = {"train": parts > 1, "validation": parts == 1, "test": parts == 0}
        return {name: mask.nonzero()[0] for name, mask in masks.items()}


def read_examples(source: Source, options: Columns, max_length: int) -> tuple[Examples, ReadReport]:
    report = ReadReport(bad_share=BAD_ROWS if options.bad_rows is None else options.bad_rows)
    frame = _usable_rows(source, options, report)
    owner = pl.col("user_id").replace("", None).fill_null(pl.col("title_list").list.join("\0"))
    users = frame.select(owner.rank("dense") - 1).to_series().to_numpy().astype(np.int64)
    if (count := len(set(users))) < _LEAST_USERS:
        raise DataError(
            f"The labels are of {count} users. At least {_LEAST_USERS} are needed, since some are "
            "held out. A few thousand make a useful model."
        )
    places, histories = {"": 0}, np.zeros((frame.height, max_length), np.int64)
    for row, titles in enumerate(frame["title_list"].list.tail(max_length).to_list()):
        histories[row, -len(titles) :] = [places.setdefault(t, len(places)) for t in titles]
    items = list(map(ItemText, frame["original_title"], frame["original_description"]))
    targets = np.array([places.setdefault(item.title, len(places)) for item in items])

    prompt = Prompt()
    if (frame["prompt2"] != "").any():
        rows = list(zip(frame["prompt1"], frame["prompt2"], items, strict=True))
        prompt = common_prompt(rows)
        if others := sum((prompt.before, prompt.filled(row[2])) != row[:2] for row in rows):
            report.note(f"{others:,} rows have other prompts. All get the most common one.")
    content = frame.drop(PLACE).write_ndjson().encode()
    texts = frame["user_profile"].to_list(), frame["response"].to_list()
    fingerprint = hashlib.sha256(content).hexdigest()
    return Examples(
        list(places), histories, targets, items, *texts, users, prompt, fingerprint
    ), report


def _usable_rows(source: Source, options: Columns, report: ReadReport) -> pl.DataFrame:
    given = join(batch.frame for batch in batches(source, options, Hints(_NEEDED), report))
    columns = {name: _column(given, name) for name in (*_NEEDED, *_OPTIONAL)}
    frame = given.select(PLACE, **columns)
    frame = report.drop_damaged(frame, {name: name for name in columns})
    if frame.schema["title_list"] == pl.String:
        lists = pl.Series("title_list", map(_listed, frame["title_list"]), pl.List(pl.String))
        written = Cells("title_list", frame["title_list"], frame[PLACE], report)
        written.reject(
            lists.is_null(), "no list", 'which is no JSON list such as ["Teapot", "Mug"].'
        )
        frame = frame.with_columns(lists).filter(lists.is_not_null())
    frame = frame.with_columns(
        pl.col("title_list").list.eval(pl.element().fill_null("").str.strip_chars(_BLANKS)),
        pl.col(pl.String).fill_null(""),
    ).with_columns(
        pl.col("response", "original_title", "original_description").str.strip_chars(_BLANKS)
    )
    for name in _NEEDED:
        cells = frame[name].list.join("") if name == "title_list" else frame[name]
        cells = cells.str.strip_chars().replace("", None)
        Cells(name, cells, frame[PLACE], report).reject(
            cells.is_null(), f"no {name}", "but is needed."
        )
        frame = frame.filter(cells.is_not_null())
    report.require_few_bad_rows()
    return frame


def _listed(cell: str | None) -> list[str | None] | None:
    try:
        found = json.loads(cell or "[]")
    except ValueError:
        return None
    return list(map(text_of, found)) if isinstance(found, list) else None


def _column(frame: pl.DataFrame, name: str) -> pl.Expr:
    names = [each for each in frame.columns if each != PLACE]
    # The reader gives an object's fields columns of their own.
    found = matching(names, name)[:1] or [each for each in names if each.startswith(f"{name}.")]
    if not found and name in _NEEDED:
        raise DataError(
            f"Labelled titles need the columns {', '.join(_NEEDED)}, and these have "
            f"{listed(names)}. `rankline label` makes such a file."
        )
    if name == "title_list":
        return pl.col(found[0])
    parts = [pl.col(n).list.join(", ") if frame.schema[n] == pl.List else pl.col(n) for n in found]
    return pl.concat_str(parts or [pl.lit("")], separator=". ", ignore_nulls=True)
