"""Write Criteo-shaped click data of any size: python benchmarks/click_data.py OUT --rows N

Categories follow Zipf's law. A click depends on single features, which logistic regression can
learn, and on products of pairs of features, which it cannot.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from rankline_contract.keys import mix

COUNTS = 13
# From a handful of values to millions, as in the real log.
SIZES = (
    *(1500, 600, 10_000_000, 2_000_000, 300, 24, 12_000, 600, 4, 90_000, 5500, 8_000_000, 3000),
    *(27, 15_000, 5_000_000, 10, 5500, 2000, 4, 7_000_000, 18, 15, 280_000, 100, 140_000),
)
PAIRS = ((5, 13), (16, 21), (22, 24), (1, 4))
OFTEN_MISSING = (2, 3, 11, 15, 18, 19, 20, 23, 25)
ZIPF = 1.1
BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class Clicks:
    """`counts` is NaN and `codes` 0 where a value is missing. `chance` is the true probability."""

    labels: np.ndarray
    counts: np.ndarray
    codes: np.ndarray
    chance: np.ndarray


def cardinalities(most: int) -> np.ndarray:
    return np.minimum(SIZES, most)


def _scrambled(codes: np.ndarray, salt: int) -> np.ndarray:
    return mix(codes.astype(np.uint64) + np.uint64((salt + 1) << 40))


def _effect(codes: np.ndarray, salt: int) -> np.ndarray:
    """A fixed number from -1 to 1 for each code, whatever the seed."""
    return _scrambled(codes, salt).view(np.int64) / 2.0**63


def generate(rows: int, seed: int = 0, most: int = 100_000) -> Iterator[Clicks]:
    """Blocks of rows. The seed draws the rows; all seeds share one rule for clicks."""
    sizes = cardinalities(most)
    for block, start in enumerate(range(0, rows, BLOCK_ROWS)):
        random, size = np.random.default_rng([seed, block]), min(BLOCK_ROWS, rows - start)
        draws = random.random((size, len(sizes)))
        codes = ((1 + draws * (sizes ** (1 - ZIPF) - 1)) ** (1 / (1 - ZIPF))).astype(np.int64)
        codes = codes.clip(1, sizes - 1)
        codes[:, OFTEN_MISSING] *= random.random((size, len(OFTEN_MISSING))) > 0.2
        levels = random.standard_normal((size, COUNTS))
        counts = np.floor(np.exp(1.5 * levels + np.linspace(0, 5, COUNTS)))
        counts[random.random(counts.shape) < np.linspace(0.4, 0, COUNTS)] = np.nan
        logit = -1.6 + 0.4 * levels[:, -1] - 0.3 * levels[:, -2]
        for feature in range(len(sizes)):
            logit += 0.2 * _effect(codes[:, feature], feature)
        for left, right in PAIRS:
            signs = [np.sign(_effect(codes[:, side], 100 + side)) for side in (left, right)]
            logit += 0.7 * signs[0] * signs[1]
        chance = 1 / (1 + np.exp(-logit))
        yield Clicks(random.random(size) < chance, counts, codes, chance)


def _as_hex(codes: np.ndarray, feature: int) -> pl.Series:
    raw = _scrambled(codes, 200 + feature).astype(np.uint32).tobytes()
    text = pl.Series(f"C{feature + 1}", np.frombuffer(raw.hex().encode(), "S8")).cast(pl.String)
    return text.set(pl.Series(codes == 0), None)


def write_tsv(path: Path, rows: int, seed: int = 0, most: int = 100_000) -> None:
    """Raw Criteo: no header; a label, 13 counts and 26 categories in hexadecimal."""
    with Path(path).open("wb") as file:
        for clicks in generate(rows, seed, most):
            columns = [pl.Series("label", clicks.labels.astype(np.int8))]
            for index, counts in enumerate(clicks.counts.T):
                columns.append(pl.Series(f"I{index + 1}", counts, nan_to_null=True).cast(pl.Int64))
            columns += [_as_hex(codes, feature) for feature, codes in enumerate(clicks.codes.T)]
            pl.DataFrame(columns).write_csv(file, separator="\t", include_header=False)


def write_split_binary(folder: Path, rows: int, seed: int = 0, most: int = 100_000) -> None:
    """`rows` training rows, and a tenth as many each for validation and test."""
    sizes = {f"cat_{index}": int(size) for index, size in enumerate(cardinalities(most))}
    kinds = {
        name: next(kind for kind in ("int8", "int16", "int32") if size < np.iinfo(kind).max)
        for name, size in sizes.items()
    }
    numeric = [f"num_{index}" for index in range(COUNTS)]
    files = {"label": ["label"], "numerical": numeric, **{name: [name] for name in sizes}}
    parts = {"train": rows, "validation": rows // 10, "test": rows // 10}
    for number, (part, count) in enumerate(parts.items()):
        Path(folder, part).mkdir(parents=True, exist_ok=True)
        for name in files:
            Path(folder, part, f"{name}.bin").write_bytes(b"")
        for clicks in generate(count, len(parts) * seed + number, most):
            arrays = [clicks.labels, np.log(np.nan_to_num(clicks.counts) + 3).astype(np.float16)]
            arrays += map(np.ndarray.astype, clicks.codes.T, kinds.values())
            for name, array in zip(files, arrays, strict=True):
                with Path(folder, part, f"{name}.bin").open("ab") as file:
                    file.write(array.tobytes())
    spec = {
        "feature_spec": {
            "label": {"dtype": "bool"},
            **{name: {"dtype": "float16"} for name in numeric},
            **{name: {"dtype": kinds[name], "cardinality": size} for name, size in sizes.items()},
        },
        "source_spec": {
            part: [
                {"type": "split_binary", "features": list(held), "files": [f"{part}/{name}.bin"]}
                for name, held in files.items()
            ]
            for part in parts
        },
        "channel_spec": {"label": ["label"], "numerical": numeric, "categorical": list(sizes)},
        "metadata": {},
    }
    Path(folder, "feature_spec.yaml").write_text(yaml.safe_dump(spec))
    largest = {name: size - 1 for name, size in sizes.items()}
    Path(folder, "model_size.json").write_text(json.dumps(largest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a file, or a folder for --format binary")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["tsv", "binary"], default="tsv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most", type=int, default=100_000, help="values of one feature")
    options = parser.parse_args()
    write = write_tsv if options.format == "tsv" else write_split_binary
    write(options.out, options.rows, options.seed, options.most)


if __name__ == "__main__":
    main()
