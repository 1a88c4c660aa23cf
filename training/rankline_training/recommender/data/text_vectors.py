"""A vector for each item from the words of its text: TF-IDF, then a truncated SVD."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rankline_contract.base.arrays import Arrays
from rankline_contract.catalogue.items import TEXT_VECTORS
from rankline_training.reading import AttributeTable

from .attributes import encode_attributes

_WORDS = 32
_SIZE, _LARGE_CATALOGUE, _SMALL_SIZE = 128, 200_000, 32


def text_arrays(table: AttributeTable | None, ids: Sequence[str]) -> Arrays:
    """What a catalogue stores: unit vectors, and zeros for an item that shares no word."""
    if table is None:
        return {}
    words = encode_attributes(replace(table, numeric={}, categorical={}, multi={}), ids, _WORDS)
    if not words.codes.any():
        return {}
    matrix = tf_idf(words.codes, rarity_of(words.codes, words.size)).float()
    size = min(_SIZE if len(ids) <= _LARGE_CATALOGUE else _SMALL_SIZE, *matrix.shape)
    vectors = matrix @ torch.svd_lowrank(matrix, size)[2]
    return {TEXT_VECTORS: functional.normalize(vectors, dim=1).contiguous().numpy()}


def rarity_of(codes: np.ndarray, size: int) -> np.ndarray:
    """The inverse document frequency of each code, and 0 for one that is missing or never used."""
    counts = np.bincount(codes.ravel(), minlength=size)
    rarity = np.log1p(codes.any(1).sum() / counts.clip(min=1)) * (counts > 0)
    rarity[0] = 0
    return rarity


def tf_idf(codes: np.ndarray, rarity: np.ndarray) -> Tensor:
    """Sparse [items, codes], each row of length one."""
    weights = functional.normalize(torch.from_numpy(rarity[codes]), dim=1)
    rows, columns = weights.nonzero(as_tuple=True)
    places = torch.stack((rows, torch.from_numpy(codes)[rows, columns].long()))
    shape = len(codes), len(rarity)
    matrix = torch.sparse_coo_tensor(places, weights[rows, columns], shape, check_invariants=False)
    return matrix.coalesce()
