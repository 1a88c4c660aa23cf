"""Finds all the copies that a repository knows of, whether or not they were ever registered."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path

from rankline_contract.base.files import checksum, read_json
from rankline_contract.catalogue.items import IDS_FILE
from rankline_contract.errors import StorageError

from ..files.runs import RUN_FILE, UNFINISHED_FILE
from .registry import RUN, Copy, read_copies

PROVENANCE_FILE = "provenance.json"
RANKER_PROVENANCE_FILE = f"ranker-{PROVENANCE_FILE}"
PROVENANCE_FILES = f"*/*/*{PROVENANCE_FILE}"
Found = list[tuple[Copy, Path | None]]


def survey(repository: Path, copies: list[Copy]) -> tuple[Found, list[str]]:
    """Extend `copies` by the releases' runs and their kin. Returns their paths, and any damage."""
    damage = _add_published(repository, copies)
    found = [(copy, copy.find(repository)) for copy in copies]
    looked: set[Path] = set()
    # Each run that is added may lead to more.
    for copy, folder in found:
        if copy.kind == RUN and folder is not None and folder not in looked:
            looked.add(folder)
            _add_parent(repository, folder, found)
    while _add_neighbours(repository, found):
        pass
    for copy, path in found:
        if path is not None:
            copy.host = copy.host or socket.gethostname()
            if copy.kind == RUN and copy.checksum is None:
                with suppress(OSError):
                    copy.checksum = checksum(path / RUN_FILE)
    copies[:] = [copy for copy, _ in found]
    return found, damage


def published_run(provenance: Path) -> Copy:
    content = read_json(provenance)
    try:
        return Copy(RUN, list(content["places"]), checksum=content["run_checksum"], published=True)
    except (KeyError, TypeError) as error:
        raise StorageError(f"{provenance} is damaged: {error!r}") from error


def find_run(repository: Path, run: Copy) -> Path | None:
    """Where it was at its export, or wherever the repository has come to know it since."""
    known = (copy for copy in read_copies(repository) if copy.checksum == run.checksum)
    return run.find(repository) or next(filter(None, (c.find(repository) for c in known)), None)


def _add_published(repository: Path, copies: list[Copy]) -> list[str]:
    damage = []
    for file in sorted(repository.glob(PROVENANCE_FILES)):
        try:
            run = published_run(file)
        except StorageError as error:
            damage.append(str(error))
            continue
        same = (c for c in copies if (c.checksum, c.places) == (run.checksum, run.places))
        if (known := next(same, None)) is None:
            copies.append(run)
        else:
            known.published = True
    return damage


def _add_parent(repository: Path, folder: Path, found: Found) -> None:
    if (recorded := _parent_of(folder)) is None:
        return
    # It may have been moved or copied together with another run.
    moved = [
        (path / os.path.relpath(recorded, copy.places[-1])).resolve()
        for copy, path in found
        if copy.kind == RUN and path is not None and path != Path(copy.places[-1])
    ]
    for parent in (*moved, recorded, folder.parent / recorded.name):
        if parent == folder:
            continue
        if any(path == parent for _, path in found):
            return
        if _continues(folder, parent):
            found.append((Copy.at(RUN, parent, repository), parent))
            return


def _add_neighbours(repository: Path, found: Found) -> bool:
    """Beside a known run may lie a copy of one, or a warm start from one that was not exported."""
    runs = [(copy, path) for copy, path in found if copy.kind == RUN]
    folders = {path for _, path in runs if path is not None}
    named: dict[Path | None, Path | None] = {Path(copy.places[-1]): path for copy, path in runs}
    named.update({folder: folder for folder in folders})
    checksums, before = {copy.checksum for copy, _ in runs} - {None}, len(found)
    for home in {(path or copy.paths(repository)[0]).parent for copy, path in runs}:
        for other in _folders_in(home) - folders:
            with suppress(OSError, StorageError, AttributeError):
                if (other / RUN_FILE).exists():
                    parent = named.get(_parent_of(other))
                    is_kin = checksum(other / RUN_FILE) in checksums or _continues(other, parent)
                else:
                    is_kin = read_json(other / UNFINISHED_FILE).get("warm_start") in checksums
                if is_kin:
                    found.append((Copy.at(RUN, other, repository), other))
                    folders.add(other)
    return len(found) > before


def _folders_in(home: Path) -> set[Path]:
    try:
        return {Path(entry).resolve() for entry in os.scandir(home) if entry.is_dir()}
    except OSError:
        return set()


def _parent_of(folder: Path) -> Path | None:
    try:
        return Path(read_json(folder / RUN_FILE)["data"]["warm_start"]["run"])
    except (StorageError, KeyError, TypeError):
        return None


def _continues(child: Path, parent: Path | None) -> bool:
    """A click run has its parent's id. A recommender's starts its items with the parent's."""
    if parent is None or parent == child:
        return False
    try:
        if ancestors := read_json(child / RUN_FILE).get("ancestors"):
            return bool(read_json(parent / RUN_FILE).get("id") == ancestors[0])
        items = read_json(parent / IDS_FILE)
        return bool(read_json(child / IDS_FILE)[: len(items)] == items)
    except StorageError as error:
        return isinstance(error.__cause__, PermissionError)
