"""Where a release's tensor models run: in this process, or in a Triton server."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Protocol

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import (
    RANK,
    TENSOR_OUTPUTS,
    Result,
    Steps,
    drive,
    drive_async,
    flattened,
)
from rankline_contract.errors import ServingError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.encoding import WANTED
from rankline_contract.recommender.stages import join

from ..common.background import cancelled
from ..common.devices import CPU
from ..common.options import TRITON_SECONDS
from .runners import Session, open_onnx, open_torchscript, small_models
from .triton.errors import TooLargeError, UnavailableError

# A trial waits long, so that few pile up in a frozen Triton and the first answer ends the outage.
_TRIAL_SECONDS = 10.0
_TRIAL_PAUSE = 0.1
_SHORT_TURN_SECONDS = 0.0002
# Such a ranker takes less time to run than its features take to send.
_OWN_RANKER_BYTES = 1 << 20

StageTimer = Callable[[str, float], None]

_turns_before: list[float] = []


@contextmanager
def short_turns() -> Iterator[None]:
    """For the event loop, while it waits for a busy thread. Several such waits may overlap.

    The loop gives up the interpreter at every read and write, and by default would then wait 5 ms
    to get it back.
    """
    _turns_before.append(sys.getswitchinterval())
    sys.setswitchinterval(_SHORT_TURN_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(_turns_before.pop())


class Engine(Protocol):
    name: str
    parallel_batches: int
    """How many batches are worth having under way at once."""
    healthy: bool
    """False while the models are known to be out of reach."""
    on_stage: StageTimer | None
    """Is told the stage and the seconds of each tensor call that succeeds."""

    async def run(self, steps: Steps[Result]) -> Result: ...
    async def close(self) -> None: ...


class LocalEngine:
    """Runs on the event loop itself, which saves a hand-over to a thread for each batch."""

    name = "local"
    parallel_batches = 1

    def __init__(self, release: Release, threads: int = 1, device: str = CPU) -> None:
        self.healthy = True
        self.on_stage: StageTimer | None = None
        self._sessions: dict[str, Session] = {}
        for stage, inputs in release.manifest.inputs.items():
            path = release.model_file(stage)
            if release.manifest.model_format == "onnx":
                self._sessions[stage] = open_onnx(path, threads, device)
            else:
                outputs = TENSOR_OUTPUTS[stage]
                self._sessions[stage] = open_torchscript(path, inputs, outputs, threads, device)

    def run_now(self, steps: Steps[Result]) -> Result:
        return drive(steps, self.call)

    async def run(self, steps: Steps[Result]) -> Result:
        return self.run_now(steps)

    async def close(self) -> None:
        self._sessions.clear()

    def call(self, stage: str, inputs: Arrays) -> Arrays:
        started = perf_counter()
        outputs = self._sessions[stage](flattened(inputs))
        if self.on_stage is not None:
            self.on_stage(stage, perf_counter() - started)
        return outputs


class TritonEngine:
    """After a call that Triton leaves unanswered, all fail at once until a trial is answered."""

    name = "triton"
    # One batch is prepared here while Triton computes another.
    parallel_batches = 2

    def __init__(self, release: Release, url: str, seconds: float = TRITON_SECONDS) -> None:
        from .triton.client import TensorClient

        self.healthy = True
        self.on_stage: StageTimer | None = None
        self._client = TensorClient(url)
        self._release, self._models = release, release.manifest.tensor_models
        is_pointwise = "events" not in release.manifest.inputs.get(RANK, ["events"])
        self._own = small_models(release, [RANK] if is_pointwise else [], _OWN_RANKER_BYTES)
        self._seconds = seconds
        self._fault = ""
        self._refused_bytes = math.inf
        """The smallest call that has been refused as too large."""
        self._recovery: asyncio.Task[None] | None = None
        self._closed = False

    async def run(self, steps: Steps[Result]) -> Result:
        return await drive_async(steps, self._call)

    async def close(self) -> None:
        self._closed = True
        if self._recovery is not None:
            await cancelled(self._recovery)
        await self._client.close()

    async def _call(self, stage: str, inputs: Arrays) -> Arrays:
        if not self.healthy and stage not in self._own:
            raise ServingError(self._fault)
        started = perf_counter()
        try:
            outputs = await self._infer(stage, inputs, self._seconds)
        except UnavailableError as error:
            self._trip(str(error))
            raise
        if self.on_stage is not None:
            self.on_stage(stage, perf_counter() - started)
        return outputs

    async def _infer(self, stage: str, inputs: Arrays, seconds: float) -> Arrays:
        """A batch that is too large for a proxy goes in halves."""
        if stage in self._own:
            return self._own[stage](inputs)
        rows, size = len(next(iter(inputs.values()))), sum(a.nbytes for a in inputs.values())
        if rows == 1 or size < self._refused_bytes:
            try:
                return await self._client.infer(self._models[stage], inputs, seconds)
            except TooLargeError:
                if rows == 1:
                    raise
                self._refused_bytes = min(self._refused_bytes, size)
        return join(
            await asyncio.gather(*(self._infer(stage, h, seconds) for h in _halves(inputs)))
        )

    def _trip(self, fault: str) -> None:
        if self.healthy and not self._closed:
            self.healthy, self._fault = False, fault
            self._recovery = asyncio.create_task(self._recover())

    async def _recover(self) -> None:
        def call(stage: str, inputs: Arrays) -> Awaitable[Arrays]:
            return self._infer(stage, inputs, max(_TRIAL_SECONDS, self._seconds))

        while not self.healthy:
            try:
                await drive_async(self._release.warm_up(), call)
            except UnavailableError:
                self._client.reconnect()
                await asyncio.sleep(_TRIAL_PAUSE)
                continue
            except Exception:  # Triton has answered, and each request will report its own error.
                pass
            self.healthy = True


def _halves(inputs: Arrays) -> list[Arrays]:
    if "sizes" in inputs:
        # A shortlist is as long as the most that its batch wants, and the halves must agree.
        sizes = inputs["sizes"].copy()
        sizes[:, WANTED] = sizes[:, WANTED].max()
        inputs = inputs | {"sizes": sizes}
    middle = len(next(iter(inputs.values()))) // 2
    parts = slice(middle), slice(middle, None)
    return [{name: array[part] for name, array in inputs.items()} for part in parts]
