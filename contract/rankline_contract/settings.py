"""The choices made in training that the pipeline has to follow."""

from __future__ import annotations

from dataclasses import dataclass

# Rows in one call to a tensor model, and so every model's `max_batch_size`.
MAX_BATCH = 64


@dataclass(frozen=True)
class Gaps:
    """Seconds between a user's consecutive baskets, as seen in training."""

    shortest: int
    typical: int
    longest: int


@dataclass(frozen=True)
class Settings:
    max_length: int
    """The encoder reads this many of the latest events."""
    candidates: int
    """Items ranked for a request, and the width of one row of the ranker's input."""
    exclude_seen: bool
    has_ranker: bool
    user_attributes: int
    gaps: Gaps | None
    """None for a log without times."""

    @classmethod
    def from_json(cls, content: dict) -> Settings:
        gaps = content["gaps"]
        return cls(**{**content, "gaps": Gaps(**gaps) if gaps else None})
