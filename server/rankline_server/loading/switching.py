"""The releases that one worker holds, and its part in a switch.

The supervisor first has every worker load the new release, and only then names it as the one to
serve. A request keeps the release that it began with.
"""

from __future__ import annotations

import asyncio
import gc
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankline_contract.errors import RanklineError, ServingError
from rankline_contract.manifest.live import LIVE, Ranges
from rankline_contract.manifest.release import Manifest, Release
from rankline_releases.files.watching import release_stamp

from ..common.worker_protocol import Link, Orders, Report, Status, Ticket
from ..engines.engine import TRITON_SECONDS, Engine, LocalEngine, TritonEngine, short_turns

DRAIN_SECONDS = 10
_DRAIN_POLL_SECONDS = 0.01
_RETRY_SECONDS = 5.0

Prepare = Callable[[Release, Engine], Any]
"""Returns the gateway's state for a release, or raises to refuse it. Runs off the event loop."""


@dataclass(frozen=True)
class Assignment:
    repository: Path
    triton_url: str | None = None
    """None for the local engine."""
    triton_seconds: float = TRITON_SECONDS


class Loaded:
    """A release that can answer. It is not closed while a request is inside `with loaded`."""

    __slots__ = ("engine", "release", "requests", "state")

    def __init__(self, release: Release, engine: Engine, state: Any) -> None:
        self.release, self.engine, self.state = release, engine, state
        self.requests = 0

    def __enter__(self) -> Loaded:
        self.requests += 1
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.requests -= 1

    async def close(self) -> None:
        for _ in range(round(DRAIN_SECONDS / _DRAIN_POLL_SECONDS)):
            if not self.requests:
                break
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await self.engine.close()


@dataclass(frozen=True)
class Traffic:
    """Which release answers for which variant. It is replaced whole, and only when it changes."""

    loaded: dict[str, Loaded]
    """By variant, with `live`. One that has no release to serve yet is absent."""
    salt: str = ""
    slots: dict[str, Ranges] = field(default_factory=dict)
    """Of the named variants, loaded or not."""


