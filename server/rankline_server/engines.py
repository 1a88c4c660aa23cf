"""Where a release's tensor models run: in this process, or in a Triton server."""

from __future__ import annotations

from typing import Protocol

from rankline_contract.arrays import Arrays
from rankline_contract.pipeline import TENSOR_OUTPUTS, Steps, drive, drive_async, flattened
from rankline_contract.query import Answer
from rankline_contract.release import Release

from .sessions import Session, open_onnx, open_torchscript

_TRITON_SECONDS = 30.0


class Engine(Protocol):
    parallel_batches: int
    """How many batches are worth having under way at once."""

    async def run(self, steps: Steps[list[Answer]]) -> list[Answer]: ...
    async def is_ready(self) -> bool: ...
    async def close(self) -> None: ...


class LocalEngine:
    """Runs on the event loop itself, which saves a hand-over to a thread for each batch."""

    parallel_batches = 1

    def __init__(self, release: Release, threads: int = 1) -> None:
        self._sessions: dict[str, Session] = {}
        for stage, inputs in release.manifest.settings.inputs.items():
            path = release.model_file(stage)
            if release.manifest.model_format == "onnx":
                self._sessions[stage] = open_onnx(path, threads)
            else:
                outputs = TENSOR_OUTPUTS[stage]
                self._sessions[stage] = open_torchscript(path, inputs, outputs, threads)

    def run_now(self, steps: Steps[list[Answer]]) -> list[Answer]:
        return drive(steps, self.call)

    async def run(self, steps: Steps[list[Answer]]) -> list[Answer]:
        return self.run_now(steps)

    async def is_ready(self) -> bool:
        return True

    async def close(self) -> None:
        self._sessions.clear()

    def call(self, stage: str, inputs: Arrays) -> Arrays:
        return self._sessions[stage](flattened(inputs))


class TritonEngine:
    # One batch is prepared here while Triton computes another.
    parallel_batches = 2

    def __init__(self, release: Release, url: str) -> None:
        from .triton.client import TensorClient

        self._client = TensorClient(url)
        self._models = release.manifest.tensor_models

    async def run(self, steps: Steps[list[Answer]]) -> list[Answer]:
        return await drive_async(steps, self._call)

    async def is_ready(self) -> bool:
        return all([await self._client.is_ready(model) for model in self._models.values()])

    async def close(self) -> None:
        await self._client.close()

    async def _call(self, stage: str, inputs: Arrays) -> Arrays:
        return await self._client.infer(self._models[stage], inputs, _TRITON_SECONDS)
