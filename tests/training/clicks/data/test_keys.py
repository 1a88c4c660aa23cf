import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.base.cells import WORDS, BadCell, category
from rankline_contract.keys import hash_cells, hash_codes, hash_values, salts

quick = settings(derandomize=True, deadline=None, max_examples=120)


def mix(value):
    value %= 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def documented_key(feature, text):
    data = category(text.replace("\0", "")).encode()
    if not data:
        return 0
    first, *rest = (int.from_bytes(data[n : n + 8], "little") for n in range(0, len(data), 8))
    total = first + sum(mix(word + n * 0x9E3779B97F4A7C15) for n, word in enumerate(rest, 1))
    salt = int.from_bytes(hashlib.blake2b(feature.encode(), digest_size=8).digest(), "little")
    return max(1, mix(salt ^ total % 2**64))


@pytest.mark.parametrize(
    ("feature", "value", "key"),
    [
        ("C1", "68fd1e64", 0x3EB5CBB02BC3E3CE),
        ("C2", "68fd1e64", 0xEB729540FD0D0A37),
        ("sku", "007", 0x01B2077D6B2C8C9E),
        ("sku", "7", 0xA89D1D0F59337BF2),
        ("sku", "123456789", 0xEDD3E6ECECA9F494),
        ("größe", "a value of more than two words, 中", 0x903C493000485D58),
    ],
)
def test_version_1_of_the_hash_never_changes(feature, value, key):
    assert hash_values(feature, [value]).tolist() == [key] == [documented_key(feature, value)]


PIECES = st.sampled_from(
    [*WORDS, *" \t\xa0\0.,-0017eé中\u0301", ".0", "e-5", "e-07", '="', '"', "x" * 9]
)


@quick
@given(st.lists(st.lists(PIECES, max_size=4).map("".join) | st.text(max_size=30), max_size=12))
def test_the_vectorised_hash_is_the_documented_one(texts):
    try:
        expected = [documented_key("f", text) for text in texts]
    except BadCell:
        with pytest.raises(BadCell):
            hash_values("f", texts)
    else:
        assert hash_values("f", texts).tolist() == expected


@quick
@given(st.lists(st.integers(0, 18).flatmap(lambda n: st.integers(-5, 10**n)), min_size=1))
def test_integer_codes_hash_as_their_text(codes):
    salt = salts(["a", "b"])
    expected = hash_cells([str(code) for code in codes for _ in salt], salt)
    assert (hash_codes(np.array([codes, codes]).T, salt) == expected).all()


def test_spellings_of_one_value_share_a_key_and_no_others_do():
    groups = [
        [None, "", " ", "NULL", "\\N", float("nan")],
        [17850, "17850", 17850.0, "17850.0", "17850,00", " 17850\t", '="17850"'],
        ["Köln", "Ko\u0308ln"],
        [True, "true", "True", 1, "1", 1.0],
        [False, "FALSE", 0, "0", -0.0, "-0.0"],
        [0.00001, "1e-05", "1e-5", "0.00001"],
        [12345678901234567890, "12345678901234567890"],
        *([value] for value in ["007", "7", "1.10", "1.1", "12e45678", "12345678901234567891"]),
    ]
    keys = [set(hash_values("f", group).tolist()) for group in groups]
    assert keys[0] == {0} and [len(found) for found in keys] == [1] * len(groups)
    assert len(set.union(*keys)) == len(groups)
    assert hash_values("f", ["a"]) != hash_values("g", ["a"])


@pytest.mark.parametrize("value", ["1.23457E+19", "9007199254740993.0", 1.2e19])
def test_an_id_that_lost_digits_is_refused(value):
    with pytest.raises(BadCell, match="lost digits") as caught:
        hash_values("f", ["a", None, value])
    assert caught.value.index == 2


def test_similar_values_get_distinct_and_even_keys():
    keys = hash_values("f", [f"{a:08}{b:08}{a:08}" for a in range(200) for b in range(200)])
    assert len(np.unique(keys)) == len(keys)
    ones = np.unpackbits(keys.view(np.uint8).reshape(-1, 8), axis=1).mean(axis=0)
    assert np.abs(ones - 0.5).max() < 0.012
