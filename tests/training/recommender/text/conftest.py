import json

import numpy as np
import polars as pl
import pytest
import torch

import rankline

KINDS = ["tea", "wool", "ink", "oak"]
WORDS = [*KINDS, "red", "blue", "large", "small", ".", ",", "[", "]", "sep"]


@pytest.fixture(scope="module", autouse=True)
def cache_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def make_encoder():
    """Writes a tiny untrained BERT, with sentence-transformers' files if given a pooling config."""
    import transformers

    def make(folder, pooling=None, seed=0):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained(folder)
        config = transformers.BertConfig(
            vocab_size=len(words),
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            max_position_embeddings=16,
        )
        torch.manual_seed(seed)
        transformers.BertModel(config).save_pretrained(folder)
        if pooling is not None:
            steps = {"": "Transformer", "1_Pooling": "Pooling"}
            modules = [{"path": p, "type": f"sentence_transformers.{t}"} for p, t in steps.items()]
            (folder / "modules.json").write_text(json.dumps(modules))
            (folder / "1_Pooling").mkdir()
            (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_encoder(make_encoder, tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"), {"pooling_mode": "mean"})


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
