"""A click release in this process, with the answers of the HTTP client."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from rankline_client.protocol.messages import Scores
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

    def score(self, rows: Iterable[Mapping[str, Any]]) -> Scores:
        """The probability of a click for each row of raw values."""
        encoded = Encoded(*self._scorer.schema.encode_rows(list(rows)))
        (scores,) = self._engine.run_now(self._scorer.score([encoded]))
        return Scores(tuple(scores.tolist()), self.release, uuid.uuid4().hex)
