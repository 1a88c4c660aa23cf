"""Softmax cross-entropy with no stored logits.

    loss = logsumexp(positive, negatives) - positive,  logit = scale · query · item - log_q[item]

`sweep_pool` runs an online softmax over a share of the negatives and also averages them by their
probabilities, which is all that the queries' gradient needs. `merge_shares` joins the shares with
the positive. Only the items' gradient has to compute the logits again. Logits are in bits (log2).

A tile is ROWS queries by COLUMNS items. Vectors wider than BLOCK are handled a slice per program.
"""

import math

import triton
import triton.language as tl

from .tiles import add_rows, dot, load_rows, store_rows

_BITS = tl.constexpr(math.log2(math.e))
_MASKED = tl.constexpr(-math.inf)
_BELOW_ANY_LOGIT = tl.constexpr(-1e30)
# Probabilities are multiplied by 2^14 before rounding: one in a million is subnormal in float16.
_HEADROOM = tl.constexpr(14.0)


@triton.jit
def _wide_products(
    left: tl.tensor,
    left_rows: tl.tensor,
    left_valid: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    right_valid: tl.tensor,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((left_rows.shape[0], right_rows.shape[0]), tl.float32)
    for first in range(0, SIZE, 64):
        features = first + tl.arange(0, 64)
        these = load_rows(left, left_rows * SIZE, left_valid, features, SIZE)
        those = load_rows(right, right_rows * SIZE, right_valid, features, SIZE)
        total = dot(these, tl.trans(those), total, PRECISION)
    return total


@triton.jit
def _describe(
    columns: tl.tensor, present: tl.tensor, pool_ids: tl.tensor, log_q: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The item behind each column of the pool, and what is added to its logits."""
    ids = columns
    if pool_ids is not None:
        ids = tl.load(pool_ids + columns, mask=present, other=0)
    shift = tl.where(present, 0.0, _MASKED)
    if log_q is not None:
        shift -= tl.load(log_q + columns, mask=present, other=0.0) * _BITS
    return ids.to(tl.int32), shift


@triton.jit
def _is_set(
    bitmap: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor
) -> tl.tensor:
    words = tl.load(bitmap + rows * tl.cdiv(width, 32) + columns // 32, mask=valid, other=0)
    return (words >> (columns % 32).to(tl.int32)) & 1 != 0


@triton.jit(do_not_specialize=["count", "pool_count"])
def sweep_pool(
    queries: tl.tensor,
    pool: tl.tensor,
    targets: tl.tensor,
    pool_ids: tl.tensor,
    log_q: tl.tensor,
    excluded: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    mixtures: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    pool_count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    asking = rows < count
    features = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    wanted = tl.load(targets + rows, mask=asking, other=0).to(tl.int32)
    if SIZE <= BLOCK:
        vectors = load_rows(queries, rows * SIZE, asking, features, SIZE)

    peak = tl.full((ROWS,), _BELOW_ANY_LOGIT, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixture = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(tl.program_id(1), tl.cdiv(pool_count, COLUMNS), tl.num_programs(1)):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)
        present, far = columns < pool_count, columns.to(tl.int64)
        items = load_rows(pool, far * SIZE, present, features, SIZE)
        if SIZE <= BLOCK:
            products = dot(vectors, tl.trans(items), None, PRECISION)
        else:
            products = _wide_products(queries, rows, asking, pool, far, present, SIZE, PRECISION)
        ids, shift = _describe(columns, present, pool_ids, log_q)
        logits = products * (scale * _BITS) + shift[None, :]
        logits = tl.where(ids[None, :] == wanted[:, None], _MASKED, logits)
        if excluded is not None:
            valid = asking[:, None] & present[None, :]
            is_out = _is_set(excluded, rows[:, None], far[None, :], valid, pool_count)
            logits = tl.where(is_out, _MASKED, logits)
        higher = tl.maximum(peak, tl.max(logits, 1) - _HEADROOM)
        weights, fade = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        if mixtures is not None:
            mixture = dot(weights.to(items.dtype), items, mixture * fade[:, None], PRECISION)

    slots = tl.program_id(1).to(tl.int64) * count + rows
    if tl.program_id(2) == 0:
        tl.store(peaks + slots, peak, mask=asking)
        tl.store(totals + slots, total, mask=asking)
    if mixtures is not None:
        store_rows(mixtures, slots * SIZE, asking, features, SIZE, mixture)


@triton.jit(do_not_specialize=["count", "shares"])
def merge_shares(
    queries: tl.tensor,
    items: tl.tensor,
    targets: tl.tensor,
    log_q: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    mixtures: tl.tensor,
    losses: tl.tensor,
    normalisers: tl.tensor,
    misses: tl.tensor,
    directions: tl.tensor,
    item_stride: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    shares: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Give each query its loss, log2 normaliser, 1 - p(target) and gradient."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    asking, features = rows < count, tl.arange(0, BLOCK)
    wanted = tl.load(targets + rows, mask=asking, other=0).to(tl.int64)
    vectors = load_rows(queries, rows * PADDED, asking, features, PADDED)
    # Rounded like the pool, so that an item scores the same as a target and as a negative.
    liked = load_rows(items, wanted * item_stride, asking, features, SIZE).to(vectors.dtype)
    positive = tl.sum(vectors.to(tl.float32) * liked.to(tl.float32), 1) * (scale * _BITS)
    if log_q is not None:
        positive -= tl.load(log_q + wanted, mask=asking, other=0.0) * _BITS

    peak, others = positive, tl.zeros((ROWS,), tl.float32)
    mixture = tl.zeros((ROWS, BLOCK), tl.float32)
    slots = rows
    for _ in range(shares):
        share_peak = tl.load(peaks + slots, mask=asking, other=0.0)
        higher = tl.maximum(peak, share_peak)
        fade, weight = tl.exp2(peak - higher), tl.exp2(share_peak - higher)
        others = others * fade + tl.load(totals + slots, mask=asking, other=1.0) * weight
        if mixtures is not None:
            share = load_rows(mixtures, slots * PADDED, asking, features, PADDED)
            mixture = mixture * fade[:, None] + share * weight[:, None]
        peak = higher
        slots += count

    total = others + tl.exp2(positive - peak)
    tl.store(losses + rows, (tl.log2(total) + (peak - positive)) / _BITS, mask=asking)
    tl.store(normalisers + rows, tl.log2(total) + peak, mask=asking)
    tl.store(misses + rows, others / total, mask=asking)
    if mixtures is not None:
        direction = (mixture - others[:, None] * liked.to(tl.float32)) * (scale / total)[:, None]
        store_rows(directions, rows * SIZE, asking, features, SIZE, direction)


@triton.jit(do_not_specialize=["count", "pool_count"])
def pool_gradient(
    queries: tl.tensor,
    pool: tl.tensor,
    targets: tl.tensor,
    pool_ids: tl.tensor,
    log_q: tl.tensor,
    excluded: tl.tensor,
    normalisers: tl.tensor,
    grad: tl.tensor,
    grad_items: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    pool_count: tl.tensor,
    ITEM_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add what COLUMNS negatives get from a share of the queries. Tiles are items by queries."""
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < pool_count
    features = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    ids, shift = _describe(columns, present, pool_ids, log_q)
    if SIZE <= BLOCK:
        items = load_rows(pool, columns * SIZE, present, features, SIZE)

    total = tl.zeros((COLUMNS, BLOCK), tl.float32)
    for step in range(tl.program_id(1), tl.cdiv(count, ROWS), tl.num_programs(1)):
        rows = step * ROWS + tl.arange(0, ROWS)
        asking, far = rows < count, rows.to(tl.int64)
        vectors = load_rows(queries, far * SIZE, asking, features, SIZE)
        if SIZE <= BLOCK:
            products = dot(items, tl.trans(vectors), None, PRECISION)
        else:
            products = _wide_products(pool, columns, present, queries, far, asking, SIZE, PRECISION)
        wanted = tl.load(targets + rows, mask=asking, other=0).to(tl.int32)
        floor = tl.load(normalisers + rows, mask=asking, other=-_BELOW_ANY_LOGIT) - _HEADROOM
        weights = tl.exp2(products * (scale * _BITS) + shift[:, None] - floor[None, :])
        weights = tl.where(ids[:, None] == wanted[None, :], 0.0, weights)
        if excluded is not None:
            valid = present[:, None] & asking[None, :]
            is_out = _is_set(excluded, far[None, :], columns[:, None], valid, pool_count)
            weights = tl.where(is_out, 0.0, weights)
        total = dot(weights.to(vectors.dtype), vectors, total, PRECISION)

    total *= tl.load(grad) * scale / count * (0.5**_HEADROOM)
    add_rows(grad_items, ids.to(tl.int64) * ITEM_SIZE, present, features, ITEM_SIZE, total)


@triton.jit(do_not_specialize=["count"])
def target_gradient(
    queries: tl.tensor,
    targets: tl.tensor,
    misses: tl.tensor,
    directions: tl.tensor,
    grad: tl.tensor,
    grad_queries: tl.tensor,
    grad_items: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Scale the queries' gradient, and pull each target towards its query."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    asking, features = rows < count, tl.arange(0, BLOCK)
    upstream = tl.load(grad) / count
    direction = load_rows(directions, rows * SIZE, asking, features, SIZE).to(tl.float32)
    store_rows(grad_queries, rows * SIZE, asking, features, SIZE, direction * upstream)
    if grad_items is not None:
        wanted = tl.load(targets + rows, mask=asking, other=0).to(tl.int64)
        pull = tl.load(misses + rows, mask=asking, other=0.0) * (-scale * upstream)
        vectors = load_rows(queries, rows * PADDED, asking, features, PADDED).to(tl.float32)
        add_rows(grad_items, wanted * SIZE, asking, features, SIZE, vectors * pull[:, None])
