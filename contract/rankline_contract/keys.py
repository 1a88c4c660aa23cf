"""The fixed 64-bit hash from a feature's raw value to its key. Key 0 is missing or padding.

A value's spelling (`cells.category`) is cut into little-endian 8-byte words w0, w1, ... of UTF-8,
padded with zeros. With `mix` as SplitMix64's finaliser and G as its increment, modulo 2**64:

    key = max(1, mix(salt ^ (w0 + mix(w1 + G) + mix(w2 + 2G) + ...)))

The salt is the 8-byte BLAKE2b digest of the feature's name. Stored tables depend on every bit.
"""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base.cells import SPACES, WORDS, BadCell, as_text, category

HASH_VERSION = 1

Keys = NDArray[np.uint64]


def _constant(value: int) -> Keys:
    # NumPy handles an array of no dimensions faster than a scalar.
    return np.array(value, np.uint64)


_STEP, _FIRST_FACTOR, _SECOND_FACTOR = map(
    _constant, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_1, _27, _30, _31, _32 = map(_constant, (1, 27, 30, 31, 32))
_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_PADDING = bytes(8)
_EXPONENTS = {
    b"+": re.compile(rb"\+(?<=[0-9.,][eE]\+)[0-9]{1,3}\0"),
    b"-": re.compile(rb"-(?<=[0-9.,][eE]-)[0-9]{1,3}\0"),
}


def _edge_tables() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Bits by a value's first byte and by its last two, which meet if it may need respelling."""
    first, last = np.zeros(256, np.uint8), np.zeros((256, 256), np.uint8)
    spaces = [space.encode() for space in SPACES]
    first[[ord("="), *(space[0] for space in spaces)]] |= 1
    last |= 1
    first[1:] |= 2
    last[[space[-1] for space in spaces]] |= 2
    first[list(b"-0123456789")] |= 4
    last[ord("0"), list(b".,0")] |= 4
    for word in map(str.encode, WORDS):
        bit = {b"t": 8, b"f": 16}.get(word[:1].lower(), 32)
        first[word[0]] |= bit
        last[word[-1], word[-2]] |= bit
    return first, last.ravel()


_BY_FIRST, _BY_LAST = _edge_tables()


def salts(features: Sequence[str]) -> Keys:
    names = (name.encode("utf-8", "surrogatepass") for name in features)
    digests = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names)
    return np.frombuffer(digests, "<u8")


def mix(values: Keys) -> Keys:
    """Scramble `values` in place, one to one."""
    values ^= values >> _30
    values *= _FIRST_FACTOR
    values ^= values >> _27
    values *= _SECOND_FACTOR
    values ^= values >> _31
    return values


def hash_values(feature: str, values: Sequence[Any]) -> Keys:
    """The keys of one feature's raw values: strings, numbers, booleans or None."""
    return hash_cells(values, salts([feature]))[:, 0]


def hash_cells(values: Sequence[Any], salt: Keys) -> Keys:
    """Keys [rows, len(salt)] of raw values, given row by row. Raises BadCell."""
    if not len(values):
        return np.zeros((0, len(salt)), np.uint64)
    keys = hash_joined(joined_cells(values), len(values), salt)
    assert keys is not None
    return keys


def joined_cells(values: Any) -> bytes:
    """One raw value or more, as UTF-8 with NULs between them. Raises BadCell.

    The reader drops the NULs of a text file, so a value's own count for nothing here either.
    """
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":
        cells = np.zeros((len(values), values.itemsize + 1), np.uint8)
        cells[:, :-1] = np.ascontiguousarray(values)[:, None].view(np.uint8)
        kept = cells != 0
        kept[:-1, -1] = True
        return cells[kept].tobytes()
    try:
        joined = "\0".join(values)
    except TypeError:
        joined = "\0".join(values := _as_texts(values))
    if joined.count("\0") >= len(values):
        joined = "\0".join([text.replace("\0", "") for text in values])
    return joined.encode("utf-8", "surrogatepass")


def _as_texts(values: Sequence[Any]) -> list[str]:
    try:
        return [v if type(v) is str else "" if v is None else as_text(v) for v in values]
    except BadCell:
        for index, value in enumerate(values):
            try:
                as_text(value)
            except BadCell as error:
                raise BadCell(str(error), index) from None
        raise


