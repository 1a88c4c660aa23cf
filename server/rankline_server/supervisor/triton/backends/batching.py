"""Runs all the requests of a dynamic batch in one call, as the native backends do."""

from __future__ import annotations

import gc
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.errors import RanklineError, ServingError
from rankline_server.engines.runners import Session

from .config import ModelConfig


def run_batch(session: Session, config: ModelConfig, requests: Sequence[Arrays]) -> list[Arrays]:
    """Join the requests' inputs, call the session once and give each request its own rows."""
    inputs = {}
    for tensor in config.inputs:
        name = tensor.name
        if len(requests) == 1:
            inputs[name] = requests[0][name].ravel() if tensor.ragged else requests[0][name]
        else:
            parts = [request[name] for request in requests]
            inputs[name] = np.concatenate(parts, axis=None if tensor.ragged else 0)
    outputs = session(inputs)
    if not config.batched:
        return [outputs]

    first = config.inputs[0].name
    sizes = [len(request[first]) for request in requests]
    rows = sum(sizes)
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise ServingError(
                f"Output '{name}' has shape {list(array.shape)}, but the batch has {rows} rows."
            )
    if len(requests) == 1:
        return [outputs]
    answers, start = [], 0
    for size in sizes:
        answers.append({name: array[start : start + size] for name, array in outputs.items()})
        start += size
    return answers


class Backend(ABC):
    """What Triton's Python backend calls. One object serves one model instance."""

    default_file: str

    @abstractmethod
    def open(self, config: ModelConfig) -> Session:
        """Load the model and check the config against it."""

    def initialize(self, arguments: dict[str, str]) -> None:
        # The module exists only inside Triton.
        import triton_python_backend_utils

        self._triton = triton_python_backend_utils
        try:
            self._config = ModelConfig.from_arguments(arguments, self.default_file)
            self._session = self.open(self._config)
        except RanklineError as error:
            raise self._triton.TritonModelException(str(error)) from None
        self._name = arguments["model_name"]
        self._warmup_is_next = self._config.has_warmup
        # A full collection over the imported libraries would stall a batch for milliseconds.
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        response, tensor = self._triton.InferenceResponse, self._triton.Tensor
        inputs = [{part.name(): part.as_numpy() for part in each.inputs()} for each in requests]
        is_warmup, self._warmup_is_next = self._warmup_is_next, False
        try:
            answers = run_batch(self._session, self._config, inputs)
        except Exception as error:  # Raising would write a traceback to the log for every batch.
            if is_warmup:
                # Triton can crash on a failed warm-up before it has logged the reason.
                print(f"The warmup of '{self._name}' failed: {error}", file=sys.stderr, flush=True)
            return [response([], self._triton.TritonError(str(error))) for _ in requests]
        return [response([tensor(*output) for output in answer.items()]) for answer in answers]
