"""Every recipe trains on a GPU, with steps that wait for nothing, and serves there as on a CPU."""

import numpy as np
import polars as pl
import pytest
import torch

import rankline
from rankline_contract.manifest.release import CLICK, Release
from rankline_contract.recommender.baselines import BASELINES
from rankline_contract.recommender.history import History
from rankline_contract.recommender.query import Query
from rankline_server.engines.engine import LocalEngine
from rankline_training.clicks.config import CLICK_RECIPES
from rankline_training.fit.trainer import _Fit
from rankline_training.recommender.config import RECIPES
from rankline_training.recommender.models.dlrm import DlrmRanker
from rankline_training.recommender.tasks.batches import Epoch
from rankline_training.runs.record import read_record

SMALL = {
    "retrieval": {"max_steps": 2, "width": 16, "max_length": 8, "batch_events": 32},
    "split.method": "last-item",
    "candidates": 8,
    "serve": "models",
    "refit": False,
}
RANKER = {"ranker": {"keep": "always", "max_steps": 2, "max_users": 40, "batch_lists": 2}}
CASES = {name: (name, {}) for name in RECIPES if name not in BASELINES} | {
    "default": ("default", RANKER | {"precision": "bf16"}),
    "hstu-ranker": ("default", RANKER | {"ranker.model": "hstu", "retrieval.channels": False}),
    "hstu-large": ("hstu-large", {"retrieval.blocks": 3, "retrieval.loss.negatives": "shared"}),
    "sasrec": ("sasrec", {"retrieval.loss": {"negatives": "per-position", "count": 2}}),
    "tdm": ("tdm", {"retrieval.tree": {"beam": 8, "recluster": True}}),
    "hinge": ("two-tower", {"retrieval.loss": {"kind": "hinge", "hard_count": 2}}),
    "dynamic-ids": ("two-tower", {"retrieval.tables": {"sparse_embedx_threshold": 1}}),
    "popular": ("popular", {"serve": "popular"}),
}
CASES |= {name: (name, None) for name in CLICK_RECIPES}


def never_waiting(method):
    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return method(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return strict


def forbid_waits(monkeypatch):
    step = _Fit._step

    def checked(fit, *rest):
        # The first step tunes the kernels.
        return (never_waiting(step) if fit.optimiser.state else step)(fit, *rest)

    monkeypatch.setattr(_Fit, "_step", checked)
    monkeypatch.setattr(Epoch, "batch", never_waiting(Epoch.batch))


@pytest.fixture
def train(gpu, ring_log, click_log, tmp_path, monkeypatch, request):
    def run(case):
        recipe, settings = CASES[case]
        if recipe in ("hllm", "llm-id"):
            pytest.importorskip("transformers")
        if recipe == "hllm":
            settings = {"retrieval.text.encoder": str(request.getfixturevalue("tiny_encoder"))}
        # Dynamic tables live on the host, which needs each step's gradients.
        if "dynamic" not in case:
            forbid_waits(monkeypatch)
        if settings is None:
            log, given = (
                click_log(300),
                {"settings": {"max_steps": 2, "batch_size": 4, "refit": False}},
            )
        else:
            items = pl.DataFrame({"item": f"i{n}", "title": f"Volume {n % 7}"} for n in range(60))
            log, given = ring_log(40), {"items": items, "settings": SMALL | settings}
        with gpu():
            return rankline.train(log, tmp_path / "run", recipe=recipe, quiet=True, **given)

    return run


def scores(repository, device):
    release = Release.live(repository)
    engine = LocalEngine(release, threads=0, device=device)
    if release.kind == CLICK:
        rows = release.scorer.encode_rows([{"site": "s1", "price": 3.5}, {"tags": "a|b"}])
        return engine.run_now(release.scorer.score([rows]))[0]
    queries = [Query(History(np.arange(length, dtype=np.int32)), k=3) for length in (5, 2)]
    return [each.scores for each in engine.run_now(release.pipeline.recommend(queries))]


@pytest.mark.parametrize("case", CASES)
def test_it_trains_and_serves(train, gpu, case, tmp_path):
    run, repository = train(case), tmp_path / "repository"
    assert read_record(run).recipe["device"] == "cuda"
    options = {"int8": True, "index": "faiss"} if case == "hstu" else {}
    rankline.export(run, repository, format="torchscript", quiet=True, **options)
    expected = scores(repository, "cpu")
    with gpu():
        np.testing.assert_allclose(scores(repository, "cuda"), expected, atol=1e-3)
    if case == "default":
        small = {"attention": ["pytorch"], "norm": ["pytorch"], "loss": ["triton"]}
        assert read_record(run).training.operations.items() >= small.items()


def test_a_title_model_trains_and_writes(train, gpu, request, tmp_path):
    pytest.importorskip("peft")
    row = {"title_list": ["red tea"], "item_id_list": ["i1"], "user_profile": "red"}
    row |= {"original_title": "large tea", "original_description": "red", "response": "red tea"}
    row |= {"prompt1": "For", "prompt2": "About: red Title: large tea:"}
    labels = pl.DataFrame(row | {"user_id": f"u{n}"} for n in range(40))
    settings = {
        "language_model": str(request.getfixturevalue("tiny_writer")),
        "encoder": str(request.getfixturevalue("tiny_encoder")),
        **dict.fromkeys(("title_tokens", "description_tokens", "profile_tokens", "max_length"), 6),
        **dict.fromkeys(("max_steps", "user_epochs", "batch_size"), 2),
    }
    lists, repository = train("popular"), tmp_path / "repository"
    with gpu():
        run = rankline.train(
            labels, tmp_path / "titles", recipe="hllm-creator", settings=settings, quiet=True
        )
        rankline.export(lists, repository, titles=run, title_clusters=2, quiet=True)
    assert read_record(run).recipe["device"] == "cuda"
    assert rankline.load(repository).recommend("u2", titles=True).items[0].title


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda scores: scores + torch.zeros(scores.shape), "device"),
        (lambda scores: scores * float(scores.detach().max()), "waits|synchroniz"),
    ],
    ids=["mixed devices", "a wait"],
)
def test_a_planted_fault_is_caught(train, monkeypatch, fault, message):
    forward = DlrmRanker.forward
    monkeypatch.setattr(DlrmRanker, "forward", lambda *given: fault(forward(*given)))
    with pytest.raises(RuntimeError, match=message):
        train("default")


@pytest.mark.filterwarnings("ignore")
def test_a_device_literal_in_a_graph_is_caught(gpu, tmp_path):
    traced = torch.jit.trace(lambda x: x + torch.arange(x.shape[0]), torch.zeros(2))
    traced.save(str(tmp_path / "model.pt"))
    with gpu(), pytest.raises(RuntimeError, match="device"):
        torch.jit.load(tmp_path / "model.pt", "cuda").forward(torch.zeros(2).to("cuda"))
