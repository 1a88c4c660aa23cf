"""Labels whose title leads with the colour that the user buys."""

import numpy as np
import polars as pl
import pytest

import rankline

KINDS, COLOURS = ["tea", "wool", "ink", "oak"], ["red", "blue"]


@pytest.fixture(scope="session")
def shop_items():
    """Each kind comes in red, in blue, and in a large size that has both."""
    rows = [(f"{c}-{kind}", f"{c} {kind}", c) for kind in KINDS for c in COLOURS]
    rows += [(kind, f"large {kind}", "red blue") for kind in KINDS]
    return pl.DataFrame([*rows, ("bare", None, "x")], ["sku", "title", "description"], orient="row")


@pytest.fixture(scope="session")
def shop_log():
    random = np.random.default_rng(0)
    rows = [
        (f"u{user}", item)
        for user in range(300)
        for item in [
            *(f"{COLOURS[user % 2]}-{kind}" for kind in random.permutation(KINDS)[:3]),
            str(random.choice(KINDS)),
        ]
    ]
    return pl.DataFrame([("u0", "bare"), *rows], ["user", "sku"], orient="row")


@pytest.fixture(scope="session")
def labels(shop_log):
    rows = []
    for user, items in shop_log.group_by("user", maintain_order=True).agg("sku").iter_rows():
        colour, title = items[-2].partition("-")[0], f"large {items[-1]}"
        rows.append(
            {
                "title_list": [item.replace("-", " ") for item in items[-4:-1]],
                "item_id_list": items[-4:-1],
                "original_title": title,
                "original_description": "red blue",
                "user_profile": colour,
                "prompt1": "For",
                "prompt2": f"About: red blue Title: {title}:",
                "response": f"{colour} {title}",
                "user_id": user,
            }
        )
    return pl.DataFrame(rows)


@pytest.fixture(scope="session")
def small(tiny_writer, tiny_encoder):
    return {
        "language_model": str(tiny_writer),
        "encoder": str(tiny_encoder),
        **dict.fromkeys(("title_tokens", "description_tokens", "profile_tokens", "max_length"), 6),
        "width": 16,
        "epochs": 8,
        "batch_size": 16,
        "learning_rate": 0.01,
        "precision": "fp32",
    }


@pytest.fixture(scope="session")
def train_titles(labels, small):
    def train(out, settings=None, data=labels, **options):
        settings = small | (settings or {})
        return rankline.train(
            data, out, recipe="hllm-creator", settings=settings, quiet=True, **options
        )

    return train


@pytest.fixture(scope="module")
def shop_run(shop_log, shop_items, tmp_path_factory):
    out = tmp_path_factory.mktemp("shop") / "run"
    return rankline.train(shop_log, out, items=shop_items, recipe="popular", quiet=True)
