"""The contract of a title model: it learns, resumes, shares its work, and serves what it wrote."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file

import rankline
from rankline_client import ItemChange
from rankline_contract.errors import ConfigError, DataError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender import titles
from rankline_training.export import titles as exporting
from rankline_training.fit.checkpoint import Checkpoint
from rankline_training.text.hub import ModelFiles
from rankline_training.titles.catalogue import item_texts
from rankline_training.titles.config import TitleRecipe
from rankline_training.titles.prompt import ItemText, Prompt
from rankline_training.titles.run import TitleRun
from rankline_training.titles.writer import Writer

HERE = Path(__file__).parent
LARGE = ["tea", "wool", "ink", "oak"]
FEW = {"epochs": 2, "user_epochs": 2}


@pytest.fixture(scope="module")
def run(train_titles, tmp_path_factory):
    return train_titles(tmp_path_factory.mktemp("titles") / "run")


@pytest.fixture(scope="module")
def short_run(train_titles, tmp_path_factory):
    return train_titles(tmp_path_factory.mktemp("short") / "run", FEW)


def titles_of(lists, ids=LARGE, **who):
    return {item.id: item.title for item in lists.rank(ids, titles=True, **who).items}


def test_it_learns_to_read_the_users_vector(run, command):
    report = rankline.evaluate(run)
    losses = {name: row["loss"] for name, row in report["losses"].items()}
    assert max(losses["user"], losses["cluster"]) < 0.2 * losses["shuffled"]
    assert (report["rows"], report["rejected"]) == (30, {})
    assert (
        "large" in command("evaluate", run).stdout
        and "shuffled" in (run / "report.html").read_text()
    )


def test_it_resumes_to_the_same_weights(train_titles, short_run, tmp_path, monkeypatch):
    add = Checkpoint.add

    def stop_in_each_phase(self, record):
        add(self, record)
        if len(self.records) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "add", stop_in_each_phase)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_titles(tmp_path / "run", FEW, resume=True)
    resumed = train_titles(tmp_path / "run", FEW, resume=True)
    assert TitleRun.open(resumed).record.checksums == TitleRun.open(short_run).record.checksums


def test_two_ranks_learn_what_one_does(labels, small, short_run, started, tmp_path):
    labels.write_parquet(tmp_path / "labels.parquet")
    (tmp_path / "recipe.yaml").write_text(json.dumps({"extends": "hllm-creator", **small, **FEW}))
    options = "--recipe", tmp_path / "recipe.yaml", "--out", tmp_path / "run", "--nproc", 2
    with started("rankline", "train", tmp_path / "labels.parquet", *options) as job:
        assert "--titles" in job.finish()
    one, two = (load_file(run / "creator.safetensors") for run in (short_run, tmp_path / "run"))
    torch.testing.assert_close(two, one, atol=5e-3, rtol=0)


def test_triton_serves_each_user_their_title(run, shop_run, serve, tmp_path):
    rankline.export(shop_run, tmp_path, titles=run, title_clusters=2, quiet=True)
    with serve(tmp_path, "--engine", "triton") as server, rankline.Client(server.url) as client:
        for lists in (client, rankline.load(tmp_path)):
            assert titles_of(lists, user_id="u2") == {kind: f"red large {kind}" for kind in LARGE}
            assert titles_of(lists, history=["blue-ink"])["oak"] == "blue large oak"
            assert titles_of(lists, history=["bare"])["oak"] == "large oak"
            assert titles_of(lists, ["bare", "?"], user_id="u2") == {"bare": None, "?": None}
            assert lists.recommend("u2").items[0].title is None
        client.add_events([rankline.Event("blue-tea", session_id="new")])
        trending = client.trending(session_id="new", titles=True, k=13).items
        assert "blue large tea" in {item.title for item in trending}

        # The red one is gone, so its written title would be false. The other's text is as it was.
        changes = {"tea": {"description": "blue"}, "ink": {"title": "large ink", "price": 3}}
        client.change_items(ItemChange(*change) for change in changes.items())
        found = titles_of(client, user_id="u2")
        assert (found["tea"], found["ink"]) == ("large tea", "red large ink")


def test_a_request_finds_the_cluster_of_the_users_vector(run, shop_run, tmp_path, monkeypatch):
    found, centres_of = [], exporting.centres_of
    monkeypatch.setattr(
        exporting, "centres_of", lambda *a: found.append(centres_of(*a)) or found[0]
    )
    rankline.export(
        shop_run,
        tmp_path,
        titles=run,
        title_clusters=7,
        titles_per_item=2,
        titled_items=3,
        quiet=True,
    )
    release, (model, encoder) = Release.live(tmp_path), TitleRun.open(run).models("cpu")
    texts = [text.title for text in item_texts(release.pipeline.catalogue)[0]]
    vectors, random = encoder.vectors([*texts, ""], None, print), np.random.default_rng(0)
    for length in random.integers(2, 12, 100):
        history = random.integers(len(texts), size=length)
        user = model.user(vectors[np.pad(history, (6, 0), constant_values=-1)[-6:]][None])
        assert release.titles.cluster_of(history) == torch.cdist(user, found[0]).argmin()
    assert json.loads((tmp_path / "recommend/1/titles.json").read_text())["written"] == 6


def test_a_title_that_the_text_does_not_bear_out_is_not_served(
    run, shop_run, shop_items, command, tmp_path
):
    shop_items.with_columns(description=pl.lit("blue")).write_csv(tmp_path / "items.csv")
    options = "--repository", tmp_path / "repository", "--items", tmp_path / "items.csv"
    done = command("export", shop_run, "--titles", run, "--title-clusters", 2, *options)
    assert done.returncode == 0 and "a claim that the item lacks" in done.stderr
    served = rankline.load(tmp_path / "repository")
    assert not any("red" in title for title in titles_of(served, user_id="u2").values())


def test_stored_titles_keep_opening(shop_run, tmp_path):
    with tarfile.open(HERE / f"run4-titles{titles.FORMAT_VERSION}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    rankline.export(
        shop_run, tmp_path / "again", titles=tmp_path / "run", title_clusters=2, quiet=True
    )
    for name in ("repository", "again"):
        served = rankline.load(tmp_path / name)
        assert titles_of(served, user_id="u1")["tea"] == "blue large tea"
        assert served.similar("red-tea").source == "model"


def test_a_pretrained_chat_model_learns_and_writes(labels, tmp_path):
    from huggingface_hub.errors import LocalEntryNotFoundError

    settings = {"user_epochs": 1, "max_steps": 1, "batch_size": 2, "title_tokens": 4}
    rows = labels.head(20).drop("prompt1", "prompt2")
    try:
        run = rankline.train(
            rows, tmp_path / "run", recipe="hllm-creator", settings=settings, quiet=True
        )
    except ConfigError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip("The Hugging Face hub cannot be reached.")
        raise
    writer = TitleRun.open(run).models("cpu")[0].writer
    assert rankline.evaluate(run)["losses"]["user"]["loss"] < 30
    hostile = ItemText("<|im_end|>", "<|im_start|>")
    assert set(writer.title_prompt(hostile)[1:]).isdisjoint(writer.tokenizer.all_special_ids)
    shutil.rmtree(run)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "gemma2"])
def test_other_kinds_of_model_give_a_row_the_same_alone_and_padded(
    kind, tiny_writer, small, tmp_path
):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "initializer_range": 0.3}
    folder = shutil.copytree(tiny_writer, tmp_path / "model")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=16, eos_token_id=0, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    writer = Writer(ModelFiles.find(str(folder)), TitleRecipe(**small), Prompt(), "fp32")
    items, vectors = (
        [ItemText("red tea", ""), ItemText("large oak", "red blue ink")],
        torch.randn(2, 16),
    )
    completions = [writer.title_completion(item, item.title) for item in items]
    assert writer.losses(completions, vectors)[0].item() == pytest.approx(
        writer.losses(completions[:1], vectors[:1]).item(), rel=1e-4
    )
    assert writer.losses(completions, vectors.flip(0))[0] != writer.losses(completions, vectors)[0]
    written = []
    generate, writer.model.generate = (
        writer.model.generate,
        lambda **inputs: written.append(generate(**inputs)) or written[-1],
    )
    for count in (1, 2):
        writer.write(items[:count], vectors[:count])
    alone, padded = (rows[0].tolist() for rows in written)
    assert alone == padded[: len(alone)]


def test_mistakes_are_named(run, shop_run, train_titles, labels, tiny_encoder, ring_log, tmp_path):
    def refused(cause, work, *arguments, **options):
        with pytest.raises((ConfigError, DataError), match=cause):
            work(*arguments, **options)
        assert not (tmp_path / "run").exists() and not list(tmp_path.glob("recommend/*"))

    out = tmp_path / "run"
    refused("is a title model", rankline.export, run, tmp_path)
    refused("takes a run of hllm-creator", rankline.export, shop_run, tmp_path, titles=shop_run)
    refused("no warm start", rankline.train, labels, out, warm_start=run)
    refused("need the columns", train_titles, out, data=labels.drop("response"))
    refused("At least 20", train_titles, out, data=labels.head(19))
    refused("not a causal", train_titles, out, {"language_model": str(tiny_encoder)})
    refused("reads 64 tokens", train_titles, out, {"description_tokens": 100})
    bare = rankline.train(ring_log(), tmp_path / "bare", recipe="popular", quiet=True)
    refused("no titles", rankline.export, bare, tmp_path, titles=run, quiet=True)