def hash_joined(joined: bytes, count: int, salt: Keys) -> Keys | None:
    """`hash_cells` for `count` UTF-8 values with NULs between them; None if they hold NULs too."""
    if not joined.isascii():
        composed = unicodedata.normalize("NFC", joined.decode("utf-8", "surrogatepass"))
        joined = composed.encode("utf-8", "surrogatepass")
    data = joined + _PADDING
    starts, ends = _bounds(data)
    if len(ends) != count:
        return None
    sums, lengths = _sums(data, starts, ends), ends - starts
    odd = _oddly_spelled(data, starts, ends)
    if len(odd):
        _respell(data, starts, ends, odd, sums, lengths)
    keys = _salted(sums.reshape(-1, len(salt)), salt)
    keys[(lengths == 0).reshape(keys.shape)] = 0
    return keys


def hash_codes(codes: NDArray[np.integer], salt: Keys) -> Keys:
    """`hash_cells` for an array [rows, len(salt)] of whole numbers, without making strings."""
    plain = (codes >= 0) & (codes < 10**8)
    high, low = np.divmod(np.where(plain, codes, 0).astype(np.int32), 10**4)
    digits = _DIGITS.take(high) | (_DIGITS.take(low) << _32)
    digits >>= np.where(high > 0, _LEADING_BITS.take(high), _LEADING_BITS.take(low) + _32)
    if not plain.all():
        data = "\0".join(map(str, codes[~plain].tolist())).encode() + _PADDING
        digits[~plain] = _sums(data, *_bounds(data))
    return _salted(digits, salt)


def _digit_tables() -> tuple[Keys, Keys]:
    """For 0 to 9999: its four ASCII digits as a word, and the bits that its leading zeros take."""
    values = np.arange(10**4)
    digits = sum((values // 10 ** (3 - place) % 10 + 48) << 8 * place for place in range(4))
    zeros = sum(values < 10**place for place in (1, 2, 3))
    return np.asarray(digits, np.uint64), np.asarray(8 * zeros, np.uint64)


_DIGITS, _LEADING_BITS = _digit_tables()


def _salted(sums: Keys, salt: Keys) -> Keys:
    sums ^= salt
    return np.maximum(mix(sums), _1, out=sums)


def _bounds(data: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    ends = (np.frombuffer(data, np.uint8, len(data) - 7) == 0).nonzero()[0]
    starts = np.zeros(len(ends), np.intp)
    np.add(ends[:-1], 1, out=starts[1:])
    return starts, ends


def _sums(data: bytes, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> Keys:
    word_at: Keys = np.ndarray(len(data) - 7, "<u8", data, 0, (1,))
    lengths = ends - starts
    sums = word_at[starts]
    sums &= _MASKS.take(lengths, mode="clip")
    long = (lengths > 8).nonzero()[0]
    if len(long):
        counts = (lengths[long] - 1) >> 3
        firsts = counts.cumsum() - counts
        places = np.arange(1, firsts[-1] + counts[-1] + 1) - firsts.repeat(counts)
        offsets = starts[long].repeat(counts) + 8 * places
        words = word_at[offsets] & _MASKS.take(ends[long].repeat(counts) - offsets, mode="clip")
        sums[long] += np.add.reduceat(mix(words + places.view(np.uint64) * _STEP), firsts)
    return sums


def _oddly_spelled(
    data: bytes, starts: NDArray[np.intp], ends: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Every value that `category` would change, and few others."""
    pair_at: NDArray[np.uint16] = np.ndarray(len(data) - 1, "<u2", data, 0, (1,))
    odd = _BY_FIRST.take(np.frombuffer(data, np.uint8).take(starts))
    odd &= _BY_LAST.take(pair_at[ends - 2])
    for sign, pattern in _EXPONENTS.items():
        if sign in data and (found := [match.start() for match in pattern.finditer(data)]):
            odd[ends.searchsorted(found)] = 1
    return odd.nonzero()[0]


def _respell(
    data: bytes,
    starts: NDArray[np.intp],
    ends: NDArray[np.intp],
    odd: NDArray[np.intp],
    sums: Keys,
    lengths: NDArray[np.intp],
) -> None:
    bounds = zip(starts[odd].tolist(), ends[odd].tolist(), strict=True)
    written = [data[start:end] for start, end in bounds]
    spelled = {}
    for value in dict.fromkeys(written):
        try:
            text = category(value.decode("utf-8", "surrogatepass"))
        except BadCell as error:
            raise BadCell(str(error), int(odd[written.index(value)])) from None
        spelled[value] = text.encode("utf-8", "surrogatepass")
    if any(old != new for old, new in spelled.items()):
        data = b"\0".join(map(spelled.__getitem__, written)) + _PADDING
        starts, ends = _bounds(data)
        sums[odd], lengths[odd] = _sums(data, starts, ends), ends - starts
