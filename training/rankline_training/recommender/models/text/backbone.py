"""A Hugging Face model as a causal map from input vectors to hidden states."""

from __future__ import annotations

import json
from typing import Any

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from rankline_contract.errors import ConfigError
from rankline_training.config.base import FactorOrZero, Name, Section
from rankline_training.recommender.config import Retrieval
from rankline_training.text.hub import ModelFiles, build_config, explaining, library, without_pooler

_PRETRAINED_RATE, _UNTRAINED_RATE = 0.01, 0.5
# Far enough below any score to give a weight of zero, and finite in half precision.
_MASKED = -3e4
# RoBERTa's positions begin after its padding token.
_SPARE_POSITIONS = 2
_ADVICE = "Check retrieval.backbone and retrieval.max_length. Llama, GPT-2 and BERT kinds work."


class Backbone(Section):
    KEPT = ("name", "revision", "architecture", "config")
    AUTOMATIC = ("revision", "rate")

    name: Name | None = None
    """A language model to read the history, as a Hugging Face name or a folder. Without one, `hllm`
    uses an HSTU, and `llm-id` builds an untrained `architecture`."""
    revision: Name | None = None
    """A branch, tag or commit of `name`. Automatic: the latest."""
    pretrained: bool = True
    """Load the weights of `name`. With false, only its config is used."""
    architecture: Name = "llama"
    """The `model_type` to build when there is no `name`. `llama`, `gpt2`, `bert`, `roberta`,
    `distilbert` and `qwen3` are tested."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Changes to the model's config, such as `num_hidden_layers`. Unknown keys are refused."""
    rate: FactorOrZero | None = None
    """The backbone's learning rate, as a share of `retrieval.learning_rate`. 0 freezes it.
    Automatic: 0.01 if it is pretrained, and otherwise 0.5."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Backbone:
        if self.name and self.architecture != "llama":
            raise ValueError("give name or architecture, not both")
        if self.revision and not self.name:
            raise ValueError("revision needs name")
        return self


def settle_backbone(config: Backbone) -> Backbone:
    """Fill in the exact revision and the rate."""
    library()
    files = _files(config)
    rate = _PRETRAINED_RATE if files and config.pretrained else _UNTRAINED_RATE
    return config.model_copy(
        update={
            "revision": files and files.revision,
            "rate": rate if config.rate is None else config.rate,
        }
    )


def _files(config: Backbone) -> ModelFiles | None:
    if config.name is None:
        return None
    return ModelFiles.find(config.name, config.revision, weights=config.pretrained)


def describe_backbone(backbone: Backbone, recipe: Retrieval) -> dict[str, Any]:
    """The whole config as JSON, from which a run builds the backbone again without the hub."""
    files, changes = _files(backbone), backbone.config
    content = files.config() if files else {"model_type": backbone.architecture}
    if content["model_type"] not in library().CONFIG_MAPPING:
        raise ConfigError(
            f"retrieval.backbone.architecture is {content['model_type']!r}, which transformers "
            "does not have. Try llama, gpt2 or bert."
        )
    with explaining("The backbone's config is not valid", _ADVICE):
        usual = build_config({"model_type": content["model_type"]})
        known = usual.to_dict() | content

        def own_names(values: dict[str, Any]) -> dict[str, Any]:
            return {usual.attribute_map.get(key, key): value for key, value in values.items()}

        if unknown := sorted(own_names(changes).keys() - known.keys()):
            raise ConfigError(
                f"retrieval.backbone.config has {unknown[0]}, which is not a setting of "
                f"{content['model_type']}. See that model's config in the transformers manual."
            )
        if files is None:
            content |= {
                key: size
                for key, size in own_names(_sizes(backbone, recipe)).items()
                if key in known
            }
        config = build_config(content | own_names(changes))
        return json.loads(config.to_json_string(use_diff=False))


def _sizes(backbone: Backbone, recipe: Retrieval) -> dict[str, int]:
    assert recipe.max_length is not None
    width = backbone.config.get("hidden_size", recipe.width)
    heads = backbone.config.get("num_attention_heads", recipe.heads)
    return {
        "hidden_size": width,
        "num_hidden_layers": recipe.blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "max_position_embeddings": recipe.max_length + _SPARE_POSITIONS,
        **dict.fromkeys(("intermediate_size", "n_inner", "hidden_dim"), 2 * width),
    }


class CausalBackbone(nn.Module):
    """Padding lies to the right, so the causal mask hides it from every real position."""

    mask: Tensor

    def __init__(self, config: dict[str, Any], max_length: int) -> None:
        super().__init__()
        mask = torch.full((max_length, max_length), _MASKED).triu(1)
        self.register_buffer("mask", mask, persistent=False)
        with explaining(f"This {config['model_type']} model cannot be a backbone", _ADVICE):
            # Eager attention takes the mask as it is given, and traces to plain operations.
            model = library().AutoModel.from_config(
                build_config(config | {"use_cache": False}),
                attn_implementation="eager",
                dtype=torch.float32,
                trust_remote_code=False,
            )
            self.input_size = model.get_input_embeddings().embedding_dim
            self.model = _without_words(without_pooler(model))
            self.output_size = self._check_causal(max_length)

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        mask = self.mask[:width, :width].expand(x.shape[0], 1, -1, -1)
        return self.model(inputs_embeds=x, attention_mask=mask)[0]

    @torch.no_grad()
    def _check_causal(self, length: int) -> int:
        """Some models mix positions outside attention. Returns the size of the output."""
        x = torch.randn(1, length, self.input_size)
        whole, start = self.eval()(x), self(x[:, : (length + 1) // 2])
        if not torch.allclose(whole[:, : start.shape[1]], start, atol=1e-3):
            raise ValueError("its outputs depend on later positions")
        return whole.shape[2]

    def load_pretrained(self, config: Backbone, described: dict[str, Any]) -> None:
        if config.pretrained and (files := _files(config)):
            self.model.load_state_dict(_without_words(files.load(described)).state_dict())


def _without_words(model: Any) -> Any:
    """Items take the place of words, whose table is often most of a small model."""
    size = model.get_input_embeddings().embedding_dim
    model.set_input_embeddings(nn.Embedding.from_pretrained(torch.zeros(1, size)))
    return model
