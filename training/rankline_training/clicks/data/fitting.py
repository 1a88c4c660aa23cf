"""Choose how each numeric feature and each label is scaled, from training rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rankline_contract.clicks.rows import Label, Numeric, RowSchema
from rankline_contract.clicks.scaling import LARGEST, signed_log

_SAMPLE_ROWS = 100_000
# ln(x + 3) needs x above -3. Criteo's own counts go down to -2 or -3.
_LOWEST_COUNT = -2.0


def fitted(schema: RowSchema, blocks: Iterable[NDArray[np.float32]], rows: int) -> RowSchema:
    """`schema` with its scaling. `blocks` holds raw numbers, about `rows` rows in all."""
    if schema.transform == "criteo":
        numbers = [dataclasses.replace(feature, low=_LOWEST_COUNT) for feature in schema.numbers]
        return dataclasses.replace(schema, numbers=tuple(numbers))
    count = len(schema.numbers)
    if not count:
        return schema
    samples, missing = [np.zeros((0, count), np.float32)], np.zeros(count, bool)
    low, high = np.full(count, np.nan), np.full(count, np.nan)
    seen, step = 0, rows // _SAMPLE_ROWS + 1
    for raw in blocks:
        missing |= np.isnan(raw).any(axis=0)
        # An infinite value counts as the most extreme finite one.
        raw = np.where(np.abs(raw) < LARGEST, raw, np.nan)
        low = np.fmin(low, np.fmin.reduce(raw, axis=0, initial=np.nan))
        high = np.fmax(high, np.fmax.reduce(raw, axis=0, initial=np.nan))
        samples.append(raw[-seen % step :: step].copy())
        seen += len(raw)
    sample = np.concatenate(samples)
    numbers = [
        _robust(feature, sample[:, n], float(low[n]), float(high[n]), bool(missing[n]))
        for n, feature in enumerate(schema.numbers)
    ]
    return dataclasses.replace(schema, numbers=tuple(numbers))


def fitted_labels(
    labels: tuple[Label, ...], blocks: Iterable[NDArray[np.float32]]
) -> tuple[Label, ...]:
    sums, (low, high) = np.zeros((3, len(labels))), np.full((2, len(labels)), np.nan)
    for block in (block.astype(np.float64) for block in blocks):
        sums += [np.nansum(part, 0, np.float64) for part in (~np.isnan(block), block, block**2)]
        low = np.fmin(low, np.fmin.reduce(block, axis=0, initial=np.nan))
        high = np.fmax(high, np.fmax.reduce(block, axis=0, initial=np.nan))
    means, squares = sums[1:] / sums[0].clip(1)
    deviations = np.sqrt((squares - means**2).clip(0))
    figures = np.nan_to_num([means, np.where(deviations > 0, deviations, 1), low, high]).T.tolist()
    pairs = zip(labels, figures, strict=True)
    return tuple(Label(label.name, label.is_number, label.given, *own) for label, own in pairs)


def _robust(
    feature: Numeric, sample: NDArray[np.float32], low: float, high: float, flagged: bool
) -> Numeric:
    if not low < high:
        low = 0.0 if np.isnan(low) else low
        return dataclasses.replace(
            feature, fill=low, low=low, high=low, centre=low, flagged=flagged
        )
    values = np.append(sample[~np.isnan(sample)], [low, high]).astype(np.float64)
    floor, median, ceiling = np.quantile(values, [0.02, 0.5, 0.98], method="nearest").tolist()
    # A long upper tail, as counts and prices have, is logged from the bottom. Others stay about
    # linear near their middle.
    is_skewed = ceiling - median > 3 * (median - floor)
    centre = floor if is_skewed else median
    distances = np.abs(values[values != centre] - centre)
    scale = float(np.quantile(distances, 0.25) if is_skewed else 4 * np.median(distances))
    logs = signed_log((values - centre) / scale)
    return dataclasses.replace(
        feature,
        fill=median,
        low=low,
        high=high,
        centre=centre,
        scale=scale,
        mean=float(logs.mean()),
        deviation=float(logs.std()),
        flagged=flagged,
    )
