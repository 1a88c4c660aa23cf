import itertools

import numpy as np
import polars as pl
import pytest

from rankline_training.clicks.data import Features, Holdout, open_rows
from rankline_training.reading import Columns


@pytest.fixture(scope="session")
def impressions():
    """A small export with one column of each usual kind."""
    random, count = np.random.default_rng(0), 400
    colours = np.array(["red", "green", "blue"])
    return pl.DataFrame(
        {
            "impression_id": [f"imp{n}" for n in range(count)],
            "time": 1_706_700_000 + 60 * np.arange(count),
            "user_id": random.integers(17_800, 17_860, count),
            "sku": random.choice(["007", "7", "café", "12345678901234567890", "B2"], count),
            "price": random.lognormal(2, 1, count).round(2),
            "age": pl.Series(random.integers(18, 80, count)).scatter([3, 50, 90, 140], None),
            "mobile": random.random(count) < 0.5,
            "tags": ["|".join(colours[random.random(3) < 0.5]) or None for _ in range(count)],
            "click": (random.random(count) < 0.3).astype(np.int8),
        }
    )


@pytest.fixture
def opened(tmp_path):
    """Open a source in a new work folder. Keywords are those of Features."""
    numbers = itertools.count()

    def run(source, *, columns=None, holdout=None, seed=0, schema=None, more=None, **features):
        folder = tmp_path / f"work{next(numbers)}"
        settings = columns or Columns(), Features(**features), Holdout(**holdout or {})
        return open_rows(source, *settings, seed, folder, schema, **more or {})

    return run


@pytest.fixture
def whole():
    """The labels, numbers and keys of all three parts, in that order."""

    def read(data):
        blocks = [part.read(0, len(part)) for part in (data.train, data.validation, data.test)]
        names = ("labels", "numbers", "keys")
        labels, *rest = (np.concatenate([getattr(b, name) for b in blocks]) for name in names)
        return [labels.squeeze(), *rest]

    return read
