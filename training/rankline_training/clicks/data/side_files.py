"""A click model's user file and item file: from their rows to what a run keeps of them."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors.numpy import save

from rankline_contract.base import cells
from rankline_contract.base.arrays import Arrays
from rankline_contract.catalogue.attributes import ATTRIBUTES_FILE, pack_attributes
from rankline_contract.clicks.items import IDS_FILE, ITEMS_FOLDER, ItemTable, attribute_of, pack_ids
from rankline_contract.clicks.rows import RowSchema
from rankline_contract.clicks.sides import Sides
from rankline_contract.clicks.users import UserRows, pack_users, read_users
from rankline_contract.errors import ConfigError, DataError
from rankline_contract.recommender.history import pseudonym, user_digest
from rankline_releases.erasure.runs import write_private_arrays
from rankline_releases.files.runs import USERS_FILE
from rankline_training.reading import Source
from rankline_training.reading.attributes import distinct_rows, note_skipped
from rankline_training.reading.keyed import KeyedFile
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.logs.roles import sample
from rankline_training.reading.names import matching
from rankline_training.reading.report import listed, quoted

from .encoding import FrameEncoder, hashed

ItemValues = dict[str, dict[str, Any]]
"""By attribute, and by item."""


@dataclass(frozen=True)
class SideSources:
    users: Source | None = None
    items: Source | None = None
    earlier: Path | None = None
    """A run whose user rows stand in for a file, and whose items are carried on."""


class SideFile:
    def __init__(
        self, source: Source, role: str, column: str, known: Container[str], encoding: str | None
    ) -> None:
        """`column` is the log's for the ids, and `known` has some of its ids."""
        self.file, self.column = KeyedFile(source, role, column, encoding), column
        self.frame, self.key, self.names = distinct_rows(self.file, column, known)
        self.columns: dict[str, str] = {}
        """From the model's names to the file's."""

    def match(self, wanted: tuple[str, ...], may_lack: bool) -> None:
        """Find a trained model's columns."""
        role = self.file.role
        found = {name: matching(self.names, name.removeprefix(f"{role}.")) for name in wanted}
        self.columns = {name: own[0] for name, own in found.items() if len(own) == 1}
        if not wanted:
            raise ConfigError(f"The model was trained with no {role} file, so it takes none.")
        if not self.columns or (len(self.columns) < len(wanted) and not may_lack):
            absent = listed(name for name in wanted if name not in self.columns)
            raise DataError(f"The {role} file lacks the model's column(s) {absent}.")

    def user_rows(self, schema: RowSchema) -> Arrays:
        self.frame, rows = self._encoder(schema.only(schema.user_columns))(self.frame)
        self.file.report.require_few_bad_rows()
        ids = self.frame[self.key]
        digests = np.fromiter(map(user_digest, ids), np.int64, len(ids))
        return pack_users(hashed(self.column, ids)[:, 0], digests, rows)

    def item_values(self, schema: RowSchema) -> ItemValues:
        encoder = self._encoder(schema.only(self.columns))
        self.frame = encoder(self.frame)[0]
        self.file.report.require_few_bad_rows()
        return item_values(encoder, self.frame, self.key, encoder.found)

    def notes(self) -> list[str]:
        note_skipped(self.file)
        return self.file.report.notes

    def _encoder(self, schema: RowSchema) -> FrameEncoder:
        found = {name: self.columns[name] for name in schema.columns}
        return FrameEncoder(schema, self.file.report, found)


