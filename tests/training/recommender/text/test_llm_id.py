import shutil

import pytest
import torch

import rankline
from rankline_contract.errors import RanklineError
from rankline_training.fit.checkpoint import read_tensors
from rankline_training.recommender.models.encoder import Sequences
from rankline_training.recommender.models.llm_id import LlmId, LlmIdConfig
from rankline_training.recommender.models.text.backbone import describe_backbone


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "bert", "roberta", "distilbert"])
def test_a_vector_depends_on_no_later_event_padding_or_batch_mate(kind):
    recipe = LlmIdConfig(width=8, heads=2, max_length=9, backbone={"architecture": kind})
    torch.manual_seed(0)
    model = LlmId(50, 8, 9, 0.1, False, 0, describe_backbone(recipe.backbone, recipe), 1).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    items, lengths = torch.randint(50, (3, 9)), torch.tensor([9, 1, 4])
    together = model.latest(Sequences(items, lengths))
    for row, length in enumerate(lengths):
        alone = model.latest(Sequences(items[row, None, :length], length[None]))
        torch.testing.assert_close(alone[0], together[row])
    items[:, 0] = 49 - items[:, 0]
    assert not torch.allclose(model.latest(Sequences(items, lengths))[0], together[0], atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_pretrained_backbone_trains_and_exports_without_its_source(
    train_shop, tiny_encoder, tmp_path, kind
):
    import transformers

    source = tmp_path / "backbone"
    if kind == "bert":
        shutil.copytree(tiny_encoder, source)
    else:
        config = transformers.GPT2Config(
            vocab_size=9, n_embd=24, n_layer=2, n_head=2, n_positions=8
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(source)
    start = read_tensors(source / "model.safetensors")[0]
    backbone = {"name": str(source), "config": {"num_hidden_layers": 1}}
    run = train_shop(tmp_path / "run", "llm-id", {"retrieval.backbone": backbone})
    shutil.rmtree(source)

    weights = read_tensors(run / "retrieve.safetensors")[0]
    name = {"gpt2": "h.0.mlp.c_fc.weight", "bert": "encoder.layer.0.output.dense.weight"}[kind]
    pretrained = start.get(name, start.get(f"transformer.{name}"))
    assert 1e-5 < (weights[f"backbone.model.{name}"] - pretrained).abs().max() < 0.004
    assert not any(".h.1." in key for key in weights)
    assert weights["log_warming"].abs() > 0.01
    for model_format in ("onnx", "torchscript"):
        rankline.export(run, tmp_path / model_format, format=model_format)
        reply = rankline.load(tmp_path / model_format).recommend(history=["oak1", "oak2"], k=3)
        assert all(item.startswith("oak") for item in reply.ids)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ({"architecture": "lama"}, "Try llama, gpt2 or bert"),
        ({"config": {"layers": 1}}, "has layers, which is not a setting of llama"),
        ({"architecture": "convbert"}, "convbert model cannot be a backbone"),
        ({"architecture": "gpt2", "config": {"n_positions": 4}}, "retrieval.max_length"),
        ({"name": "./absent"}, "is not a folder"),
        ({"name": "./absent", "architecture": "bert"}, "not both"),
    ],
)
def test_a_backbone_that_cannot_work_is_refused(train_shop, tmp_path, backbone, message):
    with pytest.raises(RanklineError, match=message):
        train_shop(tmp_path / "run", "llm-id", {"retrieval.backbone": backbone})
