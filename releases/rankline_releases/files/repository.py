"""Where personal data lies in a repository and beside it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from rankline_contract.base.files import tighten
from rankline_contract.manifest.release import REQUESTS_FILE
from rankline_contract.recommender.history import ERASED_FILE

EXPORT_LOCK_FILE = ".export.lock"
"""Exports take turns apart, so that a rollback or an erasure need not wait for a whole one."""


def staging_prefix(repository: Path) -> str:
    return f".{repository.resolve().name}.staging-"


def staging_folders(repository: Path) -> list[Path]:
    """An export stages beside the repository if it may, and else inside, under any name for it."""
    root, prefix = repository.resolve(), staging_prefix(repository)
    found = list(root.glob(".*.staging-*"))
    with suppress(PermissionError):
        found += [path for path in root.parent.iterdir() if path.name.startswith(prefix)]
    return sorted(found)


def tighten_repository(root: Path) -> None:
    tighten(
        *root.glob("*.history"), *root.glob("*.users"), root / REQUESTS_FILE, root / ERASED_FILE
    )
