"""The `pytorch` backend, for TorchScript."""

from __future__ import annotations

import os
from collections.abc import Sequence

from rankline_contract.base.arrays import Arrays
from rankline_contract.errors import ConfigError, ServingError
from rankline_server.engines.runners import (
    Session,
    load_torchscript,
    torchscript_session,
    torchscript_signature,
)
from rankline_server.engines.triton.datatypes import DTYPES

from .. import DEVICE_VARIABLE, FATAL_PARAMETER
from .batching import Backend
from .config import ModelConfig

_NOT_IN_LIBTORCH = ("UINT16", "UINT32", "UINT64")


class TorchBackend(Backend):
    default_file = "model.pt"

    def open(self, config: ModelConfig) -> Session:
        if FATAL_PARAMETER in config.parameters:
            raise ConfigError(
                f"Remove {FATAL_PARAMETER} from config.pbtxt. NVIDIA's container aborts at the "
                "second load of any model that sets it."
            )
        for tensor in (*config.inputs, *config.outputs):
            if tensor.datatype in _NOT_IN_LIBTORCH:
                raise ConfigError(f"'{tensor.name}' cannot be TYPE_{tensor.datatype} in PyTorch.")
        device = os.environ[DEVICE_VARIABLE]
        module = load_torchscript(config.path, config.count("INTRA_OP_THREAD_COUNT"), device)
        arguments, results = torchscript_signature(module)
        for kind in (*arguments.values(), *results):
            if kind.kind() != "TensorType":
                raise ConfigError(f"forward() may take and return only tensors, not {kind}.")
        session = torchscript_session(
            module,
            _bind_inputs([tensor.name for tensor in config.inputs], list(arguments)),
            _places([tensor.name for tensor in config.outputs], len(results)),
            device,
            optimize=not config.flag("DISABLE_OPTIMIZED_EXECUTION"),
        )
        dtypes = {tensor.name: DTYPES[tensor.datatype] for tensor in config.outputs}

        def checked(inputs: Arrays) -> Arrays:
            # TorchScript declares no dtypes, so only a call shows them.
            outputs = session(inputs)
            for name, array in outputs.items():
                if array.dtype != dtypes[name]:
                    raise ServingError(
                        f"Output '{name}' is {array.dtype}, but the config says {dtypes[name]}."
                    )
            return outputs

        return checked


def _bind_inputs(names: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Put the config's inputs in the order of forward()'s arguments."""
    if len(names) != len(arguments):
        raise ConfigError(
            f"The config has the inputs {list(names)}, but forward() takes {list(arguments)}."
        )
    if set(names) == set(arguments):
        return list(arguments)
    places = _places(names, len(arguments))
    return [places[place] for place in range(len(arguments))]


def _places(names: Sequence[str], available: int) -> dict[int, str]:
    """Positions from `name__index` if every name has that form, or else from the config's order."""
    suffixes = [name.partition("__")[2] for name in names]
    indexed = all(suffix.isdecimal() for suffix in suffixes)
    places = dict(zip(map(int, suffixes) if indexed else range(len(names)), names, strict=True))
    if len(places) < len(names) or max(places) >= available:
        raise ConfigError(
            f"{list(names)} need distinct positions, and forward() has only {available}."
        )
    return places
