import numpy as np
import polars as pl
import pytest

import rankline

KINDS = ["tea", "wool", "ink", "oak"]
WORDS = [*KINDS, "red", "blue", "large", "small"]


@pytest.fixture(scope="session")
def shop_items():
    """Eight items of each kind. Only the title tells the kind, and the first has none."""
    rows = [
        {
            "sku": f"{kind}{n}",
            "title": f"{WORDS[4 + n % 2]} {kind} {WORDS[6 + n // 4]}" if n else None,
            "price": n + 0.5,
        }
        for kind in KINDS
        for n in range(8)
    ]
    return pl.DataFrame(rows)


@pytest.fixture(scope="session")
def train_shop(shop_items):
    """Each customer keeps to one kind."""
    random = np.random.default_rng(0)
    rows = [(f"u{u}", f"{KINDS[u % 4]}{n}") for u in range(80) for n in random.permutation(8)[:6]]
    log = pl.DataFrame(rows, ["user", "sku"], orient="row")

    def train(out, recipe, settings=None, items=shop_items, **options):
        small = {
            "retrieval": {"epochs": 5, "width": 16, "blocks": 1, "max_length": 8, "dropout": 0.1}
        }
        options |= {"items": items, "recipe": recipe, "settings": small | (settings or {})}
        return rankline.train(log, out, quiet=True, **options)

    return train
