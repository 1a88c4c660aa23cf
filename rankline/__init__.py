"""From an interaction log to a live recommender.

>>> run = rankline.train("events.csv", out="runs/shop")
>>> rankline.export(run, "model_repository")
>>> rankline.load("model_repository").recommend("12347").ids
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankline_contract.errors import NotPromotedError, RanklineError

if TYPE_CHECKING:
    from rankline_client import AsyncClient, Client, Event, Recommendations
    from rankline_training.reading import Columns

    from .api.click_model import ClickModel
    from .api.erasure import erase
    from .api.functions import evaluate, export, load, train
    from .api.recommender import Recommender

__all__ = [
    "AsyncClient",
    "ClickModel",
    "Client",
    "Columns",
    "Event",
    "NotPromotedError",
    "RanklineError",
    "Recommendations",
    "Recommender",
    "erase",
    "evaluate",
    "export",
    "load",
    "train",
]

# Imported on first use, so that `rankline --help` answers at once.
_HOMES = {
    "rankline.api.functions": ("evaluate", "export", "load", "train"),
    "rankline.api.click_model": ("ClickModel",),
    "rankline.api.erasure": ("erase",),
    "rankline.api.recommender": ("Recommender",),
    "rankline_client": ("AsyncClient", "Client", "Event", "Recommendations"),
    "rankline_training.reading": ("Columns",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'rankline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
