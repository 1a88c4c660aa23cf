"""A click model's features, and the one way from raw rows to the model's inputs."""

from __future__ import annotations

import dataclasses
import difflib
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base import cells
from ..base.cells import BadCell, shown
from ..errors import RequestError, StorageError
from ..keys import HASH_VERSION, Keys, hash_cells, hash_joined, hash_values, joined_cells, salts
from .scaling import Numeric, Scaler, Transform
from .vocabulary import Vocabulary

__all__ = ["Encoded", "Label", "Multi", "Numeric", "RowSchema", "Vocabulary"]

FORMAT_VERSION = 2
# Rows in one request, and so the `max_batch_size` of a click release's models.
MAX_ROWS = 8_192
_CELLS_A_CALL = 8_192


class Encoded(NamedTuple):
    """Rows in a schema's order. A missing number is NaN, and a missing category's key is 0."""

    numbers: NDArray[Any]
    keys: Keys


@dataclass(frozen=True)
class Label:
    """What a model predicts: the chance of a 1, or the mean of a number."""

    name: str
    is_number: bool = False
    given: str | None = None
    """The label without which this one is 0."""
    mean: float = 0.0
    deviation: float = 1.0
    low: float = 0.0
    high: float = 1.0
    """These four describe its training rows."""


@dataclass(frozen=True)
class Multi:
    """A multi-valued feature. A longer list keeps its last `slots` values."""

    name: str
    slots: int
    delimiter: str = "|"

    def encode(self, values: Sequence[Any]) -> Keys:
        """Keys [len(values), slots], with the padding last. Raises BadCell."""
        flat: list[str] = []
        ends = np.empty(len(values), np.intp)
        for row, value in enumerate(values):
            try:
                flat += cells.members(value, self.delimiter)
            except BadCell as error:
                raise BadCell(str(error), row) from None
            ends[row] = len(flat)
        try:
            found = hash_values(self.name, flat)
        except BadCell as error:
            raise BadCell(str(error), int(ends.searchsorted(error.index, "right"))) from None
        filled = found.nonzero()[0]
        rows = ends.searchsorted(filled, "right")
        counts = np.bincount(rows, minlength=len(values))
        slots = np.arange(len(rows)) - (counts.cumsum() - np.minimum(counts, self.slots))[rows]
        kept = slots >= 0
        keys = np.zeros((len(values), self.slots), np.uint64)
        keys[rows[kept], slots[kept]] = found[filled[kept]]
        return keys


