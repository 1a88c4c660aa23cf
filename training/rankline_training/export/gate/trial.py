"""Puts a run's test requests to its staged release, and to a published one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankline_contract.base.tensor_calls import drive
from rankline_contract.catalogue.conditions import ItemChange
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.event_types import UNTYPED
from rankline_contract.recommender.history import NO_HISTORY, History
from rankline_training.recommender.data.run_events import RunLog
from rankline_training.recommender.data.split import Case
from rankline_training.recommender.evaluation.metrics import ndcg_of_each
from rankline_training.runs.artifacts import open_artifact

from .findings import VOLUME, Answers
from .rival import Rival

_MOST_CASES, _VARIETY_CASES, _AGREEMENT_USERS = 5_000, 300, 1_000
_LEAST_SHARED_EVENTS = 100
_CASES_AT_ONCE = 512


class Trial:
    def __init__(self, new: Release, log: RunLog) -> None:
        self.new, self.log = new, log
        self._new_lists: dict[int, np.ndarray] = {}
        self._unseen: dict[int, np.ndarray] = {}

    def shared_events(self, rival: Rival) -> float | None:
        """The share of the rival's events that the log has too. None without enough overlap."""
        data = self.log.data
        if rival.snapshot is None or rival.catalogue is None or not len(data.items):
            return None
        theirs = rival.catalogue.look_up(data.item_ids)[0]
        span = None if data.times is None else (data.times.min(), data.times.max())
        users = np.random.default_rng(0).permutation((~data.anonymous).nonzero()[0])
        shared = total = 0
        for user in users[:_AGREEMENT_USERS].tolist():
            known = rival.snapshot.find(data.user_ids[user])
            items = known.items
            if span is not None and known.times is not None:
                items = items[(span[0] <= known.times) & (known.times <= span[1])]
            logged = theirs[data.items[data.offsets[user] : data.offsets[user + 1]]]
            shared, total = shared + int(np.isin(items, logged).sum()), total + len(items)
        return shared / total if total >= _LEAST_SHARED_EVENTS else None

    def unseen(self, rival: Rival) -> np.ndarray:
        """The test's cases that the rival cannot have learned."""
        if rival.number not in self._unseen:
            by_time = self.log.data.times is not None
            if rival.snapshot is not None and "times" not in rival.snapshot.arrays:
                by_time = False
            rows = self._later(rival) if by_time else self._unknown(rival)
            self._unseen[rival.number] = np.array(rows, np.int64)
        return self._unseen[rival.number]

    def against(self, rival: Rival) -> Answers | None:
        """None if the rival cannot be run, or the test is empty."""
        test, data = self.log.test, self.log.data
        if rival.release is None or not len(test.users):
            return None
        unseen = self.unseen(rival)
        newest_first = (-data.clock[test.target_starts[unseen]]).argsort(kind="stable")
        measured = unseen[newest_first[:_MOST_CASES]]
        others = np.setdiff1d(np.arange(len(test.users)), measured)
        rows = np.append(measured, others[: max(_VARIETY_CASES - len(measured), 0)])
        cases = test.only(rows).cases_in_order(data)
        asked = self._as_asked_of(rival, rival.release, cases, test.users[rows])
        try:
            theirs = self._lists(rival.release, asked)
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            rival.faults.append(f"Release {rival.number} fails when it is run: {error}")
            rival.release = None
            return None
        ours = self._own_lists(rows.tolist(), cases)
        targets = [case.targets for case in cases[: len(measured)]]
        before, now = (ndcg_of_each(each[: len(measured)], targets) for each in (theirs, ours))
        chosen = np.bincount(np.concatenate([np.zeros(0, np.int64), *targets]))
        return Answers(
            lists=len(rows),
            distinct=(len(np.unique(np.concatenate(theirs))), len(np.unique(np.concatenate(ours)))),
            live=before,
            # The exported models have since learned these events, so they can only testify against.
            new=min(self.log.scores[measured], now, key=np.sum),
            commonest=chosen.max(initial=0) / max(chosen.sum(), 1),
        )

    def _later(self, rival: Rival) -> list[int]:
        data, test, rows = self.log.data, self.log.test, []
        assert data.times is not None
        newest = rival.trail[-1].newest if rival.trail else None
        for row, user in enumerate(test.users.tolist()):
            times = self._known_to(rival, user).times
            # A session or an erased user is missing from the histories even if it was learned from.
            end = times[-1] if times is not None and len(times) else newest
            if end is not None and end < data.times[test.target_starts[row]]:
                rows.append(row)
        return rows

    def _unknown(self, rival: Rival) -> list[int]:
        """Without times, an event is new if the user's known history has fewer of its item."""
        data, test, rows = self.log.data, self.log.test, []
        if rival.snapshot is None or rival.catalogue is None:
            return []
        theirs = rival.catalogue.look_up(data.item_ids)[0]
        digests = rival.snapshot.arrays["digests"], self.new.open_snapshot().arrays["digests"]
        # Where the rival's users are missing, strangers may be the same people under other ids.
        renamed = np.isin(*digests).sum() < (1 - VOLUME) * len(rival.snapshot)
        for row, user in enumerate(test.users.tolist()):
            known = self._known_to(rival, user).items
            if data.anonymous[user] or (renamed and not len(known)):
                continue
            start = test.target_starts[row]
            earlier = data.items[data.offsets[user] : start] == data.items[start]
            if (known == theirs[data.items[start]]).sum() <= earlier.sum():
                rows.append(row)
        return rows

    def _known_to(self, rival: Rival, user: int) -> History:
        data = self.log.data
        if rival.snapshot is None or data.anonymous[user]:
            return NO_HISTORY
        return rival.snapshot.find(data.user_ids[user])

    def _as_asked_of(
        self, rival: Rival, release: Release, cases: Sequence[Case], users: np.ndarray
    ) -> list[Case]:
        """It is given the same histories, as the gateway would have from its store."""
        catalogue, offered = release.pipeline.catalogue, self.new.pipeline.catalogue
        # Neither is to gain from items that can no longer be recommended.
        gone = (offered.ids[item] for item in (~offered.available).nonzero()[0].tolist())
        catalogue.apply_changes(ItemChange(item_id, None, False) for item_id in gone)
        theirs, codes = catalogue.look_up(self.log.data.item_ids)[0], self._type_codes(release)
        is_typed, asked = release.pipeline.settings.event_types is not None, []
        for case, user in zip(cases, users.tolist(), strict=True):
            past = case.query.history
            items, types = theirs[past.items], None if past.types is None else codes[past.types]
            kept = items >= 0 if types is None else (items >= 0) & (types >= 0)
            disliked = theirs[past.disliked]
            history = History(
                items[kept],
                None if past.times is None else past.times[kept],
                types[kept].astype(np.uint8) if is_typed and types is not None else None,
                self._known_to(rival, user).user_attributes,
                disliked=disliked[disliked >= 0],
            )
            asked.append(case.asking(history=history))
        return asked

    def _type_codes(self, release: Release) -> np.ndarray:
        """The release's code for each of the log's event types, or -1 if it would not read one."""
        own, theirs = self.log.data.event_types, release.pipeline.settings.event_types
        if own is None:
            return np.empty(0, np.int64)
        if theirs is None:
            return np.where(own.targets, 0, -1)
        codes = {UNTYPED: 0} | {name: code for code, name in enumerate(theirs.names)}
        return np.array([codes.get(name, -1) for name in own.names])

    def _own_lists(self, rows: list[int], cases: Sequence[Case]) -> list[np.ndarray]:
        fresh = {r: case for r, case in zip(rows, cases, strict=True) if r not in self._new_lists}
        if fresh:
            self._new_lists |= zip(fresh, self._lists(self.new, [*fresh.values()]), strict=True)
        return [self._new_lists[row] for row in rows]

    def _lists(self, release: Release, cases: Sequence[Case]) -> list[np.ndarray]:
        """The top ten as items of the new release, whose rule on seen items applies to both."""
        models = {
            stage: open_artifact(stage, release.model_file(stage))
            for stage in release.manifest.tensor_models
        }
        new = self.new.pipeline
        queries = [replace(case.query, exclude_seen=new.settings.exclude_seen) for case in cases]
        # A click model serves another goal than the next item, and has a test of its own.
        first, lists = getattr(release.pipeline, "first", release.pipeline), []
        for start in range(0, len(queries), _CASES_AT_ONCE):
            steps = first.recommend(queries[start : start + _CASES_AT_ONCE])
            answers = drive(steps, lambda stage, inputs: models[stage](inputs))
            lists += [new.catalogue.look_up(answer.item_ids)[0] for answer in answers]
        return lists
