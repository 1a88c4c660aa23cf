"""From tokens' vectors to one for the text, as a sentence-transformers model's files prescribe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rankline_contract.base.files import read_json
from rankline_contract.errors import ConfigError

from .hub import CONFIG_FILE, WEIGHTS, ModelFiles

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1)


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * (mask.cumsum(1) == mask.sum(1, keepdim=True)) * mask).sum(1)


# By mode: its flag in older configs, and the function of tokens and a mask [texts, tokens, 1].
# Flagged modes are joined in this order.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens, mask: tokens[:, 0]),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda tokens, mask: _mean(tokens, mask) * mask.sum(1).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda t, mask: _mean(t, mask.cumsum(1) * mask)),
    "lasttoken": ("lasttoken", _last),
}


class _Normalise(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Pooling(nn.Module):
    """A model that prescribes nothing gets the mean. The result always has length one."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__()
        self.modes: Sequence[str] = ["mean"]
        layers: list[nn.Module] = []
        for kind, folder in files.modules[1:]:
            if kind == "Pooling":
                self.modes = _modes(folder)
            elif kind == "Dense":
                layers += _dense(folder)
            elif kind == "Normalize":
                layers.append(_Normalise())
            elif kind != "Dropout":
                raise ConfigError(
                    f"{files.name} has a {kind} module, which Rankline cannot follow. Choose a "
                    "model made of Transformer, Pooling, Dense and Normalize."
                )
        self.after = nn.Sequential(*layers, _Normalise()).requires_grad_(False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """`mask` [texts, tokens] marks the real tokens, which come first."""
        tokens, mask = tokens.float(), mask[:, :, None].float()
        return self.after(torch.cat([_MODES[mode][1](tokens, mask) for mode in self.modes], 1))


def _modes(folder: Path) -> list[str]:
    config = read_json(folder / CONFIG_FILE)
    flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise ConfigError(f"{folder} pools by {unknown[0]!r}. Rankline knows {', '.join(_MODES)}.")
    return modes


def _dense(folder: Path) -> list[nn.Module]:
    config, path = read_json(folder / CONFIG_FILE), folder / f"model{WEIGHTS}"
    activation = config.get("activation_function", "Tanh").split(".")[-1]
    if activation not in _ACTIVATIONS or config.get("use_residual") or not path.is_file():
        raise ConfigError(
            f"{folder} is not a plain Dense layer with safetensors weights. Choose another model."
        )
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({k.removeprefix("linear."): v for k, v in load_file(path).items()})
    return [linear, getattr(nn, activation)()]
