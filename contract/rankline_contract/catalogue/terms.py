"""An inverted index of the items' words and attribute values, for items with few events."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from zlib import crc32

import numpy as np

from ..base.arrays import Arrays, map_if_present
from ..base.ragged import entries_of, summed
from .attributes import ItemAttributes
from .conditions import as_key, as_list

TERMS_FILE = "terms.safetensors"
FORMAT_VERSION = 1
# Both bound a request's work. A term that more items have says little of any.
_MOST_TERMS, _MOST_POSTINGS = 64, 2_000
# Added to each squared length, so that sharing only a price band is not being alike.
_SMOOTHING = 9.0
_CHARACTERS = 1_000
_WORD = re.compile(r"\w+")


def terms_of(attributes: ItemAttributes, item: int) -> list[int]:
    """Hashed, so that an item which joins later needs no vocabulary. The description goes last."""
    values, texts, terms = attributes.of(item), attributes.prose, []
    for name in sorted(values, key=lambda name: name != attributes.title and name in texts):
        value = values[name]
        if name in texts:
            words = _WORD.findall(str(value)[:_CHARACTERS].casefold())
            terms += [] if str(value).startswith(("http://", "https://")) else words
        elif isinstance(value, float | int):
            # Prices within a factor of two.
            terms.append(f"{name}\0{value > 0}{math.frexp(value)[1]}")
        else:
            terms += [f"{name}\0{as_key(each)}" for each in as_list(value)]
    return [crc32(term.encode()) for term in dict.fromkeys(terms)][:_MOST_TERMS]


def pack_terms(attributes: ItemAttributes, by_popularity: np.ndarray) -> Arrays:
    """TF-IDF. A term that only one item has could match none, and is left out."""
    rows = [np.array(terms_of(attributes, item), np.int64) for item in by_popularity.tolist()]
    items = by_popularity.repeat(list(map(len, rows)))
    terms, codes, counts = np.unique(np.concatenate(rows), return_inverse=True, return_counts=True)
    rarity = np.log((len(rows) + 1) / counts) * (counts > 1)
    lengths = np.sqrt(_SMOOTHING + np.bincount(items, rarity[codes] ** 2, attributes.size))
    order = codes.argsort(kind="stable")
    kept = np.minimum(counts, _MOST_POSTINGS) * (counts > 1)
    places = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    return {
        "format_version": np.array([FORMAT_VERSION], np.int32),
        "terms": terms[kept > 0],
        "rarity": rarity[kept > 0].astype(np.float32),
        "offsets": np.append(0, kept[kept > 0].cumsum()),
        "items": items[order[places < kept.repeat(counts)]].astype(np.int32),
        "lengths": lengths.astype(np.float32),
    }


class TermIndex:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays

    @classmethod
    def open(cls, folder: Path) -> TermIndex | None:
        arrays = map_if_present(folder / TERMS_FILE, FORMAT_VERSION)
        return cls(arrays) if arrays and len(arrays["terms"]) else None

    def alike(self, terms: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The items that share any, in index order, and their cosines."""
        known, wanted = self._arrays["terms"], np.array(terms, np.int64)
        rows = known.searchsorted(wanted)
        rows = rows[known.take(rows, mode="clip") == wanted]
        squares = self._arrays["rarity"][rows] ** 2
        entries, owners = entries_of(self._arrays["offsets"], rows)
        items, products = summed(self._arrays["items"].take(entries), squares.take(owners))
        length = math.sqrt(_SMOOTHING + squares.sum())
        return items, products / (length * self._arrays["lengths"].take(items))
