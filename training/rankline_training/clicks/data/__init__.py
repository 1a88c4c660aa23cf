"""Labelled rows for click models: from a file to batches. docs/guides/clicks.md has the rules.

Names are imported on first use, so that reading a recipe does not load Polars.
"""

# ruff: noqa: F401
from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .options import Features, Holdout

if TYPE_CHECKING:
    from .counting import count_vocabulary
    from .data import Block, LabelledData, RowSource
    from .describing import describe
    from .opening import is_labelled, open_rows, reopen_rows
    from .scoring import scoring_batches
    from .stream import Stream

_MODULES = {
    "counting": ("count_vocabulary",),
    "data": ("Block", "LabelledData", "RowSource"),
    "describing": ("describe",),
    "opening": ("is_labelled", "open_rows", "reopen_rows"),
    "scoring": ("scoring_batches",),
    "stream": ("Stream",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
