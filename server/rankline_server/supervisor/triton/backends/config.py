"""The parts of a model's config.pbtxt that the backends act on."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankline_contract.errors import ConfigError
from rankline_server.engines.triton.datatypes import DTYPES

_UNSUPPORTED = ("batch_input", "batch_output", "sequence_batching")
_FLAGS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclass(frozen=True)
class TensorConfig:
    name: str
    datatype: str
    dims: tuple[int, ...]
    """The shape that the model sees, after `reshape` and without the batch axis."""
    ragged: bool = False

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> TensorConfig:
        name, datatype = entry["name"], entry["data_type"].removeprefix("TYPE_")
        if datatype not in DTYPES:
            raise ConfigError(f"'{name}' is TYPE_{datatype}, but this backend takes only numbers.")
        if entry.get("optional"):
            raise ConfigError(f"Input '{name}' cannot be optional.")
        dims = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
        return cls(name, datatype, tuple(map(int, dims)), entry.get("allow_ragged_batch", False))


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    """The model file."""
    batched: bool
    inputs: list[TensorConfig]
    outputs: list[TensorConfig]
    parameters: dict[str, str]
    has_warmup: bool = False

    @classmethod
    def from_arguments(cls, arguments: dict[str, str], default_file: str) -> ModelConfig:
        """Read what Triton passes to a Python model's `initialize`."""
        config = json.loads(arguments["model_config"])
        for key in _UNSUPPORTED:
            if config.get(key):
                raise ConfigError(f"`{key}` needs the native backend in NVIDIA's container.")
        if not config["input"] or not config["output"]:
            raise ConfigError("config.pbtxt must list the model's inputs and outputs.")
        folder = Path(arguments["model_repository"], arguments["model_version"])
        return cls(
            folder / (config.get("default_model_filename") or default_file),
            config["max_batch_size"] > 0,
            [TensorConfig.from_json(entry) for entry in config["input"]],
            [TensorConfig.from_json(entry) for entry in config["output"]],
            {key: value["string_value"] for key, value in config.get("parameters", {}).items()},
            bool(config.get("model_warmup")),
        )

    def count(self, parameter: str) -> int:
        """A parameter that is a whole number, 0 when absent."""
        text = self.parameters.get(parameter, "0")
        if not text.isdecimal():
            raise ConfigError(f"Parameter {parameter} must be a whole number, not {text!r}.")
        return int(text)

    def flag(self, parameter: str) -> bool:
        """A parameter that is true or false, false when absent."""
        text = self.parameters.get(parameter, "false")
        if text.lower() not in _FLAGS:
            raise ConfigError(f"Parameter {parameter} must be true or false, not {text!r}.")
        return _FLAGS[text.lower()]
