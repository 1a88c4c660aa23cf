"""However little a log holds, it trains and serves, or is refused with the cause."""

import numpy as np
import polars as pl
import pytest

import rankline
from rankline_contract.errors import DataError


@pytest.mark.parametrize("seed", range(8))
def test_a_tiny_random_log_is_served_or_refused(seed, tmp_path):
    random = np.random.default_rng(seed)
    rows, users, items, times = (
        int(random.choice(sizes)) for sizes in ([6, 90], [1, 9], [1, 12], [3, 50])
    )
    log = pl.DataFrame(
        {
            "user": random.integers(users, size=rows),
            "item": random.integers(items, size=rows),
            "time": 1_600_000_000 + random.integers(times, size=rows),
            "kind": random.choice(["view", "purchase"], rows),
        }
    )
    settings = {
        "retrieval": {
            "epochs": 1,
            "width": 8,
            "model": random.choice(["hstu", "sasrec", "two-tower"]).item(),
        },
        "ranker": {"epochs": 1, "keep": "always"},
        "split.method": random.choice(["last-basket", "last-item", "time"]).item(),
    }
    columns = rankline.Columns(event="kind" if seed % 2 else None)
    try:
        run = rankline.train(log, tmp_path / "run", settings=settings, columns=columns, quiet=True)
    except DataError as error:
        assert "nothing to" in str(error)
        return
    rankline.export(run, tmp_path / "repository")
    reply = rankline.load(tmp_path / "repository").recommend(
        log["user"][0], k=50, exclude_seen=False
    )
    assert reply.source == "model" and set(reply.ids) == set(log["item"].cast(pl.String))
