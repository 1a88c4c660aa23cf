"""A click release in this process, with the answers of the HTTP client."""

from __future__ import annotations

import uuid
from itertools import chain
from typing import Any

from rankline_client.protocol.messages import Scores, is_data_frame
from rankline_contract.clicks.scoring import Encoded
from rankline_contract.manifest.release import Release
from rankline_server.engines.engine import LocalEngine


class ClickModel:
    """Made by `rankline.load`."""

    def __init__(self, release: Release) -> None:
        self.release = release.name
        self.columns = list(release.scorer.schema.columns)
        self._scorer = release.scorer
        self._engine = LocalEngine(release, threads=0)

    def score(self, rows: Any) -> Scores:
        """The probability of a click for each dict of raw values, or each row of a DataFrame."""
        schema = self._scorer.schema
        if is_data_frame(rows):
            from rankline_training.clicks.data import scoring_batches
            from rankline_training.reading import Columns
            from rankline_training.reading.report import ReadReport

            batches = scoring_batches(rows, schema, Columns(), ReadReport()) if len(rows) else ()
            parts = [Encoded(numbers, keys) for _, numbers, keys in batches]
        else:
            parts = [Encoded(*schema.encode_rows(list(rows)))]
        scores = (self._engine.run_now(self._scorer.score([part]))[0].tolist() for part in parts)
        return Scores(tuple(chain.from_iterable(scores)), self.release, uuid.uuid4().hex)
