"""Loads, stores and products of tiles, for use inside kernels."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def tile_at(
    base: tl.tensor, starts: tl.tensor, valid: tl.tensor, features: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to `features` of the rows at the 64-bit `starts`, and which of them exist."""
    return base + starts[:, None] + features[None, :], valid[:, None] & (features < SIZE)[None, :]


@triton.jit
def load_rows(
    base: tl.tensor, starts: tl.tensor, valid: tl.tensor, features: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    pointers, mask = tile_at(base, starts, valid, features, SIZE)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(
    base: tl.tensor,
    starts: tl.tensor,
    valid: tl.tensor,
    features: tl.tensor,
    SIZE: tl.constexpr,
    values: tl.tensor,
) -> None:
    pointers, mask = tile_at(base, starts, valid, features, SIZE)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def add_rows(
    base: tl.tensor,
    starts: tl.tensor,
    valid: tl.tensor,
    features: tl.tensor,
    SIZE: tl.constexpr,
    values: tl.tensor,
) -> None:
    pointers, mask = tile_at(base, starts, valid, features, SIZE)
    tl.atomic_add(pointers, values, mask=mask, sem="relaxed")


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + left · right in float32. `total` may be None."""
    if INTERPRETED:
        # The interpreter would multiply the bit patterns of bfloat16 numbers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)
