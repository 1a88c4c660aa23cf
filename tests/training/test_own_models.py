"""A user's own class trains, and is served by processes that never import it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import rankline
from rankline_contract.errors import ConfigError
from rankline_training.fit.checkpoint import Checkpoint
from rankline_training.recommender.run import Run

ROOT = Path(__file__).parents[2]
MODULE = """
from pathlib import Path

import torch
from torch import nn

from rankline.models import ClickNetwork, Ranker

Path(__file__).with_name("imported").touch()


class Linear(Ranker):
    class Config(Ranker.Config):
        bias: bool = True

    def __init__(self, features, bias):
        super().__init__()
        self.weights = nn.Linear(features, 1, bias)

    def forward(self, features, items, user_attributes):
        return self.weights(features)[:, :, 0]


class ById(Linear):
    def __init__(self, features, items):
        super().__init__(features, True)


class Needy(Linear):
    def __init__(self, depth): ...


class Stray(Linear):
    Config = dict


class Untraceable(OwnModel):
    def forward(self, sequences, users=None):
        return super().forward(sequences) * (1 + 0.001 * int(sequences.lengths[0]))


class Mlp(ClickNetwork):
    class Config(ClickNetwork.Config):
        hidden: int = 8

    def __init__(self, numbers, widths, hidden):
        super().__init__()
        size = numbers + sum(widths)
        self.layers = nn.Sequential(nn.Linear(size, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, numbers, vectors):
        return self.layers(torch.cat((numbers, vectors), 1))


class Logistic(ClickNetwork):
    def __init__(self, numbers):
        super().__init__()
        self.weights = nn.Linear(numbers, 1)

    def forward(self, numbers, vectors):
        return self.weights(numbers)
"""
NAMED = {"retrieval.model": "mine:OwnModel", "ranker.model": "mine:Linear"}
SETTINGS = NAMED | {
    "retrieval.state_size": 12,
    "retrieval.epochs": 4,
    "retrieval.width": 16,
    "retrieval.max_length": 12,
    "ranker.bias": False,
    "ranker.keep": "always",
    "candidates": 30,
}
BRIEF = SETTINGS | {"retrieval.epochs": 1}


def item_file(numbers):
    return pl.DataFrame({"item": f"i{n}", "title": f"Volume {n % 30}"} for n in numbers)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds the module `mine`: the example, and more."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "mine.py").write_text((ROOT / "examples/own_model.py").read_text() + MODULE)
    (folder / "broken.py").write_text("import absent_library\n")
    return folder


def at_home(patch, home):
    patch.chdir(home)
    patch.setattr(sys, "path", list(sys.path))
    sys.modules.pop("mine", None)
    (home / "imported").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def run(home, ring_log):
    with pytest.MonkeyPatch.context() as patch:
        at_home(patch, home)
        items = item_file(range(60))
        return rankline.train(ring_log(), home / "run", items=items, settings=SETTINGS, quiet=True)


@pytest.fixture(autouse=True)
def was_imported(home, monkeypatch):
    """The module can be imported, and tells if that happened since the last call."""

    def check():
        found = (home / "imported").exists()
        at_home(monkeypatch, home)
        return found

    check()
    return check


def answers(recommender):
    replies = [recommender.recommend(f"u{user}") for user in range(10)]
    return {(n, item.id): item.score for n, reply in enumerate(replies) for item in reply.items}


def test_it_learns_with_its_own_settings(run):
    metrics, record = rankline.evaluate(run)["metrics"], Run.open(run).record
    assert metrics["retrieval"]["ndcg@10"] > 3 * metrics["popularity"]["ndcg@10"]
    assert record.model_of("retrieve")[1]["state_size"] == 12
    assert record.model_of("rank")[1]["bias"] is False


@pytest.mark.parametrize("engine", ["local", "triton"])
def test_a_server_that_cannot_import_it_gives_its_scores(
    run, was_imported, serve, monkeypatch, tmp_path, engine
):
    rankline.export(run, tmp_path / "traced", format="torchscript", model=list(NAMED.values()))
    assert was_imported()
    rankline.export(run, tmp_path / "stored")
    monkeypatch.chdir(tmp_path)
    expected = answers(rankline.load("traced"))
    with serve("stored", "--engine", engine) as server, rankline.Client(server.url) as client:
        assert answers(client) == pytest.approx(expected, abs=1e-4)
    assert not was_imported()


def test_what_needs_no_class_imports_none(run, was_imported, command, tmp_path):
    item_file(range(0, 60, 2)).write_csv(tmp_path / "even.csv")
    export = "export", run, "--repository", tmp_path / "repository", "--force"
    was_imported()
    for arguments in (
        ("evaluate", run),
        export,
        (*export, "--items", tmp_path / "even.csv"),
        (*export, "--index", "faiss"),
        ("releases", "prune", "--repository", tmp_path / "repository", "--runs", tmp_path),
    ):
        assert (done := command(*arguments)).returncode == 0, done.stderr
    ids = rankline.load(tmp_path / "repository").recommend("u1").ids
    assert len(ids) == 10 and all(int(item[1:]) % 2 == 0 for item in ids)
    assert not was_imported()


@pytest.mark.parametrize("option", ["--int8", "--format=torchscript", "--items=more.csv"])
def test_an_export_that_needs_the_class_says_what_to_type(
    run, was_imported, command, tmp_path, option
):
    item_file(range(62)).write_csv("more.csv")
    was_imported()
    export = "export", run, "--repository", tmp_path, option
    refused = command(*export)
    assert refused.returncode == 2 and not was_imported()
    done = command(*export, *refused.stderr.rpartition(" add ")[2].split())
    assert done.returncode == 0 and was_imported(), done.stderr
    unknown = rankline.load(tmp_path).rank(user_id="u1", candidates=["i61"]).unknown_items
    assert bool(unknown) == ("items" not in option)


def test_export_imports_only_the_runs_own_classes(run, was_imported, tmp_path):
    was_imported()
    with pytest.raises(ConfigError, match=r"names mine:Mlp, but .* has mine:OwnModel, mine:Linear"):
        rankline.export(run, tmp_path, model="mine:Mlp")
    assert not was_imported()


def test_a_run_that_was_edited_to_name_a_class_imports_nothing(
    first_run, days, was_imported, tmp_path
):
    run = shutil.copytree(first_run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["models"]["retrieve"]["model"] = "mine:OwnModel"
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(ConfigError, match=r"add --model mine:OwnModel$"):
        rankline.export(run, tmp_path / "repository")
    rankline.train(days(70, 75), tmp_path / "next", warm_start=run, quiet=True)
    assert not was_imported()


@pytest.mark.parametrize("afresh", [False, True])
def test_a_warm_start_needs_the_class_named_again(run, ring_log, was_imported, tmp_path, afresh):
    new = ring_log(50, items=61, seed=1).with_columns(pl.col("time") + 10**8)
    options = {"warm_start": run, "afresh": afresh, "quiet": True}
    was_imported()
    with pytest.raises(ConfigError, match=r"add --set retrieval\.model=mine:OwnModel$"):
        rankline.train(new, tmp_path / "next", **options)
    assert not was_imported()
    if not afresh:
        with pytest.raises(ConfigError, match="do not fit OwnModel"):
            wider = NAMED | {"retrieval.state_size": 13}
            rankline.train(new, tmp_path / "next", settings=wider, **options)
    rankline.train(new, tmp_path / "next", settings=NAMED | {"retrieval.epochs": 1}, **options)
    assert Run.open(tmp_path / "next").record.model_of("retrieve")[1]["state_size"] == 12
    rankline.export(tmp_path / "next", tmp_path / "repository")
    served = rankline.load(tmp_path / "repository")
    assert not served.rank(user_id="u1", candidates=["i60"]).unknown_items


def test_resuming_needs_the_class_named_again(run, ring_log, was_imported, monkeypatch, tmp_path):
    add, options = Checkpoint.add, {"items": item_file(range(60)), "resume": True, "quiet": True}

    def stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "add", stop)
        rankline.train(ring_log(), tmp_path / "run", settings=SETTINGS, **options)
    was_imported()
    with pytest.raises(ConfigError, match=r"add --set retrieval\.model=mine:OwnModel$"):
        rankline.train(ring_log(), tmp_path / "run", **options)
    assert not was_imported()
    resumed = rankline.train(ring_log(), tmp_path / "run", settings=SETTINGS, **options)
    for name in ("retrieve.safetensors", "rank.safetensors"):
        assert (resumed / name).read_bytes() == (run / name).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retrieval.model": "gru"}, "Choose from hstu, sasrec, .* package.module:Class"),
        ({"retrieval.model": [1]}, "Choose from hstu"),
        ({"retrieval.model": "absent.part:Model"}, "no module absent in the current folder"),
        ({"retrieval.model": "broken:Model"}, "(?s)broken.py.*No module named 'absent_library'"),
        ({"retrieval.model": "mine:Absent"}, "mine has no class Absent"),
        ({"retrieval.model": "mine:Linear"}, "subclass of rankline.models.Encoder"),
        ({"ranker.model": "mine:torch"}, "subclass of rankline.models.Ranker"),
        ({"ranker.model": "mine:Stray"}, "subclass of Ranker.Config"),
        ({"ranker.model": "mine:Needy"}, "Needy is missing a required argument: 'depth'"),
        (NAMED | {"retrieval.statesize": 3}, r"Did you mean retrieval\.state_size\?"),
        (NAMED | {"retrieval.state_size": 0}, r"retrieval\.state_size: .* greater than or equal"),
    ],
)
def test_a_mistake_in_naming_a_class_is_explained(ring_log, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        rankline.train(ring_log(30), tmp_path / "run", settings=settings, quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_model_with_a_row_for_each_item_must_say_how_to_add_one(ring_log, tmp_path):
    settings = BRIEF | {"ranker.model": "mine:ById"}
    run = rankline.train(ring_log(), tmp_path / "run", settings=settings, quiet=True)
    classes = "mine:OwnModel", "mine:ById"
    with pytest.raises(ConfigError, match="ById has no add_items"):
        rankline.export(run, tmp_path / "repository", items=item_file(range(61)), model=classes)


def test_a_model_that_cannot_be_traced_keeps_its_run_and_is_never_served(ring_log, tmp_path):
    settings = BRIEF | {"retrieval.model": "mine:Untraceable", "ranker": None}
    run = rankline.train(ring_log(), tmp_path / "run", settings=settings, quiet=True)
    assert "could not be stored as ONNX" in rankline.evaluate(run)["notes"][-1]
    with pytest.raises(ConfigError, match=r"holds no graph.* add --model mine:Untraceable$"):
        rankline.export(run, tmp_path / "repository")
    with pytest.raises(rankline.RanklineError, match="differs from the trained one"):
        rankline.export(run, tmp_path / "repository", model="mine:Untraceable")


@pytest.mark.parametrize("recipe", ["dlrm", "dlrm-dynamic"])
@pytest.mark.parametrize(("name", "own"), [("Mlp", {"hidden": 32}), ("Logistic", {})])
def test_a_click_model_of_ones_own(click_log, was_imported, serve, tmp_path, recipe, name, own):
    named, rows = {"model": f"mine:{name}"}, click_log(20, seed=2).to_dicts()
    settings = named | own | {"epochs": 3, "learning_rate": 0.01}
    run = rankline.train(click_log(), tmp_path / "run", recipe=recipe, settings=settings)
    assert rankline.evaluate(run)["metrics"][name]["auc"] > (0.75 if own else 0.55)
    rankline.export(run, tmp_path / "traced", format="torchscript", model=named["model"])
    assert was_imported()

    rankline.export(run, tmp_path / "stored")
    expected = pytest.approx(rankline.load(tmp_path / "traced").score(rows).scores, abs=1e-5)
    assert rankline.load(tmp_path / "stored").score(rows).scores == expected
    if own and recipe == "dlrm":
        with serve(tmp_path / "stored") as server, rankline.Client(server.url) as client:
            assert client.score(rows).scores == expected
    later = click_log(500, seed=1), tmp_path / "next"
    with pytest.raises(ConfigError, match=f"add --set model=mine:{name}$"):
        rankline.train(*later, warm_start=run)
    with pytest.raises(ConfigError, match=f"model is mine:{name} in .* and dlrm now"):
        rankline.train(*later, warm_start=run, recipe=recipe)
    assert not was_imported()
    rankline.train(*later, warm_start=run, settings=named)


@pytest.mark.parametrize(
    ("folder", "module", "ranks"), [(".", "examples.own_model", 2), ("examples", "own_model", 1)]
)
def test_the_command_finds_the_example_from_the_current_folder(
    ring_log, tmp_path, folder, module, ranks
):
    ring_log(60).write_csv(tmp_path / "log.csv")
    retrieval = f"retrieval={{model: '{module}:OwnModel', epochs: 1, state_size: 8}}"
    options = (
        "--out",
        tmp_path / "run",
        "--set",
        retrieval,
        "--set",
        "ranker=null",
        f"--nproc={ranks}",
    )
    command = Path(sys.executable).with_name("rankline"), "train", tmp_path / "log.csv", *options
    subprocess.run(command, cwd=ROOT / folder, check=True)
    assert Run.open(tmp_path / "run").record.training.ranks == ranks
    assert rankline.export(tmp_path / "run", tmp_path / "repository") == 1
