"""Embedding tables with one row for each 64-bit key, which grow and shrink with the data.

Names load on first use, so that reading a config imports neither Numba nor torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import TableConfig

if TYPE_CHECKING:
    from .dense import DataNorm, DenseRule
    from .embedding import DynamicEmbedding
    from .publishing import read_hot_keys, unpack, write_base, write_delta

_MODULES = {
    "DataNorm": "dense",
    "DenseRule": "dense",
    "DynamicEmbedding": "embedding",
    "read_hot_keys": "publishing",
    "unpack": "publishing",
    "write_base": "publishing",
    "write_delta": "publishing",
}

__all__ = [
    "DataNorm",
    "DenseRule",
    "DynamicEmbedding",
    "TableConfig",
    "read_hot_keys",
    "unpack",
    "write_base",
    "write_delta",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
