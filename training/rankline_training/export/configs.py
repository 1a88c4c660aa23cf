"""Each Triton model's config.pbtxt, built with Triton's own schema."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from rankline_contract.base.arrays import Arrays
from rankline_contract.clicks.scoring import MAX_ROWS
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import CLICK, MODEL_FILES, RECOMMENDER
from rankline_contract.recommender.pipeline import RAGGED_INPUT
from rankline_contract.recommender.settings import MAX_BATCH, RETRIEVE, SCORE

from .options import ExportOptions

CONFIG_FILE = "config.pbtxt"

_BACKENDS = {"onnx": "onnxruntime", "torchscript": "pytorch"}
_TYPES = {"float32": schema.TYPE_FP32, "int32": schema.TYPE_INT32, "int64": schema.TYPE_INT64}
_WARMUP_CALLS = 3

# By kind of release and name: the type, and the size of the axis after the batch.
_ENTRY_INPUTS = {
    RECOMMENDER: {
        "history": (schema.TYPE_STRING, -1),
        "times": (schema.TYPE_INT64, -1),
        "types": (schema.TYPE_STRING, -1),
        "exclude": (schema.TYPE_STRING, -1),
        "k": (schema.TYPE_INT32, 1),
        "time": (schema.TYPE_INT64, 1),
        "exclude_seen": (schema.TYPE_BOOL, 1),
    },
    # Releases share this config, and may differ in their columns.
    CLICK: {"rows": (schema.TYPE_STRING, -1), "columns": (schema.TYPE_STRING, -1)},
}
_ENTRY_OUTPUTS = {
    RECOMMENDER: {
        "item_ids": (schema.TYPE_STRING, -1),
        "scores": (schema.TYPE_FP32, -1),
        "release": (schema.TYPE_STRING, 1),
        "source": (schema.TYPE_STRING, 1),
    },
    CLICK: {"scores": (schema.TYPE_FP32, 1), "release": (schema.TYPE_STRING, 1)},
}


def _batching_model(name: str, backend: str, instances: int, scoring: bool) -> Any:
    rows = MAX_ROWS if scoring else MAX_BATCH
    config = schema.ModelConfig(name=name, backend=backend, max_batch_size=rows)
    # With no queue delay, a batch is whatever arrived while the last one ran.
    config.dynamic_batching.SetInParent()
    config.instance_group.add(kind=schema.ModelInstanceGroup.KIND_CPU, count=instances)
    return config


def entry_config(name: str, kind: str, live: int) -> str:
    config = _batching_model(name, "python", 1, kind == CLICK)
    config.version_policy.specific.versions.append(live)
    for place, (key, (data_type, size)) in enumerate(_ENTRY_INPUTS[kind].items()):
        config.input.add(
            name=key,
            data_type=data_type,
            dims=[size],
            allow_ragged_batch=size == -1,
            optional=place > 0,
        )
    for key, (data_type, size) in _ENTRY_OUTPUTS[kind].items():
        config.output.add(name=key, data_type=data_type, dims=[size])
    return text_format.MessageToString(config)


def with_live_version(path: Path, live: int) -> str | None:
    """The config at `path`, edits kept, set to serve release `live`. None if it does already."""
    try:
        config = text_format.Parse(path.read_bytes(), schema.ModelConfig())
    except (text_format.ParseError, UnicodeError) as error:
        raise StorageError(f"{path} is damaged: {error}. Remove it to get a new one.") from error
    if list(config.version_policy.specific.versions) == [live]:
        return None
    config.version_policy.specific.versions[:] = [live]
    return text_format.MessageToString(config)


def output_dims(stage: str, outputs: Arrays) -> dict[str, tuple[int, ...]]:
    """Each output's shape without the batch axis. A shortlist is as long as was asked: -1."""
    open_ended = ("items", "scores") if stage == RETRIEVE else ()
    return {name: (-1,) if name in open_ended else a.shape[1:] for name, a in outputs.items()}


def write_tensor_config(
    folder: Path, stage: str, call: tuple[Arrays, Arrays], options: ExportOptions
) -> None:
    """`call` holds sample inputs and outputs. Its first row becomes the warm-up request."""
    inputs, outputs = call
    model_format, threads = options.model_format, options.threads
    config = _batching_model(
        folder.name, _BACKENDS[model_format], options.instances, stage == SCORE
    )
    if options.device == "gpu":
        config.instance_group[0].kind = schema.ModelInstanceGroup.KIND_GPU
    config.default_model_filename = MODEL_FILES[model_format]
    if model_format == "onnx":
        config.parameters["intra_op_thread_count"].string_value = str(threads)
        config.parameters["inter_op_thread_count"].string_value = "1"
    else:
        # No INTER_OP_THREAD_COUNT: before 25.11, a second model that sets it aborts the container.
        config.parameters["INTRA_OP_THREAD_COUNT"].string_value = str(threads)
        # The optimiser compiles again for each new shape, which stalls live requests.
        config.parameters["DISABLE_OPTIMIZED_EXECUTION"].string_value = "true"

    warmup = config.model_warmup.add(name="sample", batch_size=1, count=_WARMUP_CALLS)
    (folder / "warmup").mkdir()
    for name, array in inputs.items():
        kind, dims, ragged = _TYPES[array.dtype.name], array.shape[1:], name == RAGGED_INPUT
        declared = (-1, *dims[1:]) if ragged else dims
        config.input.add(name=name, data_type=kind, dims=declared, allow_ragged_batch=ragged)
        warmup.inputs[name].CopyFrom(
            schema.ModelWarmup.Input(data_type=kind, dims=dims, input_data_file=name)
        )
        (folder / "warmup" / name).write_bytes(np.ascontiguousarray(array[0]).tobytes())
    for name, dims in output_dims(stage, outputs).items():
        config.output.add(name=name, data_type=_TYPES[outputs[name].dtype.name], dims=dims)
    (folder / CONFIG_FILE).write_text(text_format.MessageToString(config), encoding="utf-8")
