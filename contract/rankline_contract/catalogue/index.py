"""Approximate search of a large catalogue, with the FAISS index that export built and tuned."""

from __future__ import annotations

import math
from bisect import bisect_left
from pathlib import Path
from typing import Any

import numpy as np

from ..base.files import read_versioned_json
from ..errors import ServingError, StorageError

INDEX_FILE = "index.faiss"
TUNING_FILE = "index.json"
FORMAT_VERSION = 1


def import_faiss() -> Any:
    """Only a release with an index needs it, and stock Triton lacks it."""
    try:
        import faiss
    except ImportError as error:
        raise ServingError(
            f"This release searches its items with FAISS, which cannot be imported ({error}). Run "
            "`pip install faiss-cpu` where it is served, or export with `--index exact`."
        ) from error
    return faiss


class ItemIndex:
    """Items are grouped in lists. A search for `depths[n]` items scans `probes[n]` of them."""

    def __init__(self, index: Any, depths: list[int], probes: list[int]) -> None:
        self._faiss, self._index = import_faiss(), index
        self.depths, self.probes = depths, probes
        self._list_size = index.ntotal / index.nlist

    @classmethod
    def open(cls, folder: Path) -> ItemIndex | None:
        path = folder / INDEX_FILE
        if not path.exists():
            return None
        faiss = import_faiss()
        tuning = read_versioned_json(folder / TUNING_FILE, FORMAT_VERSION)
        try:
            # Mapped, so that workers share it.
            index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC)
            return cls(index, tuning["depths"], tuning["probes"])
        except (RuntimeError, KeyError, AttributeError) as error:
            raise StorageError(f"FAISS {faiss.__version__} cannot read {path}: {error}") from error

    def scanned(self, depth: int) -> float:
        """About how many items a search reads."""
        return self._probes(depth) * self._list_size

    def search(self, vector: np.ndarray, depth: int) -> np.ndarray:
        """Up to `depth` items, roughly best first."""
        faiss = self._faiss
        options = faiss.SearchParametersIVF()
        options.nprobe = self._probes(depth)
        # The count is the calling thread's, and PyTorch may share it.
        threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        try:
            items = self._index.search(vector[None], depth, params=options)[1][0]
        finally:
            faiss.omp_set_num_threads(threads)
        return items if items[-1] >= 0 else items[items >= 0]

    def _probes(self, depth: int) -> int:
        above = min(bisect_left(self.depths, depth), len(self.depths) - 1)
        if above == 0 or depth >= self.depths[above]:
            return self.probes[above]
        low, high = self.depths[above - 1 : above + 1]
        few, many = self.probes[above - 1 : above + 1]
        return math.ceil(few * (many / few) ** math.log(depth / low, high / low))
