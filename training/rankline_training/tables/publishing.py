"""Writes what is served: a base of every servable row, or a delta against what is served now.

Nothing is written back to the tables. A delta comes from comparing them with `previous`, so it is
right whichever exports were skipped, repeated or rolled back.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rankline_contract.errors import ConfigError
from rankline_contract.served_tables import ServedTables
from rankline_contract.served_tables.layers import REMOVED, read_manifest, scramble

from . import archive
from .embedding import DynamicEmbedding
from .perfect_hash import lay_out
from .rows import Rows, gather, runs_of_shards, starts_of
from .table import SparseTable

LONGEST_WAIT = 7  # A change that is held back goes out within this many deltas.

_TYPES = {"key": "u8", "size": "i4", "first_order": "f4", "earned": "f4"}


def write_base(
    tables: DynamicEmbedding, folder: str | Path, *, packed: bool = False
) -> dict[str, int]:
    """Write every servable row, and return counts.

    `ServedTables` maps the result. `packed` writes compressed shards for `unpack` instead.
    """
    table, hot = tables.whole_table(), _Hottest(tables)
    rows = Rows.join([_blank(0), *_servable(table, hot)])
    counts = {"served_rows": len(rows), "written": len(rows), "removed": 0, "held_back": 0}
    _write(table, Path(folder), {"kind": "base"} | counts, rows, hot, packed)
    return counts


def write_delta(
    tables: DynamicEmbedding,
    previous: ServedTables,
    folder: str | Path,
    *,
    threshold: float | None = None,
    packed: bool = False,
) -> dict[str, int]:
    """Write the rows and removals that bring `previous` up to date, and return counts.

    A changed row that has earned less score than `threshold` (by default `delta_threshold`)
    since it was last written may wait. With 0, none does, and the result equals a fresh base.
    """
    table, hot, folder = tables.whole_table(), _Hottest(tables), Path(folder)
    if previous.widths != tables.widths:
        raise ConfigError(
            f"The served tables have widths {list(previous.widths)}, and these have "
            f"{list(tables.widths)}. Write a base in place of a delta."
        )
    if folder.resolve() in [older.resolve() for older in previous.folders]:
        raise ConfigError(f"The delta builds on {folder}. Write it to a new folder.")
    threshold = table.config.delta_threshold if threshold is None else threshold
    due, servable, held_back = [], [np.empty(0, np.uint64)], 0
    for rows in _servable(table, hot):
        changed, waiting = _compare(rows, previous, threshold)
        due.append(rows.take(changed & ~waiting))
        servable.append(rows["key"])
        held_back += int(np.count_nonzero(changed & waiting))
    gone = np.setdiff1d(previous.keys(), np.concatenate(servable), assume_unique=True)
    removals = _blank(len(gone))
    removals["key"][:], removals["earned"][:] = gone, REMOVED
    counts = {
        "served_rows": sum(map(len, servable)),
        "written": sum(map(len, due)),
        "removed": len(gone),
        "held_back": held_back,
    }
    manifest = {"kind": "delta", "base": previous.base_id, "previous": previous.id} | counts
    _write(table, folder, manifest, Rows.join([removals, *due]), hot, packed)
    return counts


def unpack(packed: str | Path, folder: str | Path) -> None:
    """Turn a packed base or delta into one that `ServedTables` maps. It keeps its id."""
    source, folder = Path(packed), Path(folder)
    manifest = read_manifest(source, "base", "delta")
    if not manifest.get("packed"):
        raise ConfigError(f"{source} is not packed. Serve it as it is.")
    rows = Rows.join([_blank(0), *(archive.read_rows(source, file) for file in manifest["files"])])
    with archive.writing(folder, manifest["kind"]):
        files = [archive.write_mappable(folder, lay_out(rows, max(manifest["widths"])))]
        hot = [
            archive.write_rows(folder, "hot", archive.read_rows(source, file), 1, False)
            for file in manifest["hot"]
        ]
        archive.commit(folder, manifest | {"packed": False, "files": files, "hot": hot})


def read_hot_keys(folder: str | Path) -> dict[str, np.ndarray]:
    """The most shown rows, as of a base or delta, most shown first: `keys`, `shows`,
    `first_order`, and `vectors` padded with zeros to the widest feature."""
    manifest = read_manifest(Path(folder), "base", "delta")
    parts = [archive.read_rows(Path(folder), file) for file in manifest["hot"]]
    rows = _by_shows(Rows.join([_blank(0, show="f8"), *parts]))
    vectors = np.zeros((len(rows), max(manifest["widths"])), np.float32)
    vectors[np.arange(vectors.shape[1]) < rows["size"][:, None]] = rows.values
    names = {"keys": "key", "shows": "show", "first_order": "first_order"}
    return {name: rows[column] for name, column in names.items()} | {"vectors": vectors}


class _Hottest:
    """Keeps the most shown of the rows that pass."""

    def __init__(self, tables: DynamicEmbedding) -> None:
        config = tables.config
        wanted = config.enable_cache and config.cache_rate > 0
        self._most = max(int(len(tables) * config.cache_rate), 1) if wanted else 0
        self.rows = _blank(0, show="f8")

    def offer(self, rows: Rows, shows: np.ndarray) -> None:
        if self._most and len(rows):
            least = np.sort(shows)[-self._most :][0]
            offered = Rows(rows.columns | {"show": shows}, rows.values).take(shows >= least)
            self.rows = _by_shows(Rows.join([self.rows, offered]), self._most)


def _by_shows(rows: Rows, most: int | None = None) -> Rows:
    return rows.take(np.lexsort((rows["key"], -rows["show"]))[:most])


def _blank(count: int, **more: str) -> Rows:
    columns = {name: np.zeros(count, dtype) for name, dtype in (_TYPES | more).items()}
    return Rows(columns, np.empty(0, np.float32))


def _servable(table: SparseTable, hot: _Hottest) -> Iterator[Rows]:
    """The servable rows, without counters or optimiser state."""
    for chunk in table.chunks():
        chosen = table.servable(chunk)
        widths = (table.layout.widths[chunk["feature"]] * (chunk["size"] > 0))[chosen]
        columns = {
            "key": chunk["key"][chosen],
            "size": widths.astype(np.int32),
            "first_order": chunk["embed"][chosen, 0],
            "earned": chunk["earned"][chosen],
        }
        rows = Rows(columns, gather(chunk.values, starts_of(chunk["size"])[chosen], widths))
        hot.offer(rows, chunk["show"][chosen])
        yield rows


def _compare(rows: Rows, previous: ServedTables, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Which rows differ from what is served, and which may wait if they do."""
    served = previous.find(rows["key"])
    alike = (served.earned >= 0) & (served.widths == rows["size"])
    vectors = np.zeros_like(served.vectors)
    vectors[np.arange(vectors.shape[1]) < rows["size"][:, None]] = rows.values
    same = (served.first_order == rows["first_order"]) & (served.vectors == vectors).all(axis=1)
    # A row that changed and earned nothing is not the served one grown older, so it cannot wait.
    gained = rows["earned"] - served.earned
    turns = (scramble(rows["key"]) >> np.uint64(32)).view(np.int64) + len(previous.folders)
    return ~(alike & same), alike & (gained > 0) & (gained < threshold) & (turns % LONGEST_WAIT > 0)


def _write(
    table: SparseTable,
    folder: Path,
    manifest: dict[str, Any],
    rows: Rows,
    hot: _Hottest,
    packed: bool,
) -> None:
    config = table.config
    with archive.writing(folder, manifest["kind"]):
        if packed:
            files = [
                archive.write_rows(
                    folder, "rows", rows.take(places), config.shard_num, config.compress_in_save
                )
                for places in runs_of_shards(rows["key"], config.shard_num)
            ]
        else:
            files = [archive.write_mappable(folder, lay_out(rows, table.layout.widest))]
        # Dealt out in turn, so that each file is as hot as the others.
        hands = [
            hot.rows.take(np.arange(first, len(hot.rows), config.cache_file_num))
            for first in range(min(config.cache_file_num, len(hot.rows)))
        ]
        manifest |= {
            "widths": table.layout.widths.tolist(),
            "packed": packed,
            "files": files,
            "hot": [archive.write_rows(folder, "hot", hand, 1, False) for hand in hands],
        }
        archive.commit(folder, manifest)
