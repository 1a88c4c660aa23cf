"""Saves every row exactly. A checkpoint loads under any number of ranks or shards."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.served_tables.layers import MANIFEST_FILE, read_manifest

from . import archive
from .layout import Layout
from .rows import Rows, owners_of
from .table import SparseTable

_KIND = "checkpoint"


def write_shards(table: SparseTable, folder: Path) -> list[archive.Entry]:
    """Write this rank's rows. They count only once `commit` has listed them."""
    config = table.config
    with archive.writing(folder, _KIND):
        return [
            archive.write_rows(folder, "rows", rows, config.shard_num, config.compress_in_save)
            for rows in table.chunks()
        ]


def commit(table: SparseTable, folder: Path, files: list[archive.Entry]) -> None:
    manifest = {"kind": _KIND, "shard_num": table.config.shard_num, "days": table.days}
    manifest["rows"] = sum(entry["rows"] for entry in files)
    with archive.writing(folder, _KIND):
        archive.commit(folder, manifest | _shape(table) | {"files": files})


def read(like: SparseTable, folder: Path, rank: int = 0, ranks: int = 1) -> SparseTable:
    """A new table with the settings of `like`, and the saved rows that this rank owns."""
    manifest = read_manifest(folder, _KIND)
    table = SparseTable(like.config, like.layout.widths.tolist(), like.seed, like.disk_folder)
    shard_num = table.config.shard_num
    owners = owners_of(np.arange(shard_num, dtype=np.uint64), shard_num, ranks)
    try:
        for name, value in _shape(table).items():
            if manifest[name] != value:
                raise ConfigError(
                    f"The tables in {folder} have {name} {manifest[name]}, and these settings give "
                    f"{value}. Use the saved value, or train from the start."
                )
        if sum(entry["rows"] for entry in manifest["files"]) != manifest["rows"]:
            raise ValueError("it does not list every file")
        table.days = int(manifest["days"])
        for entry in manifest["files"]:
            first, last = entry["shards"]
            if manifest["shard_num"] == shard_num and rank not in owners[first : last + 1]:
                continue
            rows = archive.read_rows(folder, entry)
            _check(rows, table.layout)
            if ranks > 1:
                rows = rows.take(owners_of(rows["key"], shard_num, ranks) == rank)
            table.insert(rows)
    except (LookupError, TypeError, ValueError) as error:
        raise StorageError(f"{folder / MANIFEST_FILE} is damaged: {error}") from error
    return table


def _shape(table: SparseTable) -> dict[str, Any]:
    return {
        "widths": table.layout.widths.tolist(),
        "embed_sparse_optimizer": table.config.embed.optimizer,
        "embedx_sparse_optimizer": table.config.embedx.optimizer,
    }


def _check(rows: Rows, layout: Layout) -> None:
    """The kernels trust these sizes."""
    sizes = rows["size"]
    if rows["embed"].shape[1] != layout.embed_size or np.any(
        (sizes != layout.sizes[rows["feature"]]) & (sizes != 0)
    ):
        raise ValueError("its widths and rules are not those of its rows")
