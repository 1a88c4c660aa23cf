"""A feed with several labels and side files, and the runs that the tests here share."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

import rankline

LABELS = ["click", "like", "purchase", "revenue"]
SETTINGS = {"labels.purchase.given": "click", "labels.revenue.given": "purchase", "epochs": 1}
USERS, ITEMS = 200, 40


@dataclass
class Feed:
    log: pl.DataFrame
    users: pl.DataFrame
    items: pl.DataFrame

    def joined(self, rows):
        return rows.join(self.users, "user_id", "left").join(self.items, "item_id", "left")

    def train(self, out, log=None, **options):
        given = {"users": self.users, "items": self.items, "settings": SETTINGS} | options
        log = self.log if log is None else log
        return rankline.train(log, out, columns=rankline.Columns(label=LABELS), quiet=True, **given)


@pytest.fixture(scope="session")
def feed():
    """Clicks follow the user's segment, likes the item's mood, and purchases its price."""
    random, rows = np.random.default_rng(0), 16_000
    segments, topics = random.integers(3, size=USERS), np.arange(ITEMS) % 3
    cheerful, prices = np.arange(ITEMS) % 4 == 0, random.uniform(2, 40, ITEMS).round(2)
    user, item = random.integers(USERS, size=rows), random.integers(ITEMS, size=rows)
    tab, position = random.integers(2, size=rows), random.integers(1, 6, rows)
    chance = np.where(segments[user] == topics[item], 0.7, 0.15) * (1 - 0.4 * tab) / position**0.5
    click = random.random(rows) < chance
    purchase = click & (random.random(rows) < 0.8 - prices[item] / 60)
    log = {
        "time": 1_700_000_000 + 60 * np.arange(rows),
        "user_id": [f"u{n}" for n in user],
        "item_id": [f"i{n}" for n in item],
        "tab": np.array(["home", "search"])[tab],
        "position": position,
        "length": 10.5 + item % 7,
        "click": click.astype(int),
        "like": (random.random(rows) < np.where(cheerful[item], 0.3, 0.03)).astype(int),
        "purchase": pl.Series(purchase.astype(int)).set(pl.Series(~click), None),
        "revenue": purchase * prices[item],
    }
    users = {
        "user_id": [f"u{n}" for n in range(USERS)],
        "segment": [f"s{n}" for n in segments],
        "age": random.integers(18, 80, USERS),
    }
    items = {
        "item_id": [f"i{n}" for n in range(ITEMS)],
        "topic": [f"t{n}" for n in topics],
        "tags": ["new|cheerful" if own else "plain" for own in cheerful],
        "price": prices,
    }
    return Feed(*map(pl.DataFrame, (log, users, items)))


@pytest.fixture(scope="session")
def goal_runs(feed, tmp_path_factory):
    root = tmp_path_factory.mktemp("goals")
    return {name: feed.train(root / name, recipe=name) for name in ("dlrm", "dlrm-dynamic", "mmoe")}


@pytest.fixture(scope="session")
def first_run(feed, tmp_path_factory):
    """A recommender whose item file lacks `tags`."""
    clicks = feed.log.filter(click=1).select("user_id", "item_id", "time")
    settings = {
        "refit": False,
        "serve": "models",
        "candidates": 24,
        "exclude_seen": False,
        "retrieval": {"epochs": 1, "max_length": 8, "width": 16},
        "ranker": {"epochs": 1, "keep": "always"},
    }
    out, items = tmp_path_factory.mktemp("first") / "run", feed.items.drop("tags")
    return rankline.train(clicks, out, items=items, settings=settings, quiet=True)
