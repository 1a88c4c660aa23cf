"""What a worker keeps for each release that it serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rankline_contract.base.tensor_calls import Steps
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import RECOMMENDER, Release
from rankline_contract.recommender.query import Answer, Query

from ..engines.batcher import Batcher, Pacing
from ..store.changes import Changes
from ..telemetry.metrics import Meter
from .queries import QueryMaker


class Served:
    """It is made off the event loop. A click release has only the batcher `score`."""

    def __init__(self, release: Release, pacing: Pacing, meter: Meter, changes: Changes) -> None:
        self.release, self.engine, self.meter = release, pacing.engine, meter
        self.name, self.kind = release.name, release.kind
        self.observe_parsing, self.observe_store = meter.stage("parse"), meter.stage("store")
        self._changes = changes
        self.changes_applied = 0
        engine = self.engine

        def on_engine(operation: Callable[[Sequence[Any]], Steps[Any]]) -> Batcher:
            return Batcher(lambda jobs: engine.run(operation(jobs)), pacing)

        if self.kind != RECOMMENDER:
            self.batchers = {"score": on_engine(release.scorer.score)}
            return
        pipeline = release.pipeline

        async def similar(jobs: list[tuple[str, Query]]) -> list[Answer | None]:
            return [pipeline.similar(*job) for job in jobs]

        operations = pipeline.recommend, pipeline.retrieve, pipeline.rank
        self.batchers = {operation.__name__: on_engine(operation) for operation in operations}
        self.batchers["similar"] = Batcher(similar, pacing)
        self.catalogue = pipeline.catalogue
        self.queries = QueryMaker(release, changes)
        self.apply_changes()

    def apply_changes(self) -> None:
        if self.kind != RECOMMENDER:
            return
        self.queries.refresh()
        if self.changes_applied != self._changes.serial:
            serial, changes = self._changes.items_after(self.changes_applied)
            self.catalogue.apply_changes(changes)
            self.changes_applied = serial

    def reopen_snapshot(self) -> None:
        """The system keeps a replaced file, erased users and all, while a process maps it."""
        if self.kind == RECOMMENDER:
            with suppress(StorageError):
                self.queries.snapshot = self.release.open_snapshot()
