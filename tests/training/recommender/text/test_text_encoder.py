"""Loading a Hugging Face model, and pooling as its files prescribe."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from rankline_contract.errors import RanklineError
from rankline_training.text.encoder import TextEncoder
from rankline_training.text.hub import ModelFiles

TEXTS = ["tea", "large red oak, small blue ink", "blue wool"]
POOLS = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.amax(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda t: sum(n * row for n, row in enumerate(t, 1)) / sum(range(len(t) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


def opened(name):
    return TextEncoder(ModelFiles.find(str(name)), 128)


def one_by_one(encoder, modes):
    rows = []
    for text in TEXTS:
        tokens = encoder.model(**encoder.tokenizer(text, return_tensors="pt"))[0][0]
        rows.append(torch.cat([POOLS[mode](tokens) for mode in modes]))
    return torch.stack(rows).detach()


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture
def folder(tiny_encoder, tmp_path):
    return shutil.copytree(tiny_encoder, tmp_path / "encoder")


def test_minilm_gives_the_vectors_that_sentence_transformers_gives():
    texts = ["RED RETROSPOT TEA CUP", "Pink polka dot mug, with a saucer", "Bicycle repair kit"]
    try:
        files = ModelFiles.find("sentence-transformers/all-MiniLM-L6-v2")
    except RanklineError as error:
        pytest.skip(str(error))
    vectors = TextEncoder(files, 128).vectors(texts, None, print)
    # From sentence-transformers 6.3.
    expected = [[-0.03132, -0.01659], [-0.05806, 0.07006], [-0.08851, 0.09627]]
    torch.testing.assert_close(vectors[:, :2], torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "modes"),
    [
        (None, ["mean"]),
        ({"pooling_mode": list(reversed(POOLS))}, list(reversed(POOLS))),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls"]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, ["max", "lasttoken"]),
    ],
)
def test_a_padded_batch_pools_as_each_text_does_alone(make_encoder, tmp_path, config, modes):
    encoder = opened(make_encoder(tmp_path, config))
    expected = functional.normalize(one_by_one(encoder, modes))
    torch.testing.assert_close(encoder.vectors(TEXTS, None, print), expected)


def test_a_dense_module_follows_the_pooling_and_is_saved_with_it(folder, tmp_path):
    weight, bias = torch.randn(5, 16), torch.randn(5)
    (folder / "2_Dense").mkdir()
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    (folder / "2_Dense/config.json").write_text('{"in_features": 16, "out_features": 5}')
    edit(folder / "modules.json", lambda found: [*found, {"path": "2_Dense", "type": "x.Dense"}])
    encoder = opened(folder)
    expected = functional.normalize((one_by_one(encoder, ["mean"]) @ weight.T + bias).tanh())
    encoder.save(tmp_path / "saved", fine_tuned=True)
    torch.testing.assert_close(opened(tmp_path / "saved").vectors(TEXTS, None, print), expected)


def test_odd_texts_are_texts(tiny_encoder):
    encoder = opened(tiny_encoder)
    vectors = encoder.vectors(["", "tea " * 100_000, "tea " * 14, "\0 🫖", "[SEP]"], None, print)
    assert vectors.norm(dim=1).tolist() == pytest.approx([0, 1, 1, 1, 1])
    torch.testing.assert_close(vectors[1], vectors[2])
    assert encoder.tokens(["[SEP]"]) == encoder.tokens(["[ sep ]"])


def test_the_cache_is_by_model_content_and_text(make_encoder, folder, tmp_path):
    said = []

    def encode(texts):
        return opened(folder).vectors(texts, tmp_path / "cache", said.append)

    first = encode(TEXTS[:2])
    assert torch.equal(encode(TEXTS)[:2], first)
    make_encoder(folder, seed=1)
    assert not torch.allclose(encode(TEXTS)[:2], first)
    assert [line.split()[1] for line in said] == ["2", "1", "3"]


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def pickled_shard(folder):
    pickled(folder)
    index = {"metadata": {}, "weight_map": {"x": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def own_code(folder):
    (folder / "code.py").write_text("raise SystemExit")
    changes = {"model_type": "mine", "auto_map": {"AutoConfig": "code.C", "AutoModel": "code.M"}}
    edit(folder / "config.json", lambda found: found | changes)


def with_module(**module):
    return lambda folder: edit(folder / "modules.json", lambda found: [*found, module])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickled, "never loads a pickle"),
        (pickled_shard, "never loads a pickle"),
        (own_code, "never runs a model's own code"),
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "cannot be loaded"),
        (lambda folder: (folder / "modules.json").write_text("[1]"), "is damaged"),
        (lambda f: edit(f / "config.json", lambda c: c | {"num_hidden_layers": 2}), "lacks 16 of"),
        (lambda f: edit(f / "1_Pooling/config.json", lambda c: {"pooling_mode": "x"}), "pools by"),
        (with_module(path="2_LSTM", type="x.LSTM"), "has a LSTM module"),
        (with_module(path="../other", type="x.Dense"), "points outside"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(RanklineError, match=message):
        opened(folder)


def test_a_name_that_cannot_be_fetched_says_what_to_do(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(RanklineError, match=r"shop/absent is not a folder, and could not be fetch"):
        opened("shop/absent")


@pytest.mark.parametrize("recipe", ["hllm", "llm-id"])
def test_without_the_extra_the_error_names_it(train_shop, tmp_path, monkeypatch, recipe):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(RanklineError, match=r"pip install 'rankline\[text\]'"):
        train_shop(tmp_path / "run", recipe)
    assert not (tmp_path / "run").exists()
