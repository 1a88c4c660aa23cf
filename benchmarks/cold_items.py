"""How well each recipe finds products that it never trained on, once an item file adds them.

python -m benchmarks.cold_items
"""

from __future__ import annotations

import argparse
import lzma
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import rankline
from rankline_contract.base.files import write_json
from rankline_contract.recommender.mapping import map_history
from rankline_contract.recommender.query import Query
from rankline_training.config.loading import parse_overrides
from rankline_training.export.new_items import read_item_file, with_items
from rankline_training.reading import read_events
from rankline_training.recommender.data.split import Case
from rankline_training.recommender.evaluation.backtest import Backtest
from rankline_training.recommender.evaluation.lists import RETRIEVAL, top_lists
from rankline_training.recommender.evaluation.metrics import TOP, ndcg_of_each
from rankline_training.recommender.models.graphs import EagerEngine
from rankline_training.recommender.run import Run

BUNDLED = Path(rankline.__file__).parent / "data" / "online-retail"
ITEMS = BUNDLED / "items.csv.xz"
_PARTS = 10


@dataclass(frozen=True)
class Shop:
    log: pl.DataFrame
    """The events of the products that stay."""
    items: pl.DataFrame
    removed: list[str]
    requests: pl.DataFrame
    """For each customer: the earlier purchases of products that stay, and the last basket."""


def _is_held_out() -> pl.Expr:
    time = pl.col("time")
    return (time == time.max().over("user")) & (time > time.min().over("user"))


def open_shop(validation: bool) -> Shop:
    """For `validation` every last basket is gone first, and another tenth is removed."""
    log = read_events(BUNDLED / "events.csv.xz").frame.sort("time", maintain_order=True)
    if validation:
        log = log.filter(~_is_held_out())
    items = pl.read_csv(lzma.decompress(ITEMS.read_bytes()), infer_schema=False)
    shuffled = np.random.default_rng(0).permutation(sorted(items["StockCode"])).tolist()
    removed = shuffled[int(validation) :: _PARTS]
    stays = ~pl.col("item").is_in(removed)
    last = log.filter(_is_held_out()).group_by("user")
    earlier = log.filter(~_is_held_out() & stays).group_by("user").agg("item", "time")
    requests = earlier.join(last.agg(basket="item", now=pl.col("time").first()), "user")
    known_items = items.filter(~pl.col("StockCode").is_in(removed))
    return Shop(log.filter(stays), known_items, removed, requests.sort("user"))


def cases_of(shop: Shop, eager: EagerEngine) -> list[Case]:
    catalogue, cases = eager.pipeline.catalogue, []
    for _, items, times, basket, now in shop.requests.iter_rows():
        query = Query(map_history(catalogue, None, items, times), time=now)
        cases.append(Case(query, np.unique(catalogue.look_up(basket)[0])))
    return cases


def ndcg(lists: list[np.ndarray], targets: list[np.ndarray]) -> float:
    """The mean over the customers who have a target."""
    rows = [row for row, found in enumerate(targets) if len(found)]
    return ndcg_of_each([lists[row] for row in rows], [targets[row] for row in rows]).mean()


def measure(shop: Shop, recipe: str, settings: dict[str, object], folder: Path) -> dict[str, float]:
    started = time.process_time()
    options = {"recipe": recipe, "settings": {"refit": False, **settings}, "items": shop.items}
    run = Run.open(rankline.train(shop.log, folder / "run", **options))
    seconds = time.process_time() - started
    before = run.eager()
    table = read_item_file(run, before.pipeline.catalogue, ITEMS, print)
    after = with_items(run, before.pipeline.catalogue, table, folder / "grown", print).eager()
    catalogue = after.pipeline.catalogue
    assert not any(item in before.pipeline.catalogue.index for item in shop.removed)

    cases, removed = cases_of(shop, after), catalogue.look_up(shop.removed)[0]
    cold = [Case(case.query, np.intersect1d(case.targets, removed)) for case in cases]
    cold = [case.asking(candidates=shop.removed) for case in cold if len(case.targets)]
    answers = after.run(after.pipeline.rank([case.query for case in cold]))
    found = [catalogue.look_up(answer.item_ids[:TOP])[0] for answer in answers]
    recalls = [np.isin(case.targets, top).mean() for case, top in zip(cold, found, strict=True)]

    old_lists, new_lists = (
        top_lists(Backtest(eager), cases, [RETRIEVAL])[RETRIEVAL] for eager in (before, after)
    )
    baskets = [case.targets for case in cases]
    warm = [np.setdiff1d(basket, removed) for basket in baskets]
    return {
        "recall@10 among new": np.mean(recalls),
        "standard error": np.std(recalls) / len(recalls) ** 0.5,
        "times chance": np.mean(recalls) / (TOP / len(removed)),
        "known ndcg@10": ndcg(old_lists, warm),
        "basket ndcg@10 before": ndcg(old_lists, baskets),
        "basket ndcg@10 after": ndcg(new_lists, baskets),
        "new share of top 10": np.isin(np.concatenate(new_lists), removed).mean(),
        "customers": len(cases),
        "customers with new": len(cold),
        "training CPU seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["hllm", "two-tower", "hstu", "llm-id"])
    parser.add_argument("--validation", action="store_true", help="for choosing settings")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("build/cold_items.json"))
    options = parser.parse_args()
    shop, results = open_shop(options.validation), {}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            figures = measure(shop, recipe, parse_overrides(options.set), Path(scratch))
        results[recipe] = {name: round(float(value), 4) for name, value in figures.items()}
        write_json(options.out, results)
        print(recipe, results[recipe], flush=True)


if __name__ == "__main__":
    main()
