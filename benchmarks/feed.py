"""A seeded feed whose users' tastes are known, to show that a ranker can learn from its own lists.

python -m benchmarks.feed [--seeds 3] [--lists 6000]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import rankline

from .servers import WRITE_KEY, rankline_server

USERS, ITEMS, TOPICS, SHOWN = 300, 60, 4, 10
DEVICES = ("phone", "desk")
# The chance that a user looks at each position.
SEEN = 1 / np.arange(1, SHOWN + 1)
LEFT_OUT = {
    "ranker": (),
    "without the position": ("position",),
    "without the history's features": ("retrieval_score", "times_seen"),
}
SMALL_RECOMMENDER = {
    "refit": False,
    "serve": "models",
    "retrieval": {"epochs": 4, "max_length": 16, "width": 16},
    "ranker": None,
    "exclude_seen": False,
}


@dataclass
class Feed:
    segments: np.ndarray
    topics: np.ndarray
    prices: np.ndarray
    quality: np.ndarray

    @classmethod
    def seeded(cls, seed: int) -> Feed:
        random = np.random.default_rng(seed)
        kinds = random.integers(TOPICS, size=USERS), np.arange(ITEMS) % TOPICS
        return cls(*kinds, random.lognormal(2, 0.6, ITEMS).round(2), random.normal(0, 0.8, ITEMS))

    def appeal(self, users: np.ndarray | int, items: np.ndarray) -> np.ndarray:
        """The chance of a click, if the item is looked at."""
        logits = self.quality[items] + 1.5 * (self.segments[users] == self.topics[items]) - 1.5
        return 1 / (1 + np.exp(-logits))

    def users(self) -> pl.DataFrame:
        segments = [f"s{segment}" for segment in self.segments]
        return pl.DataFrame({"user_id": [f"u{n}" for n in range(USERS)], "segment": segments})

    def items(self) -> pl.DataFrame:
        columns = {"topic": [f"t{topic}" for topic in self.topics], "price": self.prices}
        return pl.DataFrame({"item_id": [f"i{n}" for n in range(ITEMS)], **columns})

    def events(self, seed: int) -> pl.DataFrame:
        """From before the feed existed. They show the users' topics, and nothing of quality."""
        random = np.random.default_rng(seed)
        users = np.arange(USERS).repeat(12)
        own = self.segments[users] + TOPICS * random.integers(ITEMS // TOPICS, size=len(users))
        items = np.where(
            random.random(len(users)) < 0.7, own, random.integers(ITEMS, size=len(users))
        )
        times = 1_700_000_000 + random.integers(10**6, size=len(users))
        return pl.DataFrame(
            {
                "user_id": [f"u{n}" for n in users],
                "item_id": [f"i{n}" for n in items],
                "time": times,
            }
        )

    def visit(self, client: rankline.Client, lists: int, seed: int) -> None:
        """Users ask for lists, and click on some of what they look at."""
        random, events = np.random.default_rng(seed), []
        for user in random.integers(USERS, size=lists).tolist():
            context = {"device": DEVICES[random.integers(2)]}
            reply = client.recommend(f"u{user}", k=SHOWN, context=context)
            chances = SEEN * self.appeal(user, numbers_of(reply.ids))
            clicked = np.array(reply.ids)[random.random(SHOWN) < chances].tolist()
            events += [reply.event(item, "click", user_id=f"u{user}") for item in clicked]
            if len(events) >= 200:
                client.add_events(events)
                events = []
        client.add_events(events)

    def clicks_a_list(self, recommend: Callable[..., rankline.Recommendations]) -> float:
        """Expected, and so free of noise."""
        lists = (recommend(f"u{user}", k=SHOWN).ids for user in range(USERS))
        return float(
            np.mean([SEEN @ self.appeal(u, numbers_of(ids)) for u, ids in enumerate(lists)])
        )


def numbers_of(ids: list[str]) -> np.ndarray:
    return np.array([int(id_[1:]) for id_ in ids])


def close_the_loop(
    folder: Path, seed: int, lists: int, left_out: dict[str, tuple[str, ...]]
) -> dict[str, float]:
    feed, repository, dump = Feed.seeded(seed), folder / "repository", folder / "shown.parquet"
    settings = SMALL_RECOMMENDER | {"seed": seed}
    run = rankline.train(
        feed.events(seed), folder / "run", items=feed.items(), settings=settings, quiet=True
    )
    rankline.export(run, repository, quiet=True)
    with (
        rankline_server(repository, "local", 1, "--shown-log", folder / "shown.jsonl") as server,
        rankline.Client(server.url, api_key=WRITE_KEY) as client,
    ):
        feed.visit(client, lists, seed)
    found = {"the order that was shown": feed.clicks_a_list(rankline.load(repository).recommend)}
    command = "impressions", "dump", "--repository", str(repository), "--out", str(dump)
    subprocess.run([sys.executable, "-m", "rankline", *command], check=True, capture_output=True)
    for name, ignored in left_out.items():
        own = {"seed": seed, "features.ignore": ignored}
        ranker = rankline.train(dump, folder / name, settings=own, quiet=True)
        rankline.export(run, repository, ranker=ranker, force=True, quiet=True)
        found[name] = feed.clicks_a_list(rankline.load(repository).recommend)
    appeal = feed.appeal(np.arange(USERS)[:, None], np.arange(ITEMS))
    return found | {"the best order": float((-np.sort(-appeal)[:, :SHOWN] @ SEEN).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lists", type=int, default=6_000)
    options, rounds = parser.parse_args(), []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(close_the_loop(Path(folder), seed, options.lists, LEFT_OUT))
    for name in rounds[0]:
        print(f"| {name} | {' | '.join(f'{each[name]:.3f}' for each in rounds)} |")


if __name__ == "__main__":
    main()
