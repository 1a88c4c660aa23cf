"""NVIDIA's split binary format, read in place: a headerless file for each feature and part."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from rankline_contract.clicks.rows import RowSchema
from rankline_contract.errors import DataError
from rankline_contract.keys import hash_codes, salts
from rankline_training.reading import Source
from rankline_training.reading.formats.locations import explained, is_url, shown
from rankline_training.reading.report import listed, quoted

from .data import PARTS, Block, RecordFile, within

_DESCRIPTIONS = ("feature_spec.yaml", "model_size.json")
_LABELS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Chunk:
    """A file whose rows hold these features side by side."""

    path: Path
    features: tuple[str, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class BinaryLayout:
    """`cardinalities` names the categorical features, in order."""

    folder: Path
    label: str
    numeric: tuple[str, ...]
    cardinalities: dict[str, int]
    parts: dict[str, list[Chunk]]

    @property
    def names(self) -> list[str]:
        return [*self.numeric, *self.cardinalities]


def find_description(source: Source) -> Path | None:
    """The file that describes `source`, if that is a split binary folder or such a file."""
    if not isinstance(source, str | PathLike) or not str(source) or is_url(source):
        return None
    path = Path(source).expanduser()
    with explained(shown(path)):
        found = [path] if path.name in _DESCRIPTIONS else [path / name for name in _DESCRIPTIONS]
        return next((file for file in found if file.is_file()), None)


def read_layout(description: Path) -> BinaryLayout:
    with explained(str(description)):
        content = description.read_bytes()
    try:
        if description.suffix == ".json":
            return _from_sizes(description.parent, json.loads(content))
        return _from_spec(description.parent, yaml.safe_load(content))
    except KeyError as error:
        raise DataError(f"{description} lacks the entry {quoted(error.args[0])}. Add it.") from None
    except (ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise DataError(f"{description} does not describe split binary data: {error}") from None


def _from_spec(folder: Path, spec: dict[str, Any]) -> BinaryLayout:
    features, channels = spec["feature_spec"], spec["channel_spec"]
    if len(channels["label"]) != 1:
        raise ValueError("channel_spec must name one label.")
    label, numeric = channels["label"][0], tuple(channels.get("numerical") or ())
    sizes = {name: int(features[name]["cardinality"]) for name in channels.get("categorical") or ()}
    names = [label, *numeric, *sizes]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("channel_spec must give each feature a name of its own, as text.")

    def chunk(entry: dict[str, Any]) -> Chunk:
        kinds = {str(features[name]["dtype"]).removeprefix("torch.") for name in entry["features"]}
        if entry["type"] != "split_binary" or len(entry["files"]) != 1 or len(kinds) != 1:
            raise ValueError("each source needs the type split_binary, one file and one dtype.")
        dtype = np.dtype(kinds.pop())
        if dtype.kind not in ("iu" if set(entry["features"]) & set(sizes) else "biuf"):
            raise ValueError(f"{listed(entry['features'])} cannot have the dtype {dtype}.")
        return Chunk(folder / entry["files"][0], tuple(entry["features"]), dtype)

    sources = {"train": spec["source_spec"]["train"], **spec["source_spec"]}
    if unknown := set(sources) - set(PARTS):
        raise ValueError(f"source_spec has {listed(unknown)}, and the parts are {listed(PARTS)}.")
    parts = {part: [chunk(entry) for entry in entries] for part, entries in sources.items()}
    for part, chunks in parts.items():
        if absent := set(names) - {name for found in chunks for name in found.features}:
            raise ValueError(f"source_spec has no {part} file for {listed(sorted(absent))}.")
    if "validation" not in parts and (folder / "validation").is_dir():
        # NVIDIA's preprocessing writes this folder, and leaves it out of the specification.
        parts["validation"] = [
            Chunk(folder / "validation" / found.path.name, found.features, found.dtype)
            for found in parts["train"]
        ]
    return BinaryLayout(folder, label, numeric, sizes, parts)


def _from_sizes(folder: Path, largest: dict[str, int]) -> BinaryLayout:
    sizes = {name: int(value) + 1 for name, value in largest.items()}
    labels, numbers = folder / "train/label.bin", folder / "train/numerical.bin"
    with explained(str(labels)):
        rows, size = labels.stat().st_size, numbers.stat().st_size if numbers.exists() else 0
    if size % max(2 * rows, 1):
        raise DataError(
            f"The files differ in length: {labels} has {rows:,} rows, and the {size:,} bytes of "
            f"{numbers} are not that many rows of float16. Write them again."
        )
    numeric = tuple(f"num_{index}" for index in range(size // (2 * rows) if rows else 0))

    def chunks(part: Path) -> list[Chunk]:
        found = [Chunk(part / "label.bin", ("label",), np.dtype(bool))]
        found += [Chunk(part / "numerical.bin", numeric, np.dtype("<f2"))] if numeric else []
        for index, (name, count) in enumerate(sizes.items()):
            kind = next((kind for kind in ("i1", "<i2") if count < np.iinfo(kind).max), "<i4")
            found.append(Chunk(part / f"cat_{index}.bin", (name,), np.dtype(kind)))
        return found

    parts = {part: chunks(folder / part) for part in PARTS if (folder / part).is_dir()}
    return BinaryLayout(folder, "label", numeric, sizes, parts)


class Files:
    """The open files of one part."""

    def __init__(self, layout: BinaryLayout, part: str) -> None:
        self.layout = layout
        self._files: dict[tuple[str, ...], RecordFile] = {}
        for chunk in layout.parts[part]:
            # Read as bytes, a label that is neither 0 nor 1 can be seen.
            kind = np.dtype("u1") if chunk.dtype == bool else chunk.dtype
            record = np.dtype((kind, (len(chunk.features),)))
            with explained(str(chunk.path)):
                self._files[chunk.features] = RecordFile(chunk.path, record)
        self._labels = next(file for names, file in self._files.items() if layout.label in names)
        self.rows = self._labels.size // self._labels.record.itemsize
        if uneven := [f for f in self._files.values() if f.size != self.rows * f.record.itemsize]:
            lengths = [f"{f.path} has {f.size / f.record.itemsize:,.12g}" for f in uneven[:5]]
            more = f", and {len(uneven) - 5} more differ" if len(uneven) > 5 else ""
            raise DataError(
                f"The files differ in length: {self._labels.path} has {self.rows:,} rows, but "
                f"{', '.join(lengths)}{more}. Write them again, or correct their dtypes."
            )

    def columns(self, names: tuple[str, ...], start: int, stop: int, kind: Any) -> NDArray[Any]:
        """These features of some rows, side by side."""
        result = np.empty((stop - start, len(names)), kind)
        places = {name: place for place, name in enumerate(names)}
        for features, file in self._files.items():
            if features == names:
                return file.read(start, stop).astype(kind)
            if not places.keys().isdisjoint(features):
                content = file.read(start, stop)
                for column, name in enumerate(features):
                    if name in places:
                        result[:, places[name]] = content[:, column]
        return result

    def path_of(self, name: str) -> Path:
        return next(file.path for features, file in self._files.items() if name in features)

    def count_positives(self, start: int, stop: int) -> int:
        positives = 0
        for first in range(start, stop, _LABELS_AT_ONCE):
            last = min(first + _LABELS_AT_ONCE, stop)
            labels = self.columns((self.layout.label,), first, last, np.float32)[:, 0]
            if len(bad := ((labels != 0) & (labels != 1)).nonzero()[0]):
                raise DataError(
                    f"{self._labels.path}, row {first + bad[0] + 1} holds {labels[bad[0]]:g}, but "
                    "a label is 0 or 1. Write the file again, or correct its dtype."
                )
            positives += int(np.count_nonzero(labels))
        return positives

    def digest(self) -> str:
        """Of each file's size and both its ends: hashing terabytes would take too long."""
        digest, rows = hashlib.sha256(), min(self.rows, 1 << 14)
        for file in self._files.values():
            digest.update(b"%d" % file.size)
            digest.update(file.read(0, rows).tobytes())
            digest.update(file.read(self.rows - rows, self.rows).tobytes())
        return digest.hexdigest()


