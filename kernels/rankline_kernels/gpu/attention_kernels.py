"""Jagged HSTU attention, a tile of scores at a time.

    S = QKᵀ + position_bias[distance] + time_bias[bucket(query time - key time)]
    out = scale · (SiLU(S) where visible) V

There is no softmax, so tiles are independent and the backward pass needs nothing but the inputs.
A tile is ROWS queries by COLUMNS keys. Rows and columns count from the start of their sequence.
"""

import math

import triton
import triton.language as tl

from ..layout import BUCKET_WIDTH, TIME_BUCKETS
from .tiles import add_rows, dot, load_rows, store_rows

# Bias gradients are spread over copies, and time buckets over lanes too, because atomic additions
# to one address queue up while those to neighbouring addresses merge.
COPIES = tl.constexpr(32)
LANES = tl.constexpr(32)
BUCKETS = tl.constexpr(TIME_BUCKETS)
_BUCKETS_PER_OCTAVE = tl.constexpr(round(math.log(2) / BUCKET_WIDTH * 512))
_PER_BATCH = ["positions", "length_class", "longest"]


@triton.jit
def _bucket_of(gaps: tl.tensor, edges: tl.tensor) -> tl.tensor:
    """`time_buckets` exactly, with no logarithm. `edges` holds each bucket's smallest gap."""
    gaps = tl.abs(gaps)
    # A float's leading bits are its log2 in 128ths, short by at most a quarter of a bucket.
    # That is enough to find the nearest edge, and one comparison settles the side.
    octaves = (gaps.to(tl.float32).to(tl.int32, bitcast=True) >> 16) - (127 << 7)
    nearest = (octaves * _BUCKETS_PER_OCTAVE + 40000) >> 16
    nearest = tl.minimum(tl.maximum(nearest, 0), BUCKETS - 1)
    return nearest - (gaps < tl.load(edges + nearest)).to(tl.int32)


