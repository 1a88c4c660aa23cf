"""Each tensor model's config.pbtxt, built with Triton's own schema."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RAGGED_INPUT, SCORE
from rankline_contract.manifest.release import MODEL_FILES
from rankline_releases.triton_config import CONFIG_FILE, batching_model

from ..runs.artifacts import output_dims
from .options import ExportOptions

_BACKENDS = {"onnx": "onnxruntime", "torchscript": "pytorch"}
_TYPES = {"float32": schema.TYPE_FP32, "int32": schema.TYPE_INT32, "int64": schema.TYPE_INT64}
_WARMUP_CALLS = 3


def write_tensor_config(
    folder: Path, stage: str, call: tuple[Arrays, Arrays], options: ExportOptions
) -> None:
    """`call` holds sample inputs and outputs. Its first row becomes the warm-up request."""
    inputs, outputs = call
    model_format, threads = options.model_format, options.threads
    config = batching_model(folder.name, _BACKENDS[model_format], options.instances, stage == SCORE)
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
