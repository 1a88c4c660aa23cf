"""Reads and updates rows. With g the summed gradient of a push and h = g / its shows:

naive        w -= rate * g
adagrad      w -= rate * h * sqrt(G0 / (G0 + G));  G += mean(h^2)
std_adagrad  the same, with a G for each weight
adam         Adam on g, counting this part's own steps
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import float32, float64, uint64

from rankline_contract.served_tables.layers import scramble

from .compiled import AHEAD, add_run, helper, kernel, prefetch
from .config import RULES, SparseRule
from .layout import HEAD_CELLS

_ADAGRAD, _STD_ADAGRAD = RULES.index("adagrad"), RULES.index("std_adagrad")
_LARGEST_SQUARE = 1e30  # Sums of larger ones would overflow the float32 state.


def numbers_of(rule: SparseRule) -> tuple[float, ...]:
    """A rule as the kernels take it."""
    adam = rule.beta1_decay_rate, rule.beta2_decay_rate, rule.ada_epsilon
    kind = RULES.index(rule.optimizer)
    return tuple(
        map(float, (kind, rule.learning_rate, rule.initial_g2sum, *rule.weight_bounds, *adam))
    )


def initial_vectors(rule: SparseRule, seed: int, keys: np.ndarray, width: int) -> np.ndarray:
    """Uniform values that depend on the seed and the key alone."""
    streams = scramble(scramble(keys) ^ scramble(np.array([seed % 2**64], np.uint64)))
    bits = scramble(streams[:, None] ^ scramble(np.arange(1, width + 1, dtype=np.uint64)))
    uniform = bits.view(np.int64) * (rule.initial_range / 2.0**63)
    return uniform.clip(*rule.weight_bounds).astype(np.float32)


@kernel
def read(store: Any, rows: Any, limits: Any, values: Any) -> None:
    """Fill the zeros `values` [n, 1 + widest] with each row that is within the limits."""
    heads, cells, pool, unit, widths = store
    nonclk_coeff, click_coeff, least_score, most_days = limits
    stride, count = uint64(heads.strides[0] // 4), len(rows)
    for place in range(count):
        if place + 2 * AHEAD < count:
            prefetch(heads, rows[place + 2 * AHEAD])
        if place + AHEAD < count and rows[place + AHEAD] >= 0:
            prefetch(pool, heads[rows[place + AHEAD]].block * unit)
        if rows[place] < 0:
            continue
        row = uint64(rows[place])
        head = heads[row]
        score = nonclk_coeff * (head.show - head.click) + click_coeff * head.click
        if score < least_score or head.unseen_days > most_days:
            continue
        values[place, 0] = cells[row * stride + uint64(HEAD_CELLS)]
        if head.block:
            to = place * values.shape[1] + 1
            add_run(values, to, pool, head.block * unit, widths[head.feature])


@kernel
def update(store: Any, rows: Any, sums: Any, rules: Any, scoring: Any, admitted: Any) -> Any:
    """Apply `sums` [n, shows + clicks + gradients]. Lists the rows to admit in `admitted`, and
    returns their number and that of the rows whose gradient was not finite."""
    heads, cells, pool, unit, widths = store
    nonclk_coeff, click_coeff, threshold = scoring
    stride, count = uint64(heads.strides[0] // 4), len(rows)
    flat, columns = sums
    admissions = refusals = 0
    for place in range(count):
        if place + 2 * AHEAD < count:
            prefetch(heads, rows[place + 2 * AHEAD])
        if place + AHEAD < count:
            prefetch(pool, heads[rows[place + AHEAD]].block * unit)
        row, at = uint64(rows[place]), uint64(place * columns)
        head = heads[row]
        shows, clicks = float64(flat[at]), float64(flat[at + uint64(1)])
        head.show += shows
        head.click += clicks
        head.earned += nonclk_coeff * (shows - clicks) + click_coeff * clicks
        head.unseen_days = 0

        first, vector = at + uint64(2), at + uint64(3)
        width = uint64(widths[head.feature] if head.block else 0)
        first_square, squares = float64(flat[first]) * flat[first], 0.0
        for step in range(width):
            squares += float64(flat[vector + step]) * flat[vector + step]
        if first_square + squares < _LARGEST_SQUARE:
            start = row * stride + uint64(HEAD_CELLS)
            _step(rules[0], cells, start, uint64(1), flat, first, first_square, shows)
            if width:
                start = uint64(head.block * unit)
                _step(rules[1], pool, start, width, flat, vector, squares, shows)
        else:
            refusals += 1
        score = nonclk_coeff * (head.show - head.click) + click_coeff * head.click
        if not width and score >= threshold:
            admitted[admissions] = row
            admissions += 1
    return admissions, refusals


@helper
def _step(
    rule: Any, values: Any, start: Any, width: Any, flat: Any, at: Any, squares: Any, shows: Any
) -> None:
    """Update `width` weights from `start` on. Their state follows them, and starts at zero."""
    kind, rate, damping, lower, upper, beta1, beta2, epsilon = rule
    state, share = start + width, 1.0 / shows if shows > 0 else 1.0
    if kind < _STD_ADAGRAD:
        if kind == _ADAGRAD:
            rate *= share * math.sqrt(damping / (damping + values[state]))
            values[state] += squares * share * share / width
        for step in range(width):
            values[start + step] -= float32(rate) * flat[at + step]
    elif kind == _STD_ADAGRAD:
        for step in range(width):
            mean = flat[at + step] * share
            damped = math.sqrt(damping / (damping + values[state + step]))
            values[start + step] -= rate * mean * damped
            values[state + step] += mean * mean
    else:
        # The corrections are kept as 1 - beta^t, which loses no digits while beta^t is near 1.
        second, corrections = state + width, state + width + width
        correction1 = beta1 * values[corrections] + (1 - beta1)
        correction2 = beta2 * values[corrections + uint64(1)] + (1 - beta2)
        values[corrections], values[corrections + uint64(1)] = correction1, correction2
        rate *= math.sqrt(correction2) / correction1
        for step in range(width):
            gradient = float64(flat[at + step])
            mean = beta1 * values[state + step] + (1 - beta1) * gradient
            square = beta2 * values[second + step] + (1 - beta2) * gradient * gradient
            values[state + step], values[second + step] = mean, square
            values[start + step] -= rate * mean / (math.sqrt(square) + epsilon)
    least, most = float32(lower), float32(upper)
    for step in range(width):
        weight = values[start + step]
        weight = least if weight < least else weight
        values[start + step] = most if weight > most else weight
