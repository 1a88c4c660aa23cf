"""Clears every copy that a repository knows of, and records that, so that it is done once.

A gateway runs this module as a process of its own, which takes none of a worker's time or memory.
"""

from __future__ import annotations

import hashlib
import json
import socket
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rankline_contract.base.files import flocked
from rankline_contract.base.times import CLOCK_SKEW_SECONDS
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import Erased

from ..copies.registry import (
    COPIES_FILE,
    DUMP,
    IMPRESSION_ROWS,
    IMPRESSIONS,
    LABELS,
    PREDICTIONS,
    RUN,
    WRITING_LOCK_FILE,
    Copy,
    changing_copies,
    forms_of,
    read_copies,
    scratch_of,
)
from ..copies.survey import PROVENANCE_FILES, survey
from ..files.runs import PERSONAL_FILES, RUN_FILE, tighten_run
from ..files.watching import stamp
from .impressions import erase_from_log
from .runs import erase_from_run
from .tables import erase_from_dump, erase_from_predictions, erase_from_rows

_FOR_EVER = 2**62
_NEVER_CLEARED: list[Any] = [_FOR_EVER, None, {}]


@dataclass
class Plan:
    due: list[tuple[Copy, Path]]
    pending: list[str]
    """What no work here can clear."""
    watched: list[Path]
    """The plan holds for as long as these do not change."""
    copies: list[Copy]


def plan(repository: Path, erased: Erased, own_log: Path | None = None) -> Plan:
    """`own_log` is cleared even where the repository cannot record it."""
    watched = [repository / COPIES_FILE, *repository.glob(PROVENANCE_FILES)]
    result = Plan([], [], watched, read_copies(repository))
    if own_log is not None:
        own = Copy.at(IMPRESSIONS, own_log, repository)
        if all(_key(copy) != _key(own) for copy in result.copies):
            result.copies.append(own)
    found, result.pending = survey(repository, result.copies)
    tombstones = _as_array(erased)
    for copy, path in found:
        horizon, of_erased, of_files = copy.cleared or _NEVER_CLEARED
        is_cleared = of_erased == _fingerprint(tombstones, horizon)
        if path is not None:
            watched += _files(copy, path)
            if not is_cleared or of_files.get(socket.gethostname()) != stamp(_files(copy, path)):
                result.due.append((copy, path))
        elif not is_cleared and not copy.is_gone(repository):
            result.pending.append(
                f"The {copy.kind} {copy.places[-1]} is not on this machine. Run `rankline erase "
                "--repository` where it is, or with --forget if it has been deleted."
            )
        if copy.kind != IMPRESSIONS:
            watched += [
                each.parent if copy.kind == RUN else each for each in copy.paths(repository)
            ]
    return result


def tighten_runs(repository: Path) -> None:
    for copy, path in survey(repository, read_copies(repository))[0]:
        if path is not None and copy.kind == RUN:
            tighten_run(path)


def clear(repository: Path, erased: Erased, own_log: Path | None = None) -> list[str]:
    """Returns what is pending."""
    with flocked(repository):
        work, tombstones = plan(repository, erased, own_log), _as_array(erased)
        for copy, path in work.due:
            try:
                with ExitStack() as held:
                    if copy.kind not in (RUN, IMPRESSIONS):
                        held.enter_context(flocked(repository / WRITING_LOCK_FILE, wait=False))
                    _erase(copy, path, erased)
                    copy.cleared = _mark(copy, path, tombstones)
            except Exception as error:  # Whatever is wrong with one, the others are cleared.
                work.pending.append(_reason(copy, path, error))
        # Without the record, the work is only done again.
        with suppress(OSError), changing_copies(repository) as recorded:
            _merge(recorded, work.copies)
    return work.pending


def clear_each(copies: Iterable[tuple[Copy, Path]], erased: Erased) -> list[str]:
    """For copies that belong to no repository here."""
    pending = []
    for copy, path in copies:
        try:
            _erase(copy, path, erased)
        except Exception as error:
            pending.append(_reason(copy, path, error))
    return pending


def _erase(copy: Copy, path: Path, erased: Erased) -> None:
    if copy.kind == RUN:
        erase_from_run(path, erased)
    elif copy.kind == DUMP:
        erase_from_dump(path, erased)
    elif copy.kind == PREDICTIONS:
        erase_from_predictions(path, erased, copy.started)
    elif copy.kind in (LABELS, IMPRESSION_ROWS):
        erase_from_rows(path, erased, copy.kind)
    else:
        erase_from_log(path, erased)


def _reason(copy: Copy, path: Path, error: Exception) -> str:
    if isinstance(error, BlockingIOError):
        cause = "A dump, `predict` or `label` is under way."
    else:
        cause = str(error) if isinstance(error, StorageError | OSError) else repr(error)
    return f"The {copy.kind} {path} is not cleared. {cause}"


def _files(copy: Copy, path: Path) -> list[Path]:
    """Those whose change may bring a user back. A log's writers leave erased users out."""
    if copy.kind == RUN:
        return [path, *(path / name for name in (RUN_FILE, *PERSONAL_FILES))]
    try:
        return [] if copy.kind == IMPRESSIONS else [path, *forms_of(path), *scratch_of(path)]
    except OSError:
        return [path]


def _mark(copy: Copy, path: Path, tombstones: np.ndarray) -> list[Any]:
    """A file has no event past its horizon, so erasing its users once more asks nothing of it."""
    files = _files(copy, path)
    dated = [path / RUN_FILE] if copy.kind == RUN else files
    written = [int(file.stat().st_mtime) + 1 for file in dated if file.is_file()]
    horizon = max(written) + CLOCK_SKEW_SECONDS if written else _FOR_EVER
    of_erased = _fingerprint(tombstones, horizon)
    # Replicas may each have a file of their own at one path.
    others = copy.cleared[2] if copy.cleared and copy.cleared[1] == of_erased else {}
    return [horizon, of_erased, others | {socket.gethostname(): stamp(files)}]


def _as_array(erased: Erased) -> np.ndarray:
    pairs = np.array(list(erased.items()), np.int64).reshape(-1, 2)
    return pairs[pairs[:, 0].argsort()]


def _fingerprint(tombstones: np.ndarray, horizon: int) -> str:
    content = tombstones[:, 0].tobytes() + tombstones[:, 1].clip(max=horizon).tobytes()
    return hashlib.sha256(content).hexdigest()


def _key(copy: Copy) -> tuple[Any, ...]:
    return copy.kind, copy.checksum, *copy.places


def _merge(recorded: list[Copy], seen: list[Copy]) -> None:
    """Others may have registered copies meanwhile."""
    by_key = {_key(copy): copy for copy in recorded}
    for copy in seen:
        if known := by_key.get(_key(copy)) or by_key.get((copy.kind, None, *copy.places)):
            known.cleared, known.checksum, known.host = copy.cleared, copy.checksum, copy.host
        else:
            recorded.append(copy)


if __name__ == "__main__":
    given, log, pairs = json.load(sys.stdin)
    print(json.dumps(clear(Path(given), dict(pairs), log and Path(log))))
