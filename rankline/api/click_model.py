"""A click release in this process, with the answers of the HTTP client."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rankline_client.protocol.messages import Id, Scores, is_data_frame
from rankline_contract.clicks.rows import Encoded

from .in_process import InProcess

if TYPE_CHECKING:
    import polars as pl

    from rankline_training.reading import Columns, Source
    from rankline_training.reading.report import ReadReport


class ClickModel(InProcess):
    """Made by `rankline.load`."""

    @property
    def columns(self) -> list[str]:
        return list(self._release.scorer.readable.columns)

    @property
    def labels(self) -> list[str]:
        return list(self._release.scorer.schema.label_names)

    def score(
        self, rows: Any, *, context: Mapping[str, Any] | None = None, user_id: Id | None = None
    ) -> Scores:
        """The predictions for each dict of raw values, or each row of a DataFrame.

        `context` has the values that all rows share.
        """
        scorer = self._release.scorer
        if is_data_frame(rows) and len(rows):
            from rankline_training.clicks.data import scoring_batches

            shared = [*(context or ()), *([scorer.schema.user or ""] * (user_id is not None))]
            parts = [part for _, part in scoring_batches(rows, scorer.schema, shared=shared)]
        else:
            parts = [scorer.readable.encode_rows([] if is_data_frame(rows) else list(rows))]
        found = [self._predicted(scorer.in_context(part, context, user_id)) for part in parts]
        labels = dict(zip(self.labels, np.concatenate(found).T.tolist(), strict=True))
        return Scores(tuple(labels[self.labels[0]]), self.release, uuid.uuid4().hex, labels=labels)

    def batches(
        self, source: Source, columns: Columns, report: ReadReport
    ) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        """A file's rows as they were, and their predictions [rows, labels]."""
        from rankline_training.clicks.data import scoring_batches

        for frame, rows in scoring_batches(source, self._release.scorer.schema, columns, report):
            yield frame, self._predicted(rows)

    def _predicted(self, rows: Encoded) -> np.ndarray:
        self._follower.events([])
        return self._engine.run_now(self._release.scorer.score([rows]))[0]