class Releases:
    """Follows the orders that arrive on `supervisor`. Without one, it keeps to the live release."""

    current: Loaded
    traffic: Traffic
    """Both are set by `start`."""

    def __init__(
        self, assignment: Assignment, prepare: Prepare, supervisor: socket.socket | None = None
    ) -> None:
        self._assignment, self._prepare, self._supervisor = assignment, prepare, supervisor
        self._orders = Orders()
        self._held: dict[str, Loaded] = {}
        self._draining: dict[asyncio.Task[None], Loaded] = {}
        self._failed: dict[str, tuple[Ticket, str]] = {}
        self._loading: str | None = None
        self._accepting = False
        self._link: Link | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._changed, self._serving = asyncio.Event(), asyncio.Event()
        # Always the same thread, so that each release reuses the heap that the last one freed.
        self._loader = ThreadPoolExecutor(1, "loader")

    @property
    def loaded(self) -> list[Loaded]:
        """The releases that are served, and any that are coming or going."""
        return [*self._held.values(), *self._draining.values()]

    @property
    def ordered(self) -> set[str]:
        """The names of the releases that any worker may be using. Any thread may ask."""
        return {*self._orders.hold, *(each.release.name for each in self.traffic.loaded.values())}

    @property
    def status(self) -> Status:
        return self._orders.status

    @property
    def refused(self) -> dict[str, str]:
        return self.status.refused

    async def start(self) -> None:
        """Return once there is a release to serve."""
        if self._supervisor is None:
            self.current = await self._load(lambda: Release.live(self._assignment.repository))
            self._held[self.current.release.name] = self.current
            self.traffic = Traffic({LIVE: self.current})
            return
        self._link = await Link.open(self._supervisor)
        self._tasks = [asyncio.create_task(job) for job in (self._listen(self._link), self._fill())]
        await self._serving.wait()
        if not hasattr(self, "current"):
            raise ServingError("The supervisor ended before this worker had a release.")

    def report_accepting(self) -> None:
        self._accepting = True
        self._report()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        closing = [loaded.close() for loaded in self._held.values()]
        await asyncio.gather(*self._tasks, *self._draining, *closing, return_exceptions=True)
        self._loader.shutdown(wait=False)
        if self._link is not None:
            self._link.close()

    async def _listen(self, link: Link) -> None:
        while (message := await link.receive()) is not None:
            self._orders = Orders.from_json(message)
            self._obey()
            self._changed.set()
        self._serving.set()

    def _obey(self) -> None:
        """Do all that needs no loading."""
        hold, serve = self._orders.hold, self._orders.serve
        if serve in self._held:
            self._route(self._held[serve])
        routed = self.traffic.loaded.values() if hasattr(self, "traffic") else ()
        for name in self._held.keys() - hold.keys():
            if self._held[name] not in routed:
                task = asyncio.create_task(self._held[name].close())
                self._draining[task] = self._held.pop(name)
                task.add_done_callback(self._forget)
        self._failed = {
            name: failure for name, failure in self._failed.items() if hold.get(name) == failure[0]
        }
        self._report()

    def _route(self, live: Loaded) -> None:
        split = self._orders.split
        loaded = {key: self._held[n] for key, n in split.releases.items() if n in self._held}
        traffic = Traffic({LIVE: live} | loaded, split.salt, split.slots)
        if traffic != getattr(self, "traffic", None):
            self.traffic, self.current = traffic, live
        # A new worker that began any sooner would give the variants' users to the live release.
        if all(name in self._held or name in self._failed for name in split.releases.values()):
            self._serving.set()

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._draining[task]
        # Cycles would keep the release's memory until the next full collection, which is rare.
        gc.collect()
        self._report()

    def _report(self) -> None:
        if self._link is not None:
            held = [loaded.release.name for loaded in self.loaded]
            ready = list(self._held)
            failed = {name: reason for name, (_, reason) in self._failed.items()}
            serial, accepting = self._orders.serial, self._accepting
            self._link.send(Report(serial, ready, held, failed, accepting, loading=self._loading))

    async def _fill(self) -> None:
        """Load what the orders name, one release at a time."""
        clock, retry_at = asyncio.get_running_loop().time, 0.0
        while True:
            hold = self._orders.hold
            name = next((n for n in hold if n not in self._held and n not in self._failed), None)
            if name is not None:
                await self._take_up(name, hold[name])
                retry_at = clock() + _RETRY_SECONDS
                continue
            self._changed.clear()
            await self._changed.wait()
            # A restarted worker has nothing else to serve, and the files may have been repaired.
            if self._orders.serve in self._failed and clock() > retry_at:
                await self._take_up(self._orders.serve, self._failed[self._orders.serve][0])
                retry_at = clock() + _RETRY_SECONDS

    async def _take_up(self, name: str, ticket: Ticket) -> None:
        self._loading = name
        self._report()
        try:
            self._held[name] = await self._load(lambda: self._open(ticket))
            self._failed.pop(name, None)
        except RanklineError as error:
            self._failed[name] = ticket, str(error)
        except Exception as error:  # Whatever is wrong with a new release, the old one serves on.
            self._failed[name] = ticket, f"Loading it raised {type(error).__name__}: {error}"
        self._loading = None
        self._obey()

    def _open(self, ticket: Ticket) -> Release:
        repository = self._assignment.repository
        unchanged = False
        with suppress(RanklineError):
            manifest = Manifest.read(repository / ticket.entry_model / str(ticket.number))
            unchanged = release_stamp(repository, manifest) == ticket.stamp
        return Release(repository, ticket.entry_model, ticket.number, check=not unchanged)

    async def _load(self, open_release: Callable[[], Release]) -> Loaded:
        def load() -> Loaded:
            release = open_release()
            engine = self._engine_for(release)
            return Loaded(release, engine, self._prepare(release, engine))

        with short_turns():
            return await asyncio.get_running_loop().run_in_executor(self._loader, load)

    def _engine_for(self, release: Release) -> Engine:
        if self._assignment.triton_url:
            # The supervisor has tried the models there.
            return TritonEngine(
                release, self._assignment.triton_url, self._assignment.triton_seconds
            )
        engine = LocalEngine(release)
        engine.run_now(release.warm_up())
        return engine
