"""What the list rules gain and cost, on the bundled Online Retail: python -m benchmarks.lists

The default recipe is trained without each customer's last basket, which is then the test.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import rankline
from rankline_contract.catalogue.items import Catalogue
from rankline_training.reading import read_events
from rankline_training.recommender.evaluation.metrics import ndcg_of_each

_DATA = Path(rankline.__file__).parent / "data" / "online-retail"
_AUDIENCE, _PROMOTED = 50, 20

Case = tuple[str, list[str], int]


def ndcg(found: list[str], wanted: list[str]) -> float:
    return float(ndcg_of_each([np.array(found, str)], [np.array(wanted)])[0])


def baskets(served: Any, cases: list[Case]) -> None:
    print("| Items in `basket` | With it | The history alone | Popular |")
    for size in (1, 3, 1_000):
        random, scores = np.random.default_rng(0), []
        for user, items, at in (case for case in cases if len(case[1]) > 1):
            wanted, *rest = random.permutation(items).tolist()
            lists = (
                served.recommend(user, basket=rest[:size], time=at),
                served.recommend(user, exclude=rest[:size], time=at),
                served.trending(exclude=rest[:size], time=at),
            )
            scores.append([ndcg(each.ids, [wanted]) for each in lists])
        gains = np.array(scores)[:, 0] - np.array(scores)[:, 1]
        error = (
            f"{len(gains):,} baskets, and the gain's error is {gains.std() / len(gains) ** 0.5:.3f}"
        )
        print(f"| {size} |", *(f"{mean:.3f} |" for mean in np.mean(scores, 0)), error)


def variety(
    served: Any, cases: list[Case], catalogue: Catalogue, bought: dict[str, set[str]]
) -> None:
    print("| Rule | NDCG@10 | Bought before | Lists with near twins | Distinct items |")
    for rule in (
        {},
        *({"diversity": d} for d in (0.2, 0.5, 0.8)),
        *({"max_seen": n} for n in (5, 2, 0)),
    ):
        rows, shown = [], set()
        for user, items, at in cases:
            ids = served.recommend(user, time=at, **rule).ids
            words = [
                set((catalogue.attributes.title_of(catalogue.index[i]) or i).split()) for i in ids
            ]
            twins = any(sum(len(one & other) >= 2 for other in words) >= 3 for one in words)
            rows.append((ndcg(ids, items), len(bought[user].intersection(ids)) / len(ids), twins))
            shown.update(ids)
        quality, repeats, twins = np.mean(rows, 0)
        print(f"| {rule} | {quality:.3f} | {repeats:.0%} | {twins:.0%} | {len(shown):,} |")


def similar(served: Any, catalogue: Catalogue, log: pl.DataFrame) -> None:
    """Stock codes are given out by product range, and neither way reads them."""
    counts = log.filter(pl.col("item").str.contains(r"^\d{5}"))["item"].value_counts()
    print("| Events | In its range, by vectors alone | With text and attributes |")
    for low, high in ((1, 5), (6, 100), (101, 10**9)):
        shares = []
        for item in counts.filter(pl.col("count").is_between(low, high))["item"]:
            cosines = catalogue.vectors @ catalogue.vectors[catalogue.index[item]]
            nearest = [catalogue.ids[other] for other in (-cosines).argsort()[1:11]]
            near = {str(int(item[:5]) + step) for step in range(-10, 11)}
            shares.append(
                [
                    np.mean([i[:5] in near for i in ids])
                    for ids in (nearest, served.similar(item).ids)
                ]
            )
        print(f"| {low} to {high} |", *(f"{mean:.0%} |" for mean in np.mean(shares, 0)))


def audience(served: Any, cases: list[Case], log: pl.DataFrame) -> None:
    wanted = {user: set(items) for user, items, _ in cases}
    shares = []
    for item in log["item"].value_counts().sort("count", "item").tail(_PROMOTED)["item"]:
        best = served.audience(item, k=_AUDIENCE, user_ids=wanted)["user_id"]
        shares.append(
            [np.mean([item in wanted[user] for user in users]) for users in (best, wanted)]
        )
    print(
        "Next baskets with the item: {:.1%} of an audience, {:.1%} of all".format(
            *np.mean(shares, 0)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, help="Keep the release here, or use the one that is."
    )
    options = parser.parse_args()
    events, last = read_events(_DATA / "events.csv.xz").frame, pl.max("time").over("user")
    is_test = (pl.col("time") == last) & (pl.min("time").over("user") < last)
    log, test = events.filter(~is_test), events.filter(is_test)
    cases = (
        test.group_by("user", maintain_order=True)
        .agg(pl.col("item").unique(maintain_order=True), pl.first("time"))
        .rows()
    )
    with tempfile.TemporaryDirectory() as scratch:
        repository = (options.folder or Path(scratch)) / "repository"
        if not repository.exists():
            run = rankline.train(log, repository.with_name("run"), items=_DATA / "items.csv.xz")
            rankline.export(run, repository)
        served, catalogue = (
            rankline.load(repository, "none"),
            Catalogue.open(repository / "recommend/1"),
        )
        bought = {user: set(items) for user, items in log.group_by("user").agg("item").rows()}
        baskets(served, cases)
        variety(served, cases, catalogue, bought)
        similar(served, catalogue, log)
        audience(served, cases, log)


if __name__ == "__main__":
    main()
