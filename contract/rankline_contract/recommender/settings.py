"""The choices made in training that the pipeline has to follow."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.tensor_calls import ENCODE, RANK, RETRIEVE
from .event_types import EventTypes
from .query import Query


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
    inputs: dict[str, list[str]]
    """The stages of the release, and the inputs of each one's model in order."""
    exclude_seen: bool
    user_attributes: int
    gaps: Gaps | None
    """None for a log without times."""
    baskets: bool
    """Whether events at one time are a single step in the user's history."""
    event_types: EventTypes | None
    features: int = 21
    """The ranker reads this many of the features, from the first."""
    trending: int = 0
    """Of the candidates, how many are chosen for trending."""
    baseline: str | None = None
    """The one that answers in place of the models."""

    @property
    def has_ranker(self) -> bool:
        return RANK in self.inputs

    @property
    def first_stage(self) -> str:
        return ENCODE if ENCODE in self.inputs else RETRIEVE

    def excludes_seen(self, query: Query) -> bool:
        return self.exclude_seen if query.exclude_seen is None else query.exclude_seen

    def moment(self, query: Query) -> int | None:
        """For popularity. A log without times has only its latest."""
        return query.time if self.gaps else None

    @classmethod
    def from_json(cls, content: dict) -> Settings:
        parts = {"gaps": Gaps, "event_types": EventTypes}
        nested = {name: content[name] and part(**content[name]) for name, part in parts.items()}
        return cls(**{**content, **nested})
