"""A setting that no machine can honour gets an error that names it."""

import pytest
import torch

import rankline
from rankline_contract.errors import ConfigError
from rankline_training.clicks.config import ClickRecipe
from rankline_training.config.loading import load
from rankline_training.fit.memory import fitting_in_memory
from rankline_training.recommender.config import RECIPES, Recipe

HUGE = 10**11
SIZES = [
    "width",
    "blocks",
    "heads",
    "max_length",
    "epochs",
    "effort",
    "loss.count",
    "loss.hard_count",
]


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        *(("default", f"retrieval.{name}={HUGE}") for name in SIZES),
        *(("default", f"ranker.{name}={HUGE}") for name in ("width", "hidden", "learning_rate")),
        *(("dlrm", f"{name}={HUGE}") for name in ("width", "cross_layers", "cross_rank")),
        ("dlrm", f"top=[8, {HUGE}]"),
        ("default", "retrieval.max_length=1000000"),
        ("llm-id", f"retrieval.backbone.config={{num_hidden_layers: {HUGE}}}"),
    ],
)
def test_an_absurd_size_is_refused_at_once(command, tmp_path, recipe, setting):
    (log := tmp_path / "log.csv").write_text("user,item\nu,i\n")
    done = command("train", log, "--out", tmp_path / "run", "--recipe", recipe, "--set", setting)
    assert done.returncode == 2 and setting.split("=")[0].split(".")[-1] in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "recipe"), [(ClickRecipe, {}), *((Recipe, recipe) for recipe in RECIPES.values())]
)
def test_no_number_may_overflow(kind, recipe):
    for name in kind.setting_names():
        try:
            value = load(kind, {"": recipe}, "", {name: 10**30}).model_dump()
        except ConfigError:
            continue
        for part in name.split("."):
            value = value[part]
        assert isinstance(value, str | tuple), name


def test_sizes_that_are_too_much_together_are_refused(ring_log, tmp_path):
    settings = {"retrieval.width": 16_384, "retrieval.blocks": 256}
    with pytest.raises(ConfigError, match=r"GiB.*retrieval\.width or retrieval\.blocks"):
        rankline.train(ring_log(users=5), tmp_path / "run", settings=settings)


def test_a_failed_allocation_is_explained():
    with pytest.raises(ConfigError, match="out of memory"), fitting_in_memory({}):
        torch.empty(1 << 60, dtype=torch.uint8)
