"""A folder of table files, which changes only when its manifest is replaced.

Files are named after their content, so a save never writes over what the old manifest lists, and
a process that is killed part way leaves the old save whole.
"""

from __future__ import annotations

import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save, save_file

from rankline_contract.base.files import checksum, replacing, sync, write_json
from rankline_contract.errors import StorageError
from rankline_contract.served_tables.layers import FORMAT_VERSION, MANIFEST_FILE, read_manifest

from .rows import Rows, shards_of

Entry = dict[str, Any]

_OURS = re.compile(
    r"(\.[0-9a-f]{8}\.)?(rows|hot|served)-[0-9a-f]{16}\.safetensors(\.gz)?"
    r"|\.[0-9a-f]{8}\.tables\.json|\.served\.partial"
)


@contextmanager
def writing(folder: Path, kind: str) -> Iterator[None]:
    """Make the folder, which may hold an older save of this kind, and explain failures."""
    try:
        if (folder / MANIFEST_FILE).exists() and (found := read_manifest(folder)["kind"]) != kind:
            raise StorageError(f"{folder} holds a {found}. Write the {kind} to another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"Cannot write the tables to {folder}: {error}. What was saved there before is intact."
        ) from error


def write_rows(folder: Path, role: str, rows: Rows, shard_num: int, compress: bool) -> Entry:
    content = save(rows.columns | {"values": rows.values})
    if compress:
        content = gzip.compress(content, 1, mtime=0)  # Higher levels gain little on floats.
    digest = hashlib.sha256(content).hexdigest()
    name = f"{role}-{digest[:16]}.safetensors{'.gz' if compress else ''}"
    with replacing(folder / name) as scratch:
        scratch.write_bytes(content)
    shards = shards_of(rows["key"], shard_num)
    span = [int(shards.min()), int(shards.max())]
    return {"name": name, "sha256": digest, "rows": len(rows), "shards": span}


def write_mappable(folder: Path, arrays: dict[str, np.ndarray]) -> Entry:
    scratch = folder / ".served.partial"
    save_file(arrays, scratch)
    scratch.chmod(folder.stat().st_mode & 0o666)  # safetensors would keep other users out.
    sync(scratch)
    digest = checksum(scratch)
    path = scratch.replace(folder / f"served-{digest[:16]}.safetensors")
    sync(folder)
    return {"name": path.name, "sha256": digest}


def read_rows(folder: Path, entry: Entry) -> Rows:
    path = folder / entry["name"]
    try:
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != entry["sha256"]:
            raise ValueError("its checksum differs from the recorded one")
        columns = load(gzip.decompress(content) if path.suffix == ".gz" else content)
        values = columns.pop("values")
        rows, sizes = Rows(columns, values), columns["size"]
        if {len(column) for column in columns.values()} != {len(rows)} or (
            sizes.min() < 0 or sizes.sum(dtype=np.int64) != len(values)
        ):
            raise ValueError("its arrays disagree in length")
        return rows
    except FileNotFoundError:
        raise StorageError(f"{path} is missing.") from None
    except (OSError, EOFError, KeyError, ValueError, zlib.error, SafetensorError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def commit(folder: Path, manifest: dict[str, Any]) -> None:
    """Make the listed files the folder's content, and delete those of older or broken saves."""
    identity = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16]
    manifest = {"id": identity} | manifest | {"format_version": FORMAT_VERSION}
    write_json(folder / MANIFEST_FILE, manifest)
    sync(folder.parent)
    listed = {entry["name"] for entry in (*manifest["files"], *manifest.get("hot", ()))}
    for path in folder.iterdir():
        if path.name not in listed and _OURS.fullmatch(path.name):
            path.unlink()
