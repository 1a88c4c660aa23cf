"""Decides whether a release that was just built goes live, and says why."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rankline_contract.errors import NotPromotedError, StorageError
from rankline_contract.manifest.live import LIVE, read_live
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.baselines import BASELINES
from rankline_contract.recommender.history import read_erased
from rankline_releases.copies.survey import RANKER_PROVENANCE_FILE
from rankline_releases.repository import Repository
from rankline_releases.triton_config import CONFIG_FILE
from rankline_releases.verdict import Finding, Verdict, was_refused
from rankline_training.recommender.run import Run
from rankline_training.runs.provenance import Provenance

from .compare import compare
from .figures import ITEMS, Figures, end_of, size_of, write_trail
from .findings import ranker_tests
from .rival import Rival
from .trial import Trial


def judge(
    repository: Repository,
    staged: Repository,
    number: int,
    run: Run | None,
    variant: str | None,
    say: Callable[[str], None],
) -> list[str]:
    """Compare the staged release with the one that it would replace, and return its clear falls."""
    folder = staged.folder(number)
    recorded = Provenance.read_from(folder)
    assert recorded is not None
    now, trial, erased = replace(Figures.of(number, recorded), alike=True), None, {}
    # A click model's record is enough, and a delta cannot be opened apart from its base.
    if run is not None:
        trial = Trial(Release(staged.root, staged.entry_model, number, check=False), run.log())
        now = _measured(now, run, trial)
        erased = dict(sorted([*read_erased(repository.root).items(), *trial.log.erased.items()]))
    if not (numbers := _rivals(repository, variant)):
        write_trail(folder, [now])
        return []

    rivals: dict[int, Rival] = {}

    def rival(wanted: int) -> Rival:
        return rivals.setdefault(wanted, Rival(repository, wanted, erased, now))

    before = rival(numbers[0]).provenance
    is_same_run = before is not None and before.run_checksum == recorded.run_checksum
    findings, trail = compare(rival, numbers, now, None if is_same_run else trial)
    findings += _rankers(repository.folder(numbers[0]), folder)
    if variant is not None and run is not None and run.record.recipe.get("serve") in BASELINES:
        # A control is meant to be worse.
        findings = [replace(finding, fall=None) for finding in findings]
    write_trail(folder, trail)
    faults = dict.fromkeys(fault for each in rivals.values() for fault in each.faults)
    verdict = Verdict(numbers[0], findings, list(faults))
    say(verdict.write(folder))
    return verdict.falls


def _rankers(live: Path, new: Path) -> list[Finding]:
    """Each is tested on what an earlier one chose to show, so only a collapse counts."""
    with suppress(StorageError):
        before, now = (Provenance.read_from(each, RANKER_PROVENANCE_FILE) for each in (live, new))
        if before and before.test and now and now.test:
            return [ranker_tests(before.test, now.test)]
    return []


def _measured(now: Figures, run: Run, trial: Trial) -> Figures:
    """From the run's files, which erasures may have reached since it was trained."""
    data = trial.log.data
    counts = {"events": len(data.items), "users": len(data.user_ids)}
    counts[ITEMS] = trial.new.pipeline.catalogue.offered
    return replace(now, counts=counts, served=size_of(run.snapshot()), newest=end_of(data.times))


def _rivals(repository: Repository, variant: str | None) -> list[int]:
    """The release that the new one would replace, and then those that may stand in for it."""
    with suppress(StorageError):
        if (live := read_live(repository.root)) is not None:
            served = live.numbers.get(variant or LIVE, live.number), live.number
            return list(dict.fromkeys([*served, *reversed(live.earlier)]))
    # live.json is lost, or nothing was ever promoted, which is what writes the config.
    if not (repository.root / repository.entry_model / CONFIG_FILE).exists():
        return []
    return sorted(repository.numbers(), key=lambda n: (was_refused(repository.folder(n)), -n))


def promote(repository: Repository, number: int, variant: str | None, falls: list[str]) -> None:
    by_hand = f"releases promote {number}"
    if variant is not None:
        by_hand = f"variants set {variant} --release {number}"
    if falls:
        advice = f"If that is expected, run `rankline {by_hand}`, or export with --force."
        raise NotPromotedError(number, falls, advice)
    if not repository.advance(number, variant):
        advice = f"Run `rankline {by_hand}`, or `rankline releases resume` for later exports."
        raise NotPromotedError(number, ["A rollback has pinned the live release."], advice)
