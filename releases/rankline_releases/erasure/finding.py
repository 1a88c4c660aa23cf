"""Tells what Rankline wrote at the paths that a user names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.release import MANIFEST_FILE

from ..copies.registry import IMPRESSIONS, RUN
from ..files.runs import RUN_FILE, UNFINISHED_FILE
from .impressions import SUFFIX, is_log
from .tables import kind_of, uncompressed

REPOSITORY = "repository"


def identify(path: Path) -> dict[Path, str]:
    """The kind of each thing at `path` or, if that is any other folder, under it."""
    if not path.exists():
        raise ConfigError(f"There is no {path}. Nothing was erased.")
    try:
        found = dict(_walk(path.resolve(), named=True))
    except (OSError, EOFError, StorageError) as error:
        raise StorageError(f"Cannot look through {path}: {error} Nothing was erased.") from error
    if not found:
        raise ConfigError(
            f"{path} holds no run, dump, impression log, repository or output of `predict` or "
            "`label`. Rankline leaves other files alone. Nothing was erased."
        )
    return found


def _walk(path: Path, named: bool = False) -> Iterator[tuple[Path, str]]:
    if path.is_file():
        if uncompressed(path).suffix.lower() in (".csv", ".parquet"):
            if kind := kind_of(path):
                yield uncompressed(path), kind
        elif (named or SUFFIX in path.name) and is_log(path):
            yield (path if named else path.parent), IMPRESSIONS
    elif (path / RUN_FILE).exists() or (path / UNFINISHED_FILE).exists():
        if any(path.glob("*.safetensors")) or (path / UNFINISHED_FILE).exists():
            yield path, RUN
    elif path.is_dir():
        if any(path.glob(f"*/[0-9]*/{MANIFEST_FILE}")) and any(path.glob("*/config.pbtxt")):
            yield path, REPOSITORY
        for entry in sorted(os.scandir(path), key=os.fspath):
            if not entry.name.startswith(".") and not entry.is_symlink():
                yield from _walk(Path(entry))
