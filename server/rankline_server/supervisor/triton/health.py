"""Finds out when our own Triton has to be restarted, without mistaking a busy machine for that.

A process that is dead or stopped shows in /proc, whatever the load. A hang shows only in a call
that gets no answer, and that counts only while the model answers nobody else either.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from pathlib import Path

from rankline_contract.errors import RanklineError
from rankline_server.common.background import first_of, running
from rankline_server.engines.triton.errors import UnavailableError

from .hosting import Hosted, Hosting
from .process import TritonProcess

_LOOK_SECONDS = 0.25
_LOOKS_TO_BE_SURE = 4
_PROBE_SECONDS = 5.0
_FAILED_PROBES = 3
# Counted in samples, so that time for which the whole machine was paused does not count.
_SAMPLE_SECONDS = 1.0
_IDLE_SAMPLES, _BUSY_SAMPLES = 10, 120

# A queue with limits turns requests away under the same status as a broken model.
_SHED = re.compile("maximum queue size|Request timeout expired")
_STUB = "triton_python_backend_stub"
_STOPPED, _WORKING, _ENDED = "T", ("R", "D"), ("Z", "X", "")


class Health:
    """For one life of the server."""

    def __init__(self, process: TritonProcess, hosting: Hosting) -> None:
        assert process.pid is not None
        self._process, self._pid, self._hosting = process, process.pid, hosting
        self._stubs: list[int] = []
        self._stubs_of: tuple[Hosted | None, list[str]] = None, []

    async def fault(self) -> str:
        """Wait until something is wrong, and say what."""
        return await first_of(self._ended(), self._stopped(), self._stub_lost(), self._hung())

    async def _ended(self) -> str:
        while self._process.running:
            await asyncio.sleep(_LOOK_SECONDS / 2)
        return "Triton stopped"

    async def _stopped(self) -> str:
        looks = 0
        while looks < _LOOKS_TO_BE_SURE:
            await asyncio.sleep(_LOOK_SECONDS)
            states = [_state(Path(f"/proc/{pid}")) for pid in (self._pid, *self._stubs)]
            looks = looks + 1 if _STOPPED in states else 0
        return "Triton is frozen" if states[0] == _STOPPED else "Triton has a frozen Python process"

    async def _stub_lost(self) -> str:
        """This version of Triton neither replaces a dead stub nor reports its model as unready."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            served, models = self._hosting.served, list(self._hosting.probes)
            if served is None or not models:
                continue
            if (served, models) == self._stubs_of and all(map(_is_alive, self._stubs)):
                continue
            with suppress(RanklineError):
                # A variant's models may have been let go meanwhile.
                if (model := await self._count_stubs(served, models)) in self._hosting.probes:
                    return f"Triton has lost a Python process of '{model}'"

    async def _count_stubs(self, served: Hosted, models: list[str]) -> str | None:
        """Returns a model that has too few."""
        manifest, control = served.release.manifest, self._hosting.control
        wanted = {model: await control.instances(model) for model in models}
        stubs = dict(_stubs_under(self._pid))
        # During a switch, the entry model's last version ends a moment before `served` changes.
        if not await control.is_ready(manifest.entry_model, manifest.number):
            return None
        found = []
        for model, count in wanted.items():
            version = manifest.number if model == manifest.entry_model else 1
            own = [pid for pid, line in stubs.items() if f"/{model}/{version}/" in line]
            if len(own) < count:
                return model
            found += own
        self._stubs, self._stubs_of = found, (served, models)
        return None

    async def _hung(self) -> str:
        control, failures = self._hosting.control, 0
        while failures < _FAILED_PROBES:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                if not await self._answers(control.ping()):
                    return "Triton does not answer"
                for model, inputs in self._hosting.probes.items():
                    if not await self._answers(control.try_out(model, inputs), model):
                        return f"Triton does not answer for '{model}'"
                failures = 0
            except UnavailableError as error:
                failures, reason = failures + 1, str(error).rstrip(".")
        return reason

    async def _answers(self, call: Awaitable[None], model: str | None = None) -> bool:
        control = self._hosting.control
        idle = waited = 0

        async def forgive_a_queue() -> None:
            nonlocal idle, waited
            last = None
            while model is not None:
                await asyncio.sleep(_SAMPLE_SECONDS)
                with suppress(RanklineError):
                    if last != (last := await control.answered(model)):
                        idle = waited = 0

        async with running(call, forgive_a_queue()) as (probe, _):
            while idle < _IDLE_SAMPLES and waited < _BUSY_SAMPLES:
                await asyncio.wait([probe], timeout=_SAMPLE_SECONDS)
                if probe.done():
                    # A model that finds fault with the request has answered too.
                    error = probe.exception()
                    if isinstance(error, UnavailableError) and not _SHED.search(str(error)):
                        raise error
                    return True
                waited += 1
                idle += not any(map(_is_working, (self._pid, *self._stubs)))
        return False


def _stat(folder: Path) -> list[str]:
    """The fields after the name, which may hold anything: the state, the parent and so on."""
    try:
        return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def _state(folder: Path) -> str:
    return "".join(_stat(folder)[:1])


def _is_alive(pid: int) -> bool:
    return _state(Path(f"/proc/{pid}")) not in _ENDED


def _is_working(pid: int) -> bool:
    """Whether a thread computes, waits for a core or waits for the disk."""
    with suppress(OSError):
        return any(_state(thread) in _WORKING for thread in Path(f"/proc/{pid}/task").iterdir())
    return False


def _stubs_under(triton: int) -> Iterator[tuple[int, str]]:
    """Each live stub's id and command line, which holds the path of its model's version."""
    for folder in Path("/proc").iterdir():
        if folder.name.isdecimal() and _stat(folder)[1:2] == [str(triton)]:
            with suppress(OSError):
                line = (folder / "cmdline").read_bytes().decode(errors="replace")
                if _STUB in line:
                    yield int(folder.name), line
