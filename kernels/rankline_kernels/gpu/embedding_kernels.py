"""Look-ups in many tables at once, and their gradient or row-wise Adagrad update.

Tables are reached through a directory with a row for each feature, so they need not share memory.
Every look-up gets a key: its row, counted across all tables. The backward pass sorts the keys,
which puts the repeats of a row side by side, and sums each run before it touches the row:

    squares[row] += mean(g²),  table[row] -= rate · g / (sqrt(squares[row]) + epsilon)

There are no atomics, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from .tiles import dot, load_rows, store_rows, tile_at

# The columns of the directory.
_ADDRESS = tl.constexpr(0)
_ROW_COUNT = tl.constexpr(1)
_FIRST_KEY = tl.constexpr(2)
_SQUARES = tl.constexpr(3)
_ENTRY = tl.constexpr(4)
# The key of padding, which sorts first and is skipped.
_NO_ROW = tl.constexpr(-1)


@triton.jit
def _table_starts(entries: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """How many numbers lie between the first table and each entry's own."""
    starts = tl.load(entries + _ADDRESS)
    if ALIGNED:
        # Changes nothing, but shows the compiler that it may use wide loads.
        starts = starts // 8 * 8
    return starts


@triton.jit(do_not_specialize=["batch", "bag_length", "padding"])
def pool_bags(
    first_table: tl.tensor,
    directory: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    weights: tl.tensor,
    sound: tl.tensor,
    batch: tl.tensor,
    bag_length: tl.tensor,
    padding: tl.tensor,
    FEATURES: tl.constexpr,
    POOLED: tl.constexpr,
    MEAN: tl.constexpr,
    ALIGNED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill ROWS bags, and note each id's key and bag. A bad id clears `sound`."""
    bags = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, numbers = bags < batch.to(tl.int64) * FEATURES, tl.arange(0, BLOCK)
    entries = directory + bags % FEATURES * _ENTRY
    tables = _table_starts(entries, ALIGNED)
    row_count, first_key = tl.load(entries + _ROW_COUNT), tl.load(entries + _FIRST_KEY)
    if offsets is None:
        begin, end = bags * bag_length, (bags + 1) * bag_length
    else:
        place = offsets + bags % FEATURES * batch + bags // FEATURES
        begin = tl.load(place, mask=valid, other=0).to(tl.int64)
        end = tl.load(place + 1, mask=valid, other=0).to(tl.int64)
    length = tl.where(valid, end - begin, 0).to(tl.int32)

    broken = tl.zeros((ROWS,), tl.int1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    counted = tl.zeros((ROWS,), tl.float32)
    for step in range(tl.max(length) if POOLED else 1):
        active = step < length
        rows = tl.load(ids + begin + step, mask=active, other=0).to(tl.int64)
        known = active & (rows >= 0) & (rows < row_count)
        learning = known & (rows != padding)
        broken |= active & ~known
        read = learning if POOLED else known
        total += load_rows(first_table, tables + rows * SIZE, read, numbers, SIZE).to(tl.float32)
        counted += learning.to(tl.float32)
        tl.store(keys + begin + step, tl.where(learning, first_key + rows, _NO_ROW), mask=active)
        tl.store(owners + begin + step, bags, mask=active)
    if MEAN:
        weight = 1.0 / tl.maximum(counted, 1.0)
        total *= weight[:, None]
        tl.store(weights + bags, weight, mask=valid)
    store_rows(out, bags * SIZE, valid, numbers, SIZE, total)
    tl.store(sound + tl.zeros_like(bags), 0, mask=broken)


@triton.jit
def _shares(
    upstream: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The bag of each of the sorted look-ups at `places`, and the gradient that it passes on."""
    lookups = tl.load(order + places, mask=wanted, other=0)
    bags = tl.load(owners + lookups, mask=wanted, other=0).to(tl.int64)
    shares = load_rows(upstream, bags * SIZE, wanted, tl.arange(0, BLOCK), SIZE).to(tl.float32)
    if weights is not None:
        shares *= tl.load(weights + bags, mask=wanted, other=0.0)[:, None]
    return bags, shares


@triton.jit(do_not_specialize=["count"])
def sum_spills(
    upstream: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    weights: tl.tensor,
    spills: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Sum the part of each tile that continues a run, so that a hot row is summed in parallel."""
    tile = tl.program_id(0).to(tl.int64)
    before = tl.load(keys + tile * ROWS - 1, mask=tile > 0, other=_NO_ROW)
    if (before == _NO_ROW) | (before != tl.load(keys + tile * ROWS)):
        return
    places, numbers = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    continuing = tl.load(keys + places, mask=places < count, other=_NO_ROW) == before
    _, shares = _shares(upstream, order, owners, weights, places, continuing, SIZE, BLOCK)
    tl.store(spills + tile * SIZE + numbers, tl.sum(shares, 0), mask=numbers < SIZE)


@triton.jit(do_not_specialize=["count"])
def finish_rows(
    upstream: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    weights: tl.tensor,
    spills: tl.tensor,
    count: tl.tensor,
    destination: tl.tensor,
    directory: tl.tensor,
    first_squares: tl.tensor,
    rate: tl.tensor,
    epsilon: tl.tensor,
    FEATURES: tl.constexpr,
    ALIGNED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Total the runs that start in this tile. Update their rows, or store them as a gradient.

    `destination` is the first table, or without a `directory` a gradient with a row for each key.
    """
    tile = tl.program_id(0).to(tl.int64)
    lanes, numbers = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    places = tile * ROWS + lanes
    before = tl.load(keys + tile * ROWS - 1, mask=tile > 0, other=_NO_ROW)
    last = tl.load(keys + tl.minimum(tile * ROWS + ROWS, count) - 1)
    if last == before:
        return
    key = tl.load(keys + places, mask=places < count, other=_NO_ROW)
    owned = (key != before) & (key != _NO_ROW)
    leading = owned & (key != tl.load(keys + places - 1, mask=owned & (places > 0), other=_NO_ROW))
    bags, shares = _shares(upstream, order, owners, weights, places, owned, SIZE, BLOCK)
    if directory is not None:
        entries = directory + bags % FEATURES * _ENTRY
        rows = key - tl.load(entries + _FIRST_KEY)
        starts = _table_starts(entries, ALIGNED) + rows * SIZE
        cells, mask = tile_at(destination, starts, leading, numbers, SIZE)
        vectors = tl.load(cells, mask=mask, other=0.0).to(tl.float32)
        squares = first_squares + tl.load(entries + _SQUARES) + rows
        history = tl.load(squares, mask=leading, other=1.0)
    totals = dot((key[:, None] == key[None, :]).to(tl.float32), shares, None, "ieee")

    later = tile + 1
    spilled = tl.zeros((BLOCK,), tl.float32)
    while tl.load(keys + later * ROWS, mask=later * ROWS < count, other=_NO_ROW) == last:
        tiles = later + lanes
        same = tl.load(keys + tiles * ROWS, mask=tiles * ROWS < count, other=_NO_ROW) == last
        spilled += tl.sum(load_rows(spills, tiles * SIZE, same, numbers, SIZE), 0)
        later += ROWS
    totals += tl.where((key == last)[:, None], spilled[None, :], 0.0)

    if directory is None:
        store_rows(destination, key.to(tl.int64) * SIZE, leading, numbers, SIZE, totals)
    else:
        history += tl.sum(totals * totals, 1) / SIZE
        vectors -= totals * (rate / (tl.sqrt(history) + epsilon))[:, None]
        # Several threads hold each row's sum of squares, and all must read it before one writes.
        tl.debug_barrier()
        tl.store(squares, history, mask=leading)
        tl.store(cells, vectors.to(destination.dtype.element_ty), mask=mask)
