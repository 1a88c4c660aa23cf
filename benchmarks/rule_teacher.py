"""Rule-made titles for Amazon Beauty: python -m benchmarks.rule_teacher FOLDER OUT.parquet

They show whether a user's vector steers the language model, not whether people prefer its titles.
The folder has Beauty.txt, with a user and that user's items on each line, and items.csv.gz.
"""

from __future__ import annotations

import argparse
import html
from collections import Counter
from pathlib import Path

import polars as pl

_LEAST_SHARE, _PROFILE_CATEGORIES, _HISTORY = 0.25, 3, 50
# Choices were made on these, so figures come from other users.
_DEVELOPMENT_USERS = 4_000


def beauty_items(folder: Path) -> pl.DataFrame:
    items = pl.read_csv(folder / "items.csv.gz", infer_schema=False).drop("asin")
    return items.with_columns(
        pl.col("title").map_elements(lambda text: " ".join(html.unescape(text).split()), pl.String),
        pl.col("categories").str.split("|").list.slice(1),
    )


def labels(folder: Path, users: int, development: bool = False) -> pl.DataFrame:
    """A title leads with the item's narrowest category that has a quarter of the user's history."""
    items = {id_: rest for id_, *rest in beauty_items(folder).drop_nulls().iter_rows()}
    rows = []
    for line in (folder / "Beauty.txt").read_text().splitlines():
        user, *ids = line.split()
        *history, target = [id_ for id_ in ids if id_ in items][-_HISTORY - 1 :]
        counts = Counter(name for id_ in history for name in dict.fromkeys(items[id_][1]))
        title, categories = items[target]
        liked = [name for name in categories if counts[name] >= _LEAST_SHARE * len(history)]
        rows.append(
            {
                "user_id": user,
                "title_list": [items[id_][0] for id_ in history],
                "item_id_list": history,
                "original_title": title,
                "original_description": ", ".join(categories),
                "user_profile": ", ".join(n for n, _ in counts.most_common(_PROFILE_CATEGORIES)),
                "response": f"{liked[-1]}: {title}" if liked else title,
            }
        )
    everyone = pl.DataFrame(rows)
    tried = everyone.sample(_DEVELOPMENT_USERS, seed=0, shuffle=True)
    others = everyone.join(tried, "user_id", "anti", maintain_order="left")
    return (tried if development else others).sample(users, seed=0, shuffle=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--users", type=int, default=3_000)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--items", type=Path, help="Also write an item file like the labels' text.")
    options = parser.parse_args()
    labels(options.folder, options.users, options.development).write_parquet(options.out)
    if options.items:
        beauty_items(options.folder).write_parquet(options.items)


if __name__ == "__main__":
    main()
