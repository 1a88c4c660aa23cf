"""The config.pbtxt of a repository's entry model, which names the live release."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from rankline_contract.base.tensor_calls import MAX_BATCH
from rankline_contract.clicks.rows import MAX_ROWS
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import CLICK, RECOMMENDER

CONFIG_FILE = "config.pbtxt"
BY_CORES = "instances_by_cores"
"""A parameter that lets `serve` choose the instances, for a Triton that it starts."""

# By kind of release and name: the type, and the sizes of the axes after the batch.
_ENTRY_INPUTS: dict[str, dict[str, tuple[Any, ...]]] = {
    RECOMMENDER: {
        "history": (schema.TYPE_STRING, -1),
        "times": (schema.TYPE_INT64, -1),
        "types": (schema.TYPE_STRING, -1),
        "exclude": (schema.TYPE_STRING, -1),
        "k": (schema.TYPE_INT32, 1),
        "time": (schema.TYPE_INT64, 1),
        "exclude_seen": (schema.TYPE_BOOL, 1),
        "user_id": (schema.TYPE_STRING, 1),
        "context": (schema.TYPE_STRING, 1),
        "objective": (schema.TYPE_STRING, 1),
    },
    # Releases share this config, and may differ in their columns.
    CLICK: {
        "rows": (schema.TYPE_STRING, -1),
        "columns": (schema.TYPE_STRING, -1),
        "numbers": (schema.TYPE_FP64, -1, -1),
        "texts": (schema.TYPE_UINT8, -1, -1, -1),
        "context": (schema.TYPE_STRING, 1),
    },
}
_ENTRY_OUTPUTS = {
    RECOMMENDER: {
        "item_ids": (schema.TYPE_STRING, -1),
        "scores": (schema.TYPE_FP32, -1),
        "release": (schema.TYPE_STRING, 1),
        "source": (schema.TYPE_STRING, 1),
    },
    CLICK: {
        "scores": (schema.TYPE_FP32, 1),
        "release": (schema.TYPE_STRING, 1),
        "labels": (schema.TYPE_FP32, -1),
        "label_names": (schema.TYPE_STRING, -1),
    },
}


def batching_model(name: str, backend: str, instances: int | None, scoring: bool) -> Any:
    rows = MAX_ROWS if scoring else MAX_BATCH
    config = schema.ModelConfig(name=name, backend=backend, max_batch_size=rows)
    # With no queue delay, a batch is whatever arrived while the last one ran.
    config.dynamic_batching.SetInParent()
    config.instance_group.add(kind=schema.ModelInstanceGroup.KIND_CPU, count=instances or 1)
    if instances is None:
        config.parameters[BY_CORES].string_value = "true"
    return config


def entry_config(name: str, kind: str, live: int) -> str:
    return _serving(batching_model(name, "python", None, kind == CLICK), kind, live)


def with_live_version(path: Path, kind: str, live: int) -> str | None:
    """The config at `path`, edits kept, set to serve release `live`. None if it does already."""
    try:
        config = text_format.Parse(path.read_bytes(), schema.ModelConfig())
    except (text_format.ParseError, UnicodeError) as error:
        raise StorageError(f"{path} is damaged: {error}. Remove it to get a new one.") from error
    if list(config.version_policy.specific.versions) == [live]:
        return None
    return _serving(config, kind, live)


def _serving(config: Any, kind: str, live: int) -> str:
    """A stored config gains the tensors that newer releases have."""
    config.version_policy.specific.versions[:] = [live]
    declared = {tensor.name for tensor in (*config.input, *config.output)}
    for key, (data_type, *dims) in _ENTRY_INPUTS[kind].items():
        if key not in declared:
            config.input.add(
                name=key, data_type=data_type, dims=dims, allow_ragged_batch=-1 in dims
            )
    for tensor in config.input:
        tensor.optional = tensor.name != "history"
    for key, (data_type, size) in _ENTRY_OUTPUTS[kind].items():
        if key not in declared:
            config.output.add(name=key, data_type=data_type, dims=[size])
    return text_format.MessageToString(config)
