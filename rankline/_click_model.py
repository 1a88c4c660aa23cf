"""A click release in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from rankline_contract.release import Release
from rankline_contract.scoring import Encoded
from rankline_server.engines import LocalEngine


class ClickModel:
    """Made by `rankline.load`."""

    def __init__(self, release: Release) -> None:
        self.release = release.name
        self.columns = list(release.scorer.schema.columns)
        self._scorer = release.scorer
        self._engine = LocalEngine(release, threads=0)

    def score(self, rows: Iterable[Mapping[str, Any]]) -> list[float]:
        """The probability of a click for each row of raw values."""
        encoded = Encoded(*self._scorer.schema.encode_rows(list(rows)))
        return self._engine.run_now(self._scorer.score([encoded]))[0].tolist()
