"""The `onnxruntime` backend."""

from __future__ import annotations

import os
from typing import Any

from rankline_contract.errors import ConfigError
from rankline_server.engines.runners import Session, load_onnx, onnx_session

from .. import DEVICE_VARIABLE
from .batching import Backend
from .config import ModelConfig, TensorConfig

_FLOAT_TYPES = {"FP16": "float16", "FP32": "float", "FP64": "double"}


class OnnxBackend(Backend):
    default_file = "model.onnx"

    def open(self, config: ModelConfig) -> Session:
        # A folder holds the graph together with its external weights.
        path = config.path / self.default_file if config.path.is_dir() else config.path
        graph = load_onnx(path, config.count("intra_op_thread_count"), os.environ[DEVICE_VARIABLE])
        inputs = {node.name: node for node in graph.get_inputs()}
        outputs = {node.name: node for node in graph.get_outputs()}
        configured = sorted(tensor.name for tensor in config.inputs)
        if configured != sorted(inputs):
            raise ConfigError(
                f"The config has the inputs {configured}, but the graph has {sorted(inputs)}."
            )
        for tensor in config.inputs:
            _compare(tensor, inputs[tensor.name], config.batched, exact=False)
        for tensor in config.outputs:
            if tensor.name not in outputs:
                raise ConfigError(f"The graph has no output '{tensor.name}', only {list(outputs)}.")
            _compare(tensor, outputs[tensor.name], config.batched, exact=True)
        return onnx_session(graph, [tensor.name for tensor in config.outputs])


def _compare(tensor: TensorConfig, node: Any, batched: bool, *, exact: bool) -> None:
    """Unless `exact`, the config may fix the size of an axis that the graph leaves open."""
    element = _FLOAT_TYPES.get(tensor.datatype, tensor.datatype.lower())
    if node.type != f"tensor({element})":
        raise ConfigError(
            f"'{tensor.name}' is TYPE_{tensor.datatype} in the config but {node.type} in the graph."
        )
    shape = [size if isinstance(size, int) else -1 for size in node.shape]
    if tensor.ragged:
        if shape != [-1]:
            raise ConfigError(
                f"'{tensor.name}' is ragged, so the graph must take it as [-1], not {shape}."
            )
        return
    if batched and shape[:1] != [-1]:
        raise ConfigError(
            f"With max_batch_size above 0, '{tensor.name}' needs a dynamic first axis, but the "
            f"graph has {shape}."
        )
    expected = [-1, *tensor.dims] if batched else list(tensor.dims)
    if len(shape) != len(expected) or any(
        size != wanted and (exact or size != -1)
        for size, wanted in zip(shape, expected, strict=True)
    ):
        raise ConfigError(f"'{tensor.name}' is {expected} in the config but {shape} in the graph.")