class BinaryRows:
    """The rows of `files` from `start` up to `stop`."""

    def __init__(self, files: Files, schema: RowSchema, start: int, stop: int) -> None:
        self._files, self._schema, self._start, self._rows = files, schema, start, stop - start
        self._salts = salts(schema.single)
        self._limits = np.array([files.layout.cardinalities[name] for name in schema.single], "u8")

    def __len__(self) -> int:
        return self._rows

    def raw(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Labels, numbers and integer codes, as the files hold them."""
        start, stop = (self._start + edge for edge in within(start, stop, self._rows))
        files, names = self._files, self._schema.single
        codes = files.columns(names, start, stop, np.int64)
        # Seen as unsigned, a negative code is too large as well.
        if (outside := codes.view(np.uint64) >= self._limits).any():
            row, column = np.argwhere(outside)[0]
            raise DataError(
                f"{files.path_of(names[column])}, row {start + row + 1} holds "
                f"{codes[row, column]}, but its codes go from 0 to "
                f"{int(self._limits[column]) - 1}. Correct the cardinality or the dtype."
            )
        labels = files.columns((files.layout.label,), start, stop, np.float32)[:, 0]
        return labels, files.columns(self._schema.numeric, start, stop, np.float32), codes

    def read(self, start: int, stop: int) -> Block:
        labels, numbers, codes = self.raw(start, stop)
        keys = hash_codes(codes, self._salts)
        return Block(labels[:, None], self._schema.scale(numbers), keys, len(labels))