class SideFiles:
    def __init__(self, log: OpenLog, sources: SideSources, known: RowSchema | None) -> None:
        self._earlier, self.files = sources.earlier, dict[str, SideFile]()
        taken = {*log.roles.values(), *log.outcomes, "position"}
        for role, source in (("user", sources.users), ("item", sources.items)):
            if source is None:
                continue
            if role not in log.roles:
                raise DataError(
                    f"--{role}s needs a column of {role} ids, and {log.first.origin} has "
                    f"{listed(log.first.names)}. Name it with --{role}-column."
                )
            column, ids = log.roles[role], set(sample(log.first, log.roles[role]))
            file = self.files[role] = SideFile(source, role, column, ids, log.options.encoding)
            if known is not None:
                file.column = getattr(known, role) or column
                file.match(getattr(known, f"{role}_columns"), may_lack=role == "item")
            else:
                file.columns = {f"{role}.{n}" if n in taken else n: n for n in file.names}
                taken |= set(file.columns)
        self._pseudonyms: dict[str, str] = {}
        if log.outcomes and (users := self.files.get("user")):
            self._user_column = log.roles["user"]
            self._pseudonyms = {pseudonym(user_digest(id_)): id_ for id_ in users.frame[users.key]}

    def with_known_users(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A dump names by a hash the users whose ids its repository never met."""
        if not self._pseudonyms:
            return frame
        return frame.with_columns(pl.col(self._user_column).replace(self._pseudonyms))

    def samples(self, most: int) -> dict[str, pl.Series]:
        return {
            name: file.frame[own].gather_every(file.frame.height // most + 1)
            for file in self.files.values()
            for name, own in file.columns.items()
        }

    def columns(self, role: str, schema: RowSchema) -> tuple[str, ...]:
        names = self.files[role].columns if role in self.files else ()
        return tuple(name for name in schema.columns if name in names)

    def open(self, schema: RowSchema) -> Sides:
        table = ItemTable(schema.item or "", *self._items(schema, {}))
        return Sides(schema, UserRows(self._users(schema)), table)

    def write(self, folder: Path, schema: RowSchema, from_log: ItemValues) -> None:
        if (users := self._users(schema)) is not None:
            write_private_arrays(folder / USERS_FILE, users)
        if schema.item_columns:
            write_items(folder, *self._items(schema, from_log))

    def report(self, log: OpenLog, rows: pl.DataFrame) -> None:
        """`rows` are a sample of the log."""
        for role, file in self.files.items():
            ids = hashed(role, rows[log.roles[role]])[:, 0]
            share = np.isin(ids, hashed(role, file.frame[file.key])).mean() if len(ids) else 1
            if not share:
                raise DataError(
                    f"The {role} file shares no id with {log.first.origin}. It has ids such as "
                    f"{listed(file.frame[file.key].head(3))} in column {quoted(file.key)}."
                )
            for note in (*file.notes(), f"The {role} file describes {share:.0%} of the rows."):
                log.report.note(note)

    def _users(self, schema: RowSchema) -> Arrays | None:
        if not schema.user_columns:
            return None
        if "user" in self.files:
            return self.files["user"].user_rows(schema)
        assert self._earlier is not None
        return read_users(self._earlier / USERS_FILE)

    def _items(self, schema: RowSchema, from_log: ItemValues) -> tuple[Arrays, Arrays]:
        layers = [stored_values(self._earlier, schema)] if self._earlier else []
        layers += [from_log]
        if "item" in self.files and schema.item_columns:
            layers.append(self.files["item"].item_values(schema))
        return pack_items(layers, schema)


def item_values(
    encoder: FrameEncoder, frame: pl.DataFrame, key: str, names: Iterable[str]
) -> ItemValues:
    """Of rows that have been encoded."""
    ids, found = [cells.category(id_ or "") for id_ in frame[key]], {}
    lists = {feature.name: feature.delimiter for feature in encoder.schema.multi}
    for name, column in encoder.values(frame, names).items():
        if name in lists:
            column = [(value and cells.members(value, lists[name])) or None for value in column]
        found[attribute_of(name)] = {i: v for i, v in zip(ids, column, strict=True) if i}
    return found


def stored_values(home: Path, schema: RowSchema) -> ItemValues:
    table = ItemTable.open(home, schema.item)
    ids, attributes = list(table.ids), table.attributes
    return {
        name: dict(zip(ids, attributes.values(name, np.arange(len(ids))), strict=True))
        for name in attributes.names
    }


def pack_items(layers: list[ItemValues], schema: RowSchema) -> tuple[Arrays, Arrays]:
    """The ids and the attributes of an ItemTable. A later layer's value stands."""
    merged: ItemValues = {}
    for layer in layers:
        for name, values in layer.items():
            merged.setdefault(name, {}).update(values)
    ids = list(dict.fromkeys(id_ for values in merged.values() for id_ in values))
    columns = {name: list(map(values.get, ids)) for name, values in merged.items()}
    return pack_ids(ids, schema.item or ""), pack_attributes(columns)


def write_items(home: Path, ids: Arrays, attributes: Arrays) -> None:
    (home / ITEMS_FOLDER).mkdir(exist_ok=True)
    for name, arrays in ((IDS_FILE, ids), (ATTRIBUTES_FILE, attributes)):
        (home / ITEMS_FOLDER / name).write_bytes(save(arrays))