@triton.jit
def _sequence(
    starts: tl.tensor, lengths: tl.tensor, num_targets: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's head, and its sequence's first token, length and length before candidates."""
    sequence = tl.program_id(0) // HEADS
    length = tl.load(lengths + sequence).to(tl.int32)
    history = length
    if num_targets is not None:
        history = length - tl.load(num_targets + sequence).to(tl.int32)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    return head, tl.load(starts + sequence).to(tl.int64), length, history


@triton.jit
def _relate(
    rows: tl.tensor, columns: tl.tensor, history: tl.tensor, CANDIDATES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each query sees each key, and how far back it lies."""
    visible = columns <= rows
    if CANDIDATES:
        visible = visible & ((columns < history) | (columns == rows))
        rows = tl.minimum(rows, history)
    return visible, tl.maximum(rows - columns, 0)


@triton.jit(do_not_specialize=_PER_BATCH)
def attention_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    num_targets: tl.tensor,
    times: tl.tensor,
    query_times: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    longest: tl.tensor,
    length_class: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, start, length, history = _sequence(starts, lengths, num_targets, HEADS)
    # Late queries have the most keys, so they start first and short jobs fill the tail.
    first_row = (tl.cdiv(longest, ROWS) - 1 - tl.program_id(1)) * ROWS
    if first_row >= length:
        return
    key_features, value_features = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    rows = first_row + tl.arange(0, ROWS)
    tokens, asking = start + rows, rows < length
    queries = load_rows(q + head * KEY, tokens * q_stride, asking, key_features, KEY)
    if time_bias is not None:
        now = tl.load(query_times + tokens, mask=asking, other=0)

    # Candidates skip the tiles between the history and their own.
    history_end = tl.cdiv(history, COLUMNS) * COLUMNS
    skipped = tl.maximum(first_row // COLUMNS * COLUMNS - history_end, 0)
    total = tl.zeros((ROWS, VALUE_BLOCK), tl.float32)
    for step in range(0, tl.minimum(first_row + ROWS, length) - skipped, COLUMNS):
        columns = step + tl.where(step < history_end, 0, skipped) + tl.arange(0, COLUMNS)
        sources, present = start + columns, columns < length
        keys = load_rows(k + head * KEY, sources * k_stride, present, key_features, KEY)
        values = load_rows(v + head * VALUE, sources * v_stride, present, value_features, VALUE)
        visible, distance = _relate(
            rows[:, None], columns[None, :], history, num_targets is not None
        )
        bias = tl.load(position_bias + tl.minimum(distance, positions - 1))
        if time_bias is not None:
            then = tl.load(times + sources, mask=present, other=0)
            bias += tl.load(time_bias + _bucket_of(now[:, None] - then[None, :], edges))
        scores = dot(queries, tl.trans(keys), None, PRECISION) + bias
        weights = tl.where(visible, scores * tl.sigmoid(scores), 0.0)
        total = dot(weights.to(values.dtype), values, total, PRECISION)
    store_rows(out, (tokens * HEADS + head) * VALUE, asking, value_features, VALUE, total * scale)


@triton.jit(do_not_specialize=_PER_BATCH)
def attention_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    num_targets: tl.tensor,
    times: tl.tensor,
    query_times: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    edges: tl.tensor,
    grad_out: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    by_distance: tl.tensor,
    by_bucket: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    longest: tl.tensor,
    length_class: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns COLUMNS keys and adds its share to the gradients of queries and biases.

    Its tiles are transposed, keys by queries. `scale` is applied last, in float32, because it
    would push small gradients out of float16's range.
    """
    head, start, length, history = _sequence(starts, lengths, num_targets, HEADS)
    first_column = tl.program_id(1) * COLUMNS
    if first_column >= length:
        return
    key_features, value_features = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    columns = first_column + tl.arange(0, COLUMNS)
    sources, present = start + columns, columns < length
    keys = load_rows(k + head * KEY, sources * k_stride, present, key_features, KEY)
    values = load_rows(v + head * VALUE, sources * v_stride, present, value_features, VALUE)
    if time_bias is not None:
        then = tl.load(times + sources, mask=present, other=0)

    copy = (tl.program_id(0) + tl.program_id(1)) % COPIES
    end = tl.where(first_column < history, length, tl.minimum(first_column + COLUMNS, length))
    key_total = tl.zeros((COLUMNS, KEY_BLOCK), tl.float32)
    value_total = tl.zeros((COLUMNS, VALUE_BLOCK), tl.float32)
    for first_row in range(first_column, end, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        tokens, asking = start + rows, rows < length
        slots = tokens * HEADS + head
        queries = load_rows(q + head * KEY, tokens * q_stride, asking, key_features, KEY)
        upstream = load_rows(grad_out, slots * VALUE, asking, value_features, VALUE)
        visible, distance = _relate(
            rows[None, :], columns[:, None], history, num_targets is not None
        )
        visible = visible & asking[None, :]
        bias = tl.load(position_bias + tl.minimum(distance, positions - 1))
        if time_bias is not None:
            now = tl.load(query_times + tokens, mask=asking, other=0)
            bucket = _bucket_of(now[None, :] - then[:, None], edges)
            bias += tl.load(time_bias + bucket)
        scores = dot(keys, tl.trans(queries), None, PRECISION) + bias
        gate = tl.where(visible, tl.sigmoid(scores), 0.0)
        weights = scores * gate
        value_total = dot(weights.to(values.dtype), upstream, value_total, PRECISION)
        grad_scores = dot(values, tl.trans(upstream), None, PRECISION)
        grad_scores *= gate + weights * (1.0 - gate)

        rounded = grad_scores.to(keys.dtype)
        key_total = dot(rounded, queries, key_total, PRECISION)
        share = dot(tl.trans(rounded), keys, None, PRECISION)
        add_rows(grad_q, slots * KEY, asking, key_features, KEY, share * scale)
        if by_distance is not None:
            cells = by_distance + (copy * longest + distance)
            tl.atomic_add(cells, grad_scores, mask=visible, sem="relaxed")
        if by_bucket is not None:
            # The lane differs along both axes, because the compiler may lay a warp along either.
            lane = (rows[None, :] + columns[:, None]) & (LANES - 1)
            cells = by_bucket + ((copy * BUCKETS + bucket) * LANES + lane)
            tl.atomic_add(cells, grad_scores, mask=visible, sem="relaxed")

    slots = sources * HEADS + head
    store_rows(grad_k, slots * KEY, present, key_features, KEY, key_total * scale)
    store_rows(grad_v, slots * VALUE, present, value_features, VALUE, value_total * scale)
