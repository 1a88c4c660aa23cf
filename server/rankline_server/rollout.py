"""Follows live.json: checks the release that it names, and switches everything to it or nothing."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from rankline_contract.errors import RanklineError, ServingError, StorageError
from rankline_contract.live import LIVE_FILE, Live, read_live
from rankline_contract.release import MANIFEST_FILE, Manifest, Release

from .background import Result, Say, all_of, first_of, in_thread
from .orders import Ticket
from .pool import Pool
from .stamps import Watch, release_stamp
from .triton import CONFIG_FILE
from .triton.errors import UnavailableError

if TYPE_CHECKING:
    from .triton.hosting import Hosted, Hosting

_LOOK_SECONDS = 0.1
_WAIT_SECONDS = 0.25
# Another Triton may read its own copy of the repository, where the files arrive later.
_RETRY_ELSEWHERE_SECONDS = 30.0
_CRASHES_TO_BLAME_A_RELEASE = 2
_REMEMBERED_REFUSALS = 16


class _SupersededError(Exception):
    """live.json changed during a switch."""


def check(repository: Path, entry_model: str, number: int) -> tuple[Release, Ticket]:
    """Verify a release's files, once for all workers."""
    stamp = ""
    # The stamp comes first, so that it does not cover a change made during the check.
    with suppress(StorageError):
        stamp = release_stamp(repository, Manifest.read(repository / entry_model / str(number)))
    return Release(repository, entry_model, number), Ticket(entry_model, number, stamp)


