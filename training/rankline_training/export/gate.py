"""The promotion gate: measures a staged release beside the live one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rankline_contract.errors import StorageError
from rankline_contract.history import NO_HISTORY, History, Snapshot
from rankline_contract.pipeline import drive
from rankline_contract.release import CLICK, Release
from rankline_contract.rules import ItemChange

from ..dataset import Dataset
from ..metrics import ndcg_of_each
from ..run_log import RunLog
from ..split import Case
from . import findings as rules
from .artifacts import open_artifact
from .findings import Finding
from .provenance import Provenance

_MOST_CASES, _VARIETY_CASES, _AGREEMENT_USERS = 5_000, 300, 1_000
_LEAST_SHARED_EVENTS = 100
_CASES_AT_ONCE = 512
# With this share of the test's cases among the live release's events, the two tests are alike.
_MOSTLY = 0.8


def compare_click_models(live: Release, now: Provenance) -> list[Finding]:
    before = _provenance(live)
    found = list(rules.volume(before, now))
    if before.test and now.test:
        found.append(rules.own_tests("AUC", before.test, now.test, True, floor=0.5))
    return found


def compare(live: Release, now: Provenance, new: Release, log: RunLog) -> list[Finding]:
    """The last three describe the staged recommender."""
    before = _provenance(live)
    found = list(rules.volume(before, now))
    offered = live.pipeline.catalogue.offered, new.pipeline.catalogue.offered
    advice = "Are the log and the item file complete?"
    found.append(rules.counted("Recommendable items", *offered, rules.CATALOGUE, advice))
    if before.run_checksum == now.run_checksum:
        return found
    trial = _Trial(live, new, log, before.newest)
    found += trial.findings()
    if before.test and now.test:
        alike = not now.warm and len(trial.unseen) <= (1 - _MOSTLY) * len(log.scores)
        found.append(rules.own_tests("NDCG@10", before.test, now.test, alike))
    return found


def _provenance(release: Release) -> Provenance:
    folder = release.repository / release.manifest.entry_model / release.name
    if (recorded := Provenance.read_from(folder)) is not None:
        return recorded
    if release.kind == CLICK:
        return Provenance([], "", False, 0, {}, None, None)
    snapshot = release.open_snapshot()
    times = snapshot.arrays.get("times", ())
    volume = {"events": len(snapshot.arrays["items"]), "users": len(snapshot)}
    return Provenance([], "", False, 0, volume, int(np.max(times)) if len(times) else None, None)


class _Trial:
    """Puts the new run's test requests to both releases."""

    def __init__(self, live: Release, new: Release, log: RunLog, newest: int | None) -> None:
        self.live, self.new, self.log, self.newest = live, new, log, newest
        self.snapshot = live.open_snapshot()
        catalogue = live.pipeline.catalogue
        self.to_live = catalogue.look_up(log.data.item_ids)[0]
        self.unseen = np.array([r for r in range(len(log.scores)) if self._is_unseen(r)], np.int64)
        # Neither is to gain from items that can no longer be recommended.
        offered = new.pipeline.catalogue
        gone = (offered.ids[item] for item in (~offered.available).nonzero()[0].tolist())
        catalogue.apply_changes(ItemChange(item_id, None, False) for item_id in gone)

    def findings(self) -> Iterator[Finding]:
        if (share := _shared_events(self.snapshot, self.log.data, self.to_live)) is not None:
            yield rules.agreement(share)
        test, data = self.log.test, self.log.data
        newest_first = (-data.clock[test.target_starts[self.unseen]]).argsort(kind="stable")
        measured = self.unseen[newest_first[:_MOST_CASES]]
        others = np.setdiff1d(np.arange(len(test.users)), measured)
        rows = np.append(measured, others[: max(_VARIETY_CASES - len(measured), 0)])
        if not len(rows):
            return
        cases = test.only(rows).cases_in_order(data)
        lists = self._live_lists(cases, test.users[rows]), _lists(self.new, cases, self.new)
        shown = _distinct(lists[0]), _distinct(lists[1])
        name = f"Distinct items in {len(rows):,} top-ten lists"
        yield rules.counted(name, *shown, rules.VARIETY, "Most users would see the same items.")
        if len(measured):
            targets = [case.targets for case in cases[: len(measured)]]
            before, exported = (ndcg_of_each(each[: len(measured)], targets) for each in lists)
            # The exported models have since learned these events, so they can only testify against.
            now = min(self.log.scores[measured], exported, key=np.mean)
            yield rules.paired_quality(f"NDCG@10 on {len(now):,} users' newest events", before, now)

    def _is_unseen(self, row: int) -> bool:
        data, test = self.log.data, self.log.test
        user, start = test.users[row], test.target_starts[row]
        known = self._known_to_live(user)
        if data.times is None or (len(known.items) and known.times is None):
            if data.anonymous[user]:
                return False
            item = self.to_live[data.items[start]]
            earlier = data.items[data.offsets[user] : start] == data.items[start]
            return bool((known.items == item).sum() <= earlier.sum())
        if known.times is not None:
            return not len(known.times) or bool(known.times[-1] < data.times[start])
        # A session or an erased user is missing from the snapshot even if it was learned from.
        return self.newest is not None and bool(self.newest < data.times[start])

    def _known_to_live(self, user: int) -> History:
        data = self.log.data
        return NO_HISTORY if data.anonymous[user] else self.snapshot.find(data.user_ids[user])

    def _live_lists(self, cases: Sequence[Case], users: np.ndarray) -> list[np.ndarray]:
        """It is given the same histories, as the gateway would have from its store."""
        own, theirs = self.log.data.event_types, self.live.pipeline.settings.event_types
        names = theirs.names if theirs else []
        codes = np.array([names.index(n) if n in names else -1 for n in own.names] if own else [])
        asked = []
        for case, user in zip(cases, users.tolist(), strict=True):
            past = case.query.history
            items = self.to_live[past.items]
            types = codes[past.types] if theirs and past.types is not None else None
            kept = items >= 0 if types is None else (items >= 0) & (types >= 0)
            history = History(
                items[kept],
                None if past.times is None else past.times[kept],
                None if types is None else types[kept].astype(np.uint8),
                self._known_to_live(user).user_attributes,
            )
            asked.append(case.asking(history=history))
        try:
            return _lists(self.live, asked, self.new)
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            raise StorageError(f"Release {self.live.name} fails when it is run: {error}") from error


