"""Calls to a release's tensor models.

An operation is a generator that yields calls and is sent their outputs. A driver runs it on eager
PyTorch, ONNX Runtime, gRPC or Triton's BLS.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from typing import TypeVar

from .arrays import Arrays

# Rows in one call to a tensor model, and so every model's `max_batch_size`.
MAX_BATCH = 64

RETRIEVE, RANK, SCORE = "retrieve", "rank", "score"
# Takes the place of RETRIEVE in a release with an index: it gives the user's vector alone.
ENCODE = "encode"

TENSOR_OUTPUTS = {
    RETRIEVE: ("items", "scores", "user_vector"),
    ENCODE: ("user_vector",),
    RANK: ("scores",),
    SCORE: ("scores",),
}
# Triton hands this input to a model as one flat array, whatever the shapes of a batch's requests.
RAGGED_INPUT = "events"

Result = TypeVar("Result")
Steps = Generator[tuple[str, Arrays], Arrays, Result]


def drive(steps: Steps[Result], call: Callable[[str, Arrays], Arrays]) -> Result:
    """Run an operation, making each tensor call through `call(stage, inputs)`."""
    try:
        step = next(steps)
        while True:
            step = steps.send(call(*step))
    except StopIteration as finished:
        return finished.value


async def drive_async(
    steps: Steps[Result], call: Callable[[str, Arrays], Awaitable[Arrays]]
) -> Result:
    try:
        step = next(steps)
        while True:
            step = steps.send(await call(*step))
    except StopIteration as finished:
        return finished.value


def flattened(inputs: Arrays) -> Arrays:
    """The inputs of a call as the model itself takes them, for drivers that bypass Triton."""
    if RAGGED_INPUT not in inputs:
        return inputs
    return inputs | {RAGGED_INPUT: inputs[RAGGED_INPUT].reshape(-1)}