@dataclass(frozen=True)
class RowSchema:
    """`ignored` holds the columns that a row may have to no effect, besides the labels."""

    numbers: tuple[Numeric, ...] = ()
    single: tuple[str, ...] = ()
    multi: tuple[Multi, ...] = ()
    transform: Transform = "robust"
    labels: tuple[Label, ...] = (Label("label"),)
    ignored: tuple[str, ...] = ()
    user: str | None = None
    item: str | None = None
    """The columns of the ids, which need not be features."""
    user_columns: tuple[str, ...] = ()
    item_columns: tuple[str, ...] = ()
    """The features that are looked up by those ids, where a row has no value of its own."""
    position: str | None = None
    """The feature that says where an item was shown."""
    first_position: int = 1

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        return tuple(label.name for label in self.labels)

    @cached_property
    def numeric(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.numbers)

    @cached_property
    def categorical(self) -> tuple[str, ...]:
        return (*self.single, *(feature.name for feature in self.multi))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return self.numeric + self.categorical

    @cached_property
    def slot_features(self) -> tuple[int, ...]:
        """For each column of `keys`, the index of its feature in `categorical`."""
        widths = [1] * len(self.single) + [feature.slots for feature in self.multi]
        return tuple(index for index, width in enumerate(widths) for _ in range(width))

    @property
    def number_count(self) -> int:
        """The width of `numbers`: the numeric features, then the flags of missing values."""
        return len(self.numbers) + sum(feature.flagged for feature in self.numbers)

    @cached_property
    def scale(self) -> Scaler:
        return Scaler(self.numbers, self.transform)

    @cached_property
    def with_ids(self) -> RowSchema:
        """What is read from a row: the features, and the ids that are none."""
        ids = [name for name in (self.user, self.item) if name and name not in self.single]
        return dataclasses.replace(self, single=(*self.single, *ids)) if ids else self

    def only(self, names: Collection[str]) -> RowSchema:
        return RowSchema(
            tuple(feature for feature in self.numbers if feature.name in names),
            tuple(name for name in self.single if name in names),
            tuple(feature for feature in self.multi if feature.name in names),
        )

    def to_json(self) -> dict[str, Any]:
        versions = {"format_version": FORMAT_VERSION, "hash_version": HASH_VERSION}
        fields = dataclasses.asdict(self).items()
        return versions | {k: list(v) if isinstance(v, tuple) else v for k, v in fields}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> RowSchema:
        try:
            for key, newest in (("format_version", FORMAT_VERSION), ("hash_version", HASH_VERSION)):
                if content[key] > newest:
                    raise StorageError(
                        f"The features have {key.replace('_', ' ')} {content[key]}, and this "
                        f"Rankline reads up to {newest}. Upgrade Rankline."
                    )
            fields = {k: v for k, v in content.items() if not k.endswith("_version")}
            if content["format_version"] == 1:
                fields["labels"] = [{"name": fields.pop("label")}]
            for key, kind in (("numbers", Numeric), ("multi", Multi), ("labels", Label)):
                fields[key] = [kind(**entry) for entry in fields[key]]
            parts: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
            return cls(**parts)
        except (KeyError, TypeError) as error:
            raise StorageError(f"The description of the features is damaged: {error!r}.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies leave the cached helpers behind.
        return RowSchema.from_json, (self.to_json(),)

    def encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        """JSON rows. A column that is absent or null is missing."""
        numbers: list[Any] = []
        singles: list[Any] = []
        lists: list[Any] = []
        first_single, first_list = len(self.numbers), len(self.numbers) + len(self.single)
        width, pick = len(self.columns), self._pick
        for index, row in enumerate(rows):
            try:
                values = pick(row) if len(row) == width else self._checked(row, index)
            except (KeyError, TypeError):
                values = self._checked(row, index)
            numbers += values[:first_single]
            singles += values[first_single:first_list]
            lists += values[first_list:]
        return self._encode(len(rows), numbers, singles, lists)

    def encode_columns(self, columns: Mapping[str, Any]) -> Encoded:
        """The same rows, as each column's values: a list, or an array of floats or of UTF-8."""
        self.check(columns, "columns")
        count = max(map(len, columns.values()), default=0)
        if short := [name for name, values in columns.items() if len(values) < count]:
            raise RequestError(f"Column {shown(short[0])} has fewer values than the others.")
        numbers = np.full((len(self.numbers), count), np.nan)
        keys = np.zeros((len(self.slot_features), count), np.uint64)
        for place, feature in enumerate(self.numbers):
            if feature.name in columns:
                numbers[place] = _raw_numbers(_readable(columns[feature.name]), [feature])
        if count and (given := [p for p, name in enumerate(self.single) if name in columns]):
            keys[given] = self._hashed(given, columns, count)
        for place, multi in enumerate(self.multi, len(self.single)):
            if multi.name in columns:
                first = self.slot_features.index(place)
                keys[first : first + multi.slots] = _listed(multi, _readable(columns[multi.name])).T
        return Encoded(numbers.T, keys.T)

    def _hashed(self, places: list[int], columns: Mapping[str, Any], count: int) -> Any:
        """Several columns share a call, as long as their arrays stay in the CPU's cache."""
        step = max(_CELLS_A_CALL // count, 1)
        found: list[Any] = []
        for start in range(0, len(places), step):
            some = places[start : start + step]
            names, parts = [self.single[place] for place in some], []
            try:
                for name in names:
                    parts.append(joined_cells(columns[name]))
                salt = self._salts[some].repeat(count)
                found.append(hash_joined(b"\0".join(parts), len(salt), salt))
            except BadCell as error:
                column, row = divmod(error.index + len(parts) % len(names) * count, count)
                values = _readable(columns[names[column]])
                raise _refusal(BadCell(str(error), row), values, [names[column]]) from None
        return np.concatenate(found, axis=1).reshape(len(places), count)

    def encode_context(self, context: Mapping[str, Any]) -> Encoded:
        """One row of values that others share."""
        self.check(context, "context")
        try:
            return self.encode_rows([context])
        except RequestError as error:
            raise RequestError(str(error).replace("Row 0", "context", 1)) from None

    def check(self, names: Collection[str], holder: str) -> None:
        if not self.known.issuperset(names):
            name = next(name for name in names if name not in self.known)
            lower = {column.lower(): column for column in self.columns}
            close = difflib.get_close_matches(str(name)[:100].lower(), lower, 1)
            advice = f"Did you mean {lower[close[0]]!r}?" if close else self._list_columns()
            raise RequestError(f"{holder} has the unknown column {shown(name)}. {advice}")

    def encode_text(self, text: NDArray[Any]) -> Encoded:
        """UTF-8 cells [rows, len(columns)], where "" is missing."""
        if text.ndim != 2 or text.shape[1] != len(self.columns):
            raise RequestError(
                f"The rows have shape {list(text.shape)}, but each needs {len(self.columns)} "
                f"values, in this order: {', '.join(self.columns)}."
            )
        first_single, first_list = len(self.numbers), len(self.numbers) + len(self.single)
        numbers = text[:, :first_single].ravel().tolist()
        singles = text[:, first_single:first_list].ravel().tolist()
        lists = self._decoded(text[:, first_list:].ravel().tolist(), self.columns[first_list:])
        if singles and not self._has_commas:
            try:
                raw = np.array([float(cell) if cell else math.nan for cell in numbers], np.float64)
                joined = b"\0".join(singles)
                joined.decode()
                keys = hash_joined(joined, len(singles), self._salts)
            except (ValueError, TypeError):
                keys = None  # The slower path reads the odd value, or says where it stands.
            if keys is not None:
                return Encoded(raw.reshape(len(text), first_single), self._add(keys, lists))
        numbers, singles = self._decoded(numbers, self.numeric), self._decoded(singles, self.single)
        return self._encode(len(text), numbers, singles, lists)

    @cached_property
    def _salts(self) -> Keys:
        return salts(self.single)

    @cached_property
    def _has_commas(self) -> bool:
        return any(feature.decimal_comma for feature in self.numbers)

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset((*self.columns, *self.label_names, *self.ignored))

    @cached_property
    def _pick(self) -> Callable[[Any], Sequence[Any]]:
        if len(self.columns) > 1:
            return operator.itemgetter(*self.columns)
        return lambda row: [row[name] for name in self.columns]

    def _checked(self, row: Any, index: int) -> list[Any]:
        if not isinstance(row, dict | Mapping):
            raise RequestError(f"Row {index} is not an object of columns and their values.")
        self.check(row, f"Row {index}")
        return list(map(row.get, self.columns))

    def _list_columns(self) -> str:
        more = ", ..." if len(self.columns) > 50 else "."
        return f"The model's columns are {', '.join(self.columns[:50])}{more}"

    def _decoded(self, values: list[Any], names: Sequence[str]) -> list[Any]:
        decoded = []
        for index, value in enumerate(values):
            try:
                decoded.append(value.decode() if isinstance(value, bytes) else value)
            except UnicodeError:
                raise _refusal(BadCell("which is not UTF-8", index), values, names) from None
        return decoded

    def _encode(
        self, count: int, numbers: list[Any], singles: list[Any], lists: list[Any]
    ) -> Encoded:
        raw = _raw_numbers(numbers, self.numbers).reshape(count, len(self.numbers))
        try:
            keys = hash_cells(singles, self._salts) if self.single else np.zeros((count, 0), "u8")
        except BadCell as error:
            raise _refusal(error, singles, self.single) from None
        return Encoded(raw, self._add(keys, lists))

    def _add(self, keys: Keys, lists: list[Any]) -> Keys:
        """`keys`, followed by those of the multi-valued features."""
        if not self.multi:
            return keys
        step = len(self.multi)
        parts = [_listed(feature, lists[at::step]) for at, feature in enumerate(self.multi)]
        return np.concatenate([keys, *parts], axis=1)


def check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise RequestError(f"A request may hold at most {MAX_ROWS:,} rows, not {rows:,}.")


def _raw_numbers(values: Any, features: Sequence[Numeric]) -> NDArray[np.float64]:
    """The values go row by row."""
    if isinstance(values, np.ndarray) or not any(feature.decimal_comma for feature in features):
        try:
            raw = np.array(values, np.float64)
            if raw.ndim == 1:
                return raw
        except (ValueError, TypeError, OverflowError):
            pass
    raw = np.empty(len(values), np.float64)
    for index, value in enumerate(values):
        try:
            raw[index] = cells.number(value, features[index % len(features)].decimal_comma)
        except BadCell as error:
            names = [feature.name for feature in features]
            raise _refusal(BadCell(str(error), index), values, names) from None
    return raw


def _listed(feature: Multi, values: Sequence[Any]) -> Keys:
    try:
        return feature.encode(values)
    except BadCell as error:
        raise _refusal(error, values, [feature.name]) from None


def _readable(values: Any) -> Any:
    is_bytes = isinstance(values, np.ndarray) and values.dtype.kind == "S"
    return [value.decode() for value in values.tolist()] if is_bytes else values


def _refusal(error: BadCell, values: Sequence[Any], names: Sequence[str]) -> RequestError:
    row, column = divmod(error.index, len(names))
    return RequestError(
        f"Row {row}: column {names[column]!r} holds {shown(values[error.index])}, {error}."
    )