def _lists(release: Release, cases: Sequence[Case], new: Release) -> list[np.ndarray]:
    """The top ten as items of the `new` release, whose rule on seen items applies to both."""
    models = {
        stage: open_artifact(stage, release.model_file(stage))
        for stage in release.manifest.tensor_models
    }
    exclude_seen = new.pipeline.settings.exclude_seen
    queries = [replace(case.query, exclude_seen=exclude_seen) for case in cases]
    lists = []
    for start in range(0, len(queries), _CASES_AT_ONCE):
        steps = release.pipeline.recommend(queries[start : start + _CASES_AT_ONCE])
        answers = drive(steps, lambda stage, inputs: models[stage](inputs))
        lists += [new.pipeline.catalogue.look_up(answer.item_ids)[0] for answer in answers]
    return lists


def _distinct(lists: Sequence[np.ndarray]) -> int:
    return len(np.unique(np.concatenate(lists)))


def _shared_events(snapshot: Snapshot, data: Dataset, to_live: np.ndarray) -> float | None:
    """The share of the live release's events that `data` has too. None without enough overlap."""
    span = None if data.times is None else (data.times.min(), data.times.max())
    users = np.random.default_rng(0).permutation((~data.anonymous).nonzero()[0])
    shared = total = 0
    for user in users[:_AGREEMENT_USERS].tolist():
        known = snapshot.find(data.user_ids[user])
        items = known.items
        if span is not None and known.times is not None:
            items = items[(span[0] <= known.times) & (known.times <= span[1])]
        logged = to_live[data.items[data.offsets[user] : data.offsets[user + 1]]]
        shared, total = shared + int(np.isin(items, logged).sum()), total + len(items)
    return shared / total if total >= _LEAST_SHARED_EVENTS else None
