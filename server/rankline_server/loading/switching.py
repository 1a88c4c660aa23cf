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

from rankline_contract.errors import RanklineError, ServingError
from rankline_contract.manifest.live import LIVE
from rankline_contract.manifest.release import Manifest, Release
from rankline_releases.files.watching import release_stamp

from ..common.background import cancelled
from ..common.options import WorkerSetup
from ..common.worker_protocol import (
    ControlSocket,
    DesiredState,
    Routing,
    Status,
    VerifiedRelease,
    WorkerState,
)
from ..engines.engine import Engine, LocalEngine, TritonEngine, short_turns
from .release import LoadedRelease

_RETRY_SECONDS = 5.0
# After this, a release serves while it counts the rest of the stored visits.
_COUNTING_SECONDS = 20.0


class Releases:
    """Holds what `supervisor` asks for. Without one, it keeps to the live release."""

    def __init__(
        self,
        setup: WorkerSetup,
        prepare: Callable[[Release, Engine], LoadedRelease],
        supervisor: socket.socket | None = None,
    ) -> None:
        """`prepare` runs off the event loop, and may raise to refuse the release."""
        self._setup, self._prepare, self._supervisor = setup, prepare, supervisor
        self.routing = Routing()
        self.by_variant: dict[str, LoadedRelease] = {}
        """With `live`, from the end of `start`. One that has no release to serve yet is absent."""
        self._desired = DesiredState()
        self._held: dict[str, LoadedRelease] = {}
        self._draining: dict[asyncio.Task[None], LoadedRelease] = {}
        self._failed: dict[str, tuple[VerifiedRelease, str]] = {}
        self._loading: str | None = None
        self._accepting = False
        self._control: ControlSocket | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._changed, self._serving = asyncio.Event(), asyncio.Event()
        # Always the same thread, so that each release reuses the heap that the last one freed.
        self._loader = ThreadPoolExecutor(1, "loader")

    @property
    def current(self) -> LoadedRelease:
        return self.by_variant[LIVE]

    @property
    def names_by_variant(self) -> dict[str, str]:
        return {variant: loaded.name for variant, loaded in self.by_variant.items()}

    @property
    def status(self) -> Status:
        return self._desired.status

    def for_each(self, action: Callable[[LoadedRelease], None]) -> None:
        """Of the releases that are served, and any that are coming or going."""
        for loaded in (*self._held.values(), *self._draining.values()):
            action(loaded)

    async def start(self) -> None:
        """Return once there is a release to serve."""
        if self._supervisor is None:
            live = await self._load(lambda: Release.live(self._setup.repository))
            self._held[live.name] = self.by_variant[LIVE] = live
            return
        self._control = await ControlSocket.open(self._supervisor)
        self._tasks = [
            asyncio.create_task(job) for job in (self._listen(self._control), self._fill())
        ]
        await self._serving.wait()
        if not self.by_variant:
            raise ServingError("The supervisor ended before this worker had a release.")

    def report_accepting(self) -> None:
        self._accepting = True
        self._report()

    async def close(self) -> None:
        await cancelled(*self._tasks)
        closing = [loaded.close() for loaded in self._held.values()]
        await asyncio.gather(*self._draining, *closing, return_exceptions=True)
        self._loader.shutdown(wait=False)
        if self._control is not None:
            self._control.close()

    async def _listen(self, control: ControlSocket) -> None:
        while (message := await control.receive()) is not None:
            self._desired = DesiredState.from_json(message)
            self._obey()
            self._changed.set()
        self._serving.set()

    def _obey(self) -> None:
        """Do all that needs no loading."""
        hold, serve = self._desired.hold, self._desired.serve
        if serve in self._held:
            self._route(self._held[serve])
        for name in self._held.keys() - hold.keys():
            if self._held[name] not in self.by_variant.values():
                task = asyncio.create_task(self._held[name].close())
                self._draining[task] = self._held.pop(name)
                task.add_done_callback(self._forget)
        self._failed = {
            name: failure for name, failure in self._failed.items() if hold.get(name) == failure[0]
        }
        self._report()

    def _route(self, live: LoadedRelease) -> None:
        self.routing = self._desired.routing
        names = self.routing.releases
        held = {variant: self._held[n] for variant, n in names.items() if n in self._held}
        self.by_variant = {LIVE: live} | held
        # A new worker that began any sooner would give the variants' users to the live release.
        if all(name in self._held or name in self._failed for name in names.values()):
            self._serving.set()

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._draining[task]
        # Cycles would keep the release's memory until the next full collection, which is rare.
        gc.collect()
        self._report()

    def _report(self) -> None:
        if self._control is not None:
            ready = list(self._held)
            held = ready + [loaded.name for loaded in self._draining.values()]
            failed = {name: reason for name, (_, reason) in self._failed.items()}
            serial, accepting = self._desired.serial, self._accepting
            self._control.send(
                WorkerState(serial, ready, held, failed, accepting, loading=self._loading)
            )

    async def _fill(self) -> None:
        """Load what the supervisor names, one release at a time."""
        clock, retry_at = asyncio.get_running_loop().time, 0.0
        while True:
            hold = self._desired.hold
            name = next((n for n in hold if n not in self._held and n not in self._failed), None)
            if name is not None:
                await self._take_up(name, hold[name])
                retry_at = clock() + _RETRY_SECONDS
                continue
            self._changed.clear()
            await self._changed.wait()
            # A restarted worker has nothing else to serve, and the files may have been repaired.
            if self._desired.serve in self._failed and clock() > retry_at:
                await self._take_up(self._desired.serve, self._failed[self._desired.serve][0])
                retry_at = clock() + _RETRY_SECONDS

    async def _take_up(self, name: str, verified: VerifiedRelease) -> None:
        self._loading = name
        self._report()
        try:
            self._held[name] = await self._load(lambda: self._open(verified))
            self._failed.pop(name, None)
        except RanklineError as error:
            self._failed[name] = verified, str(error)
        except Exception as error:  # Whatever is wrong with a new release, the old one serves on.
            self._failed[name] = verified, f"Loading it raised {type(error).__name__}: {error}"
        self._loading = None
        self._obey()

    def _open(self, verified: VerifiedRelease) -> Release:
        repository = self._setup.repository
        unchanged = False
        with suppress(RanklineError):
            manifest = Manifest.read(repository / verified.entry_model / str(verified.number))
            unchanged = release_stamp(repository, manifest) == verified.stamp
        return Release(repository, verified.entry_model, verified.number, check=not unchanged)

    async def _load(self, open_release: Callable[[], Release]) -> LoadedRelease:
        def load() -> LoadedRelease:
            release = open_release()
            return self._prepare(release, self._engine_for(release))

        with short_turns():
            loaded = await asyncio.get_running_loop().run_in_executor(self._loader, load)
        if loaded.counts is not None:
            await loaded.counts.catch_up(_COUNTING_SECONDS)
        return loaded

    def _engine_for(self, release: Release) -> Engine:
        if self._setup.triton_url:
            # The supervisor has tried the models there.
            return TritonEngine(release, self._setup.triton_url, self._setup.options.triton_seconds)
        engine = LocalEngine(release, device=self._setup.options.device)
        engine.run_now(release.warm_up())
        return engine
