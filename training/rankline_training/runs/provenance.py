"""What a release records of its run, for the promotion gate and for the next warm start."""

from __future__ import annotations

import math
import os
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path

from rankline_contract.base.files import checksum, read_versioned_json, write_json
from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import CLICK, MANIFEST_FILE
from rankline_releases.copies.registry import RUN, Copy
from rankline_releases.copies.survey import PROVENANCE_FILE, find_run
from rankline_releases.files.runs import RUN_FILE

from .record import RunRecord, served_row

FORMAT_VERSION = 1
# The spread of fewer cases says little of the error.
LEAST_CASES = 30


@dataclass(frozen=True)
class OwnTest:
    """A run's test, taken before it learned from those events."""

    score: float
    """NDCG@10, or a click model's AUC."""
    error: float
    """The standard error of the score."""
    trivial: float
    """The score of the most popular items, or of guessing."""
    conditions: str
    """Scores compare closely only under the same."""


@dataclass(frozen=True)
class Provenance:
    places: list[str]
    """The run's folder, from the repository and absolute, as either of the two may move."""
    run_checksum: str
    warm: bool
    read: int
    """The events or rows in the input, which for a warm start is only part of what it knows."""
    volume: dict[str, int]
    """Of all that the run knows, by what is counted."""
    newest: int | None
    test: OwnTest | None
    new: int | None = None
    """How many events were new to a recommender's warm start."""

    @classmethod
    def of(cls, folder: Path, record: RunRecord, repository: Path) -> Provenance:
        places = [os.path.relpath(folder.resolve(), repository.resolve()), str(folder.resolve())]
        identity = places, checksum(folder / RUN_FILE)
        data = record.data
        if record.kind == CLICK:
            rows, warm = sum(data.rows.values()), bool(record.ancestors)
            volume = {} if warm else {"rows": rows}
            return cls(*identity, warm, rows, volume, None, _click_test(record))
        start, volume = data.warm_start, {"events": data.events, "users": data.users}
        read, new = (start.events, start.new) if start else (data.events, None)
        return cls(*identity, bool(start), read, volume, data.newest, _test(record), new)

    @classmethod
    def read_from(cls, folder: Path, name: str = PROVENANCE_FILE) -> Provenance | None:
        """None for a release from before they were recorded."""
        path = folder / name
        if not path.exists():
            return None
        content = read_versioned_json(path, FORMAT_VERSION)
        del content["format_version"]
        try:
            test = content.pop("test")
            return cls(**content, test=test and OwnTest(**test))
        except (KeyError, TypeError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error

    def write_to(self, folder: Path, name: str = PROVENANCE_FILE) -> None:
        write_json(folder / name, {"format_version": FORMAT_VERSION, **asdict(self)})


def live_run(repository: Path) -> Path | None:
    """The run behind the live release. None if `repository` is not one."""
    if (repository / RUN_FILE).exists():
        return None
    if not repository.exists():
        raise StorageError(
            f"--warm-start takes a run or a repository, and there is no {repository}."
        )
    advice = "Give --warm-start the run's folder, or train without it."
    if (live := read_live(repository)) is None:
        if any(repository.glob(f"*/*/{MANIFEST_FILE}")):
            raise StorageError(f"{repository} has no live release. {advice}")
        return None
    found = Provenance.read_from(repository / live.entry_model / str(live.number))
    if found is None:
        raise StorageError(f"Release {live.number} does not record its run. {advice}")
    if folder := find_run(repository, Copy(RUN, found.places, checksum=found.run_checksum)):
        return folder
    raise StorageError(
        f"The run of release {live.number} is no longer in {found.places[-1]}. {advice}"
    )


def _test(record: RunRecord) -> OwnTest | None:
    evaluation = record.evaluation
    if not evaluation["users"]:
        return None
    scores = {name: figures["ndcg@10"] for name, figures in evaluation["metrics"].items()}
    score = scores[served_row(evaluation)]
    users, settings = evaluation["users"], record.settings
    error = evaluation.get("standard_error", _widest_error(score, users))
    if users < LEAST_CASES:
        error = _widest_error(0.5, users)
    conditions = f"{evaluation['split']}, exclude_seen={settings['exclude_seen']}"
    if settings["gaps"] is None:
        conditions += ", no times"
    if (types := settings["event_types"]) and not all(types["targets"]):
        conditions += f", targets={sorted(compress(types['names'], types['targets']))}"
    return OwnTest(score, error, max(scores["popularity"], scores["recent-popularity"]), conditions)


def _click_test(record: RunRecord) -> OwnTest:
    evaluation = record.evaluation
    figures = next(iter(evaluation["metrics"].values()))
    score, rate = figures["auc"], 0.5 if "rmse" in figures else evaluation["click_rate"]
    return OwnTest(score, _widest_error(score, evaluation["rows"] * min(rate, 1 - rate)), 0.5, "")


def _widest_error(mean: float, count: float) -> float:
    """Of a mean of values between 0 and 1. For an AUC, `count` is the rarer label's."""
    return math.sqrt(max(mean * (1 - mean), 0) / max(count, 1))