class Rollout:
    """`hosting` is None for the local engine."""

    def __init__(self, first: Release, pool: Pool, hosting: Hosting | None, say: Say) -> None:
        self.release = first
        self._repository = first.repository
        self._pool, self._hosting, self._say = pool, hosting, say
        self._watch = Watch()
        self._retry_at = 0.0
        self._last_refusal: tuple[str, str] | None = None

    async def begin(self, ticket: Ticket) -> None:
        """Serve the first release. Any obstacle is an error."""
        await self._commit(self.release, await self._load(self.release, ticket))
        await self._retire_others()
        await self._pool.wait_until_accepting()

    async def follow(self) -> NoReturn:
        while True:
            if time.monotonic() >= self._retry_at or await in_thread(self._watch.changed):
                self._watch, self._retry_at = Watch(), float("inf")
                await self._consider()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _consider(self) -> None:
        name = LIVE_FILE
        try:
            live = await in_thread(self._read_live)
            if live.number != self.release.manifest.number:
                name = str(live.number)
            if await in_thread(self._differs, live):
                self._note_refusals(behind=True)
                with self._hosting.switching() if self._hosting else nullcontext():
                    await self._switch(live)
            else:
                self._accept(self.release.name)
        except _SupersededError:
            self._retry_at = 0.0
        except RanklineError as error:
            self._refuse(name, str(error))
        except Exception as error:  # Whatever is wrong with a new release, the old one serves on.
            self._refuse(name, f"Loading it raised {type(error).__name__}: {error}")
        await self._retire_others()

    def _read_live(self) -> Live:
        self._watch.add([self._repository / LIVE_FILE])
        if (live := read_live(self._repository)) is None:
            raise StorageError(f"{self._repository / LIVE_FILE} is missing.")
        return live

    def _differs(self, live: Live) -> bool:
        """Whether it names another release. From here on, a repair of that one is noticed."""
        served = self.release.manifest
        if live.entry_model != served.entry_model:
            raise StorageError(
                f"{LIVE_FILE} names a release of '{live.entry_model}', and this server was started "
                f"for '{served.entry_model}'. Restart `rankline serve` to serve it."
            )
        folder = self._repository / live.entry_model / str(live.number)
        self._watch.add([folder / MANIFEST_FILE])
        manifest = Manifest.read(folder)
        if manifest.number != live.number or manifest.entry_model != live.entry_model:
            raise StorageError(f"{folder} holds a copy of another release. Export the run again.")
        if live.number == served.number:
            if manifest.checksums != served.checksums:
                raise StorageError(
                    f"Another release has taken the number {live.number}. Export it again under "
                    "the next number, or restart `rankline serve`."
                )
            return False
        models = (manifest.entry_model, *manifest.tensor_models.values())
        files = [*manifest.checksums, *(f"{model}/{CONFIG_FILE}" for model in models)]
        self._watch.add(self._repository / n for n in (*files, manifest.history_file) if n)
        return True

    async def _switch(self, live: Live) -> None:
        started, told = time.monotonic(), False
        checking = in_thread(check, self._repository, live.entry_model, live.number)
        release, ticket = await self._while_live(live, checking)
        crashes = self._hosting.crashes if self._hosting else 0
        while True:
            try:
                hosted = await self._while_live(live, self._load(release, ticket))
                await self._commit(release, hosted)
                break
            except UnavailableError as error:
                if self._hosting and self._hosting.crashes - crashes >= _CRASHES_TO_BLAME_A_RELEASE:
                    raise ServingError("Triton keeps failing while it loads it.") from error
                if not told:
                    told = True
                    self._say(f"Release {release.name} waits for Triton. {error}")
                await self._while_live(live, asyncio.sleep(_WAIT_SECONDS))
        self._pool.note(switches=self._pool.status.switches + 1)
        self._accept(release.name)
        await self._retire_others()
        self._say(f"Switched to release {release.name} in {time.monotonic() - started:.1f} s.")

    async def _while_live(self, live: Live, job: Awaitable[Result]) -> Result:
        """Give the job up if live.json moves on, as at the rollback of a release that is slow."""

        async def moved_on() -> NoReturn:
            with suppress(StorageError):
                while await in_thread(read_live, self._repository) == live:
                    await asyncio.sleep(_LOOK_SECONDS)
            raise _SupersededError

        return await first_of(job, moved_on())

    async def _load(self, release: Release, ticket: Ticket) -> Hosted | None:
        loads = self._host(release, ticket), self._pool.load(release.name, ticket)
        return (await all_of(*loads))[0]

    async def _host(self, release: Release, ticket: Ticket) -> Hosted | None:
        if self._hosting is None:
            return None
        try:
            return await self._hosting.load(release, ticket.stamp)
        except ServingError as error:
            if not (self._hosting.owned or isinstance(error, UnavailableError)):
                self._retry_at = time.monotonic() + _RETRY_ELSEWHERE_SECONDS
            raise

    async def _commit(self, release: Release, hosted: Hosted | None) -> None:
        """The entry model goes last, since gRPC callers see it as soon as it has loaded."""
        if self._hosting is not None and hosted is not None:
            await self._hosting.serve(hosted)
        self.release = release

    async def _retire_others(self) -> None:
        await self._pool.serve_only(self.release.name)
        if self._hosting is not None:
            self._hosting.let_go()

    def _accept(self, name: str) -> None:
        self._last_refusal = None
        self._note_refusals(behind=False, without=name)

    def _refuse(self, name: str, reason: str) -> None:
        if self._last_refusal != (name, reason):
            self._last_refusal = name, reason
            subject = name if name == LIVE_FILE else f"release {name}"
            self._say(f"Refused {subject}, and release {self.release.name} stays. {reason}")
            self._pool.note(refusals=self._pool.status.refusals + 1)
        self._note_refusals(behind=True, without=name, latest={name: reason})

    def _note_refusals(
        self, behind: bool, without: str = "", latest: dict[str, str] | None = None
    ) -> None:
        known = self._pool.status.refused.items()
        kept = [entry for entry in known if entry[0] not in (without, LIVE_FILE)]
        self._pool.note(behind=behind, refused=dict(kept[-_REMEMBERED_REFUSALS:]) | (latest or {}))
