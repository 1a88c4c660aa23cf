"""Removes the releases that nothing needs any more, and what interrupted work has left."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankline_contract.base.files import read_json, sync
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.live import LIVE, LIVE_FILE, Live
from rankline_contract.manifest.release import CLICK, MANIFEST_FILE, REQUESTS_FILE, Manifest
from rankline_contract.recommender.history import ERASED_FILE

from ..files.leases import is_leased
from ..files.repository import EXPORT_LOCK_FILE, tighten_repository
from ..repository import TAKEN_SUFFIX, Repository
from .runs import judge_runs, known_runs, remove_run

# What a killed `files.replacing` leaves. Whoever writes these files holds the repository's lock.
_SCRATCH = [
    f".{'[0-9a-f]' * 8}.{name}"
    for name in (LIVE_FILE, ERASED_FILE, REQUESTS_FILE, "*.history", "*.users")
]


@dataclass(frozen=True)
class Pruned:
    kept: dict[int, list[str]]
    """Why each stays."""
    removed: list[int]
    leftovers: list[Path]
    """Parts of no release."""
    freed_bytes: int
    runs: dict[Path, str | None] = field(default_factory=dict)
    """Why each run stays, or None if it goes."""


def prune(
    repository: Repository, keep: int, dry_run: bool = False, runs: Path | None = None
) -> Pruned:
    """Keep the newest `keep` releases, and each older one that is in use or may come to be.

    The spent runs in the folder `runs` go too.
    """
    if runs is not None and not runs.is_dir():
        raise ConfigError(f"--runs takes the folder of the nightly runs, and there is no {runs}.")
    if keep < 1:
        raise ConfigError("--keep takes 1 or more: the newest release always stays.")
    # Before the locks, whose files must not be left in a folder that is no repository.
    repository.live()
    # The slow deleting happens as the bin closes, when no rollback or erasure waits for it.
    with repository.locked(EXPORT_LOCK_FILE), ExitStack() as stack:
        abandoned = repository.scratch_folders()
        cleared = _size(abandoned)
        bin_ = None if dry_run else Path(stack.enter_context(repository.scratch()))
        with repository.locked():
            plan = _plan(repository, keep)
            known = known_runs(repository.root, record=not dry_run)
            fates = {} if runs is None else judge_runs(repository, plan.kept, known, runs)
            if bin_ is not None:
                _carry_out(plan, repository, bin_)
        spent = [folder for folder, reason in fates.items() if reason is None]
        cleared += _size(spent)
        for folder in () if dry_run else spent:
            remove_run(folder)
    leftovers = [*plan.leftovers, *abandoned]
    return replace(plan, leftovers=leftovers, freed_bytes=plan.freed_bytes + cleared, runs=fates)


def _plan(repository: Repository, keep: int) -> Pruned:
    numbers, parts = repository.numbers(), repository.parts()
    kept = _reasons_to_keep(repository, repository.live(), keep)
    removed = [number for number in numbers if number not in kept]
    leftovers = [path for path, number in parts.items() if number not in numbers]
    leftovers += [path for pattern in _SCRATCH for path in repository.root.glob(pattern)]
    gone = [path for path, number in parts.items() if number in removed]
    gone += [*map(repository.folder, removed), *leftovers]
    leftovers = [path for path in leftovers if path.suffix != TAKEN_SUFFIX]
    return Pruned(kept, removed, sorted(leftovers), _size(gone))


def _reasons_to_keep(repository: Repository, live: Live, keep: int) -> dict[int, list[str]]:
    numbers, reasons = repository.numbers(), defaultdict(list)
    if (live.entry_model, live.number) not in [(repository.entry_model, n) for n in numbers]:
        raise StorageError(
            f"The live release, {live.number}, is not in {repository.root}, so nothing was pruned. "
            "Choose another with `rankline releases promote`."
        )
    reasons[live.number].append(LIVE)
    for name, variant in live.variants.items():
        if variant.number in numbers:
            reasons[variant.number].append(f"variant {name}")
    if earlier := [number for number in live.earlier if number in numbers]:
        reasons[earlier[-1]].append("a rollback returns to it")
    for number in numbers:
        if number not in reasons and is_leased(repository.folder(number)):
            reasons[number].append("a running server uses it")
    for number in numbers[-keep:]:
        reasons[number].append("recent")
    # Newest first, since a release borrows only from older ones.
    for number in reversed(numbers):
        if number in reasons:
            for lender in lenders_of(repository, number).intersection(numbers):
                reasons[lender].append(f"release {number} needs it")
    return dict(sorted(reasons.items()))


def lenders_of(repository: Repository, number: int) -> set[int]:
    """The other releases whose files this one reads."""
    folder = repository.folder(number)
    try:
        manifest = Manifest.read(folder)
    except StorageError as error:
        # Only click models borrow today, but nothing is known of a newer format.
        if repository.kind != CLICK and not _is_readable(folder / MANIFEST_FILE):
            return set()
        raise StorageError(
            f"Nothing was pruned, since release {number} stays and may need others. {error}"
        ) from error
    lenders = set(getattr(manifest.settings, "table_releases", ()))
    lenders |= {repository.owner_of(Path(name)) for name in manifest.checksums}
    return {lender for lender in lenders if lender not in (None, number)}


def _carry_out(plan: Pruned, repository: Repository, bin_: Path) -> None:
    """Each step leaves whole releases and leftovers alone, and a later prune clears those."""
    highest, newest = repository.next_number() - 1, max(plan.kept)
    taken = repository.root / f"{repository.prefix}r{highest}{TAKEN_SUFFIX}"
    if highest > newest:
        taken.touch()
        sync(repository.root)
    repository.change(
        lambda live: replace(live, earlier=[n for n in live.earlier if n in plan.kept])
    )
    repository.follow_live()
    tighten_repository(repository.root)
    # A release exists while this folder does. Deltas go before their bases.
    for number in reversed(plan.removed):
        repository.folder(number).replace(bin_ / str(number))
    sync(repository.root / repository.entry_model)
    parts = [path for path, number in repository.parts().items() if number not in plan.kept]
    for path in {*parts, *plan.leftovers} - {taken}:
        if path.is_dir():
            # Whole, so that a Triton that polls never meets half a model.
            path.replace(bin_ / path.name)
        else:
            # At once: no erasure would find a history in the bin.
            path.unlink(missing_ok=True)
    sync(repository.root)


def _is_readable(path: Path) -> bool:
    with suppress(StorageError):
        return isinstance(read_json(path), dict)
    return False


def _size(paths: list[Path]) -> int:
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return sum(file.lstat().st_size for file in files if not file.is_dir())
