"""Follows live.json: loads each release that it names everywhere, and only then routes to it.

The live release goes first, and any change of live.json ends what is under way. So no variant,
whether slow or damaged, stands in the way of a rollback.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from rankline_contract.errors import RanklineError, ServingError, StorageError
from rankline_contract.manifest.live import LIVE_FILE, Live, read_live
from rankline_contract.manifest.release import Release
from rankline_releases.files.leases import lease
from rankline_releases.files.watching import Watch

from ..common.background import Result, Say, all_of, first_of, in_thread
from ..common.worker_protocol import Routing, VerifiedRelease
from ..engines.triton.errors import UnavailableError
from .pool import WorkerPool
from .refusals import Refusals
from .release_checks import Candidate

if TYPE_CHECKING:
    from .triton.hosting import Hosted, Hosting

_LOOK_SECONDS = 0.1
_WAIT_SECONDS = 0.25
# Another Triton may read its own copy of the repository, where the files arrive later.
_RETRY_ELSEWHERE_SECONDS = 30.0
_RETRY_UNAVAILABLE_SECONDS = 1.0
_VARIANTS_AT_START_SECONDS = 30.0
_CRASHES_TO_BLAME_A_RELEASE = 2

Step = Callable[[Release, VerifiedRelease], Awaitable[None]]


class _SupersededError(Exception):
    """live.json changed while a release was being loaded."""


class _TritonRefusedError(ServingError):
    """Triton answered, and could not load or run a model."""


def _demands(live: Live | None) -> Live | None:
    """Without what concerns no server, and changes when a prune follows an export."""
    return live and replace(live, earlier=[], held=False)


class Rollout:
    """`hosting` is None for the local engine."""

    def __init__(self, first: Release, pool: WorkerPool, hosting: Hosting | None, say: Say) -> None:
        self.release = first
        self._repository = first.repository
        self._pool, self._hosting, self._say = pool, hosting, say
        self._refusals = Refusals(pool, say)
        self._live = Live(first.manifest.entry_model, first.manifest.number, [])
        self._ready = {first.name: first}
        """The releases that all workers and Triton have loaded."""
        self._routes: dict[str, str] = {}
        """The release that answers for each variant."""
        self._failed: dict[str, Candidate] = {}
        self._leases = {first.name: lease(self._candidate(first.name).folder)}
        self._watch: Watch | None = None
        self._considered, self._is_open = asyncio.Event(), False

    async def begin(self, verified: VerifiedRelease) -> None:
        """Load the first release. Any obstacle is an error."""
        await self._make_live(self.release, verified)

    async def open(self) -> None:
        """Let requests in once `follow` has tried the variants, whose users must not stray."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._considered.wait(), _VARIANTS_AT_START_SECONDS)
        self._is_open = True
        self._route()
        await self._pool.wait_until_accepting()

    async def follow(self) -> NoReturn:
        while True:
            if bool(self._faults()) or await in_thread(self._is_due):
                await self._consider()
                await self._settle()
                self._considered.set()
            await asyncio.sleep(_LOOK_SECONDS)

    def close(self) -> None:
        self._end_leases(set(self._leases))

    def _is_due(self) -> bool:
        if self._watch is None or self._watch.changed():
            return True
        return any(candidate.is_due() for candidate in self._failed.values())

    async def _consider(self) -> None:
        await self._drop_faulty()
        try:
            self._live = await in_thread(self._read_live)
        except (RanklineError, OSError) as error:
            self._failed.clear()
            self._refuse(LIVE_FILE, error)
            return
        live, *others = wanted = self._wanted()
        self._failed = {name: each for name, each in self._failed.items() if name in wanted}
        self._refusals.asked_for(wanted)
        # A change of shares waits for no load.
        self._route()
        try:
            if live == self.release.name:
                await self._confirm()
            else:
                self._refusals.accept(LIVE_FILE)
                self._pool.note(behind=True)
                await self._attempt(live, self._switch)
            for name in others:
                if name not in self._ready:
                    await self._attempt(name, self._add)
                elif self._failed.pop(name, None):
                    self._refusals.accept(name)
        except _SupersededError:
            self._watch = None

    def _read_live(self) -> Live:
        self._watch = Watch()
        self._watch.add([self._repository / LIVE_FILE])
        if (live := read_live(self._repository)) is None:
            raise StorageError(f"{self._repository / LIVE_FILE} is missing.")
        if live.entry_model != (served := self.release.manifest.entry_model):
            raise StorageError(
                f"{LIVE_FILE} names a release of '{live.entry_model}', and this server was started "
                f"for '{served}'. Restart `rankline serve` to serve it."
            )
        return live

    def _wanted(self) -> list[str]:
        """The releases that live.json names, each once, and the live one first."""
        return list(dict.fromkeys(map(str, self._live.numbers.values())))

    def _candidate(self, name: str) -> Candidate:
        return Candidate(self._repository, self._live.entry_model, int(name))

    async def _confirm(self) -> None:
        """Make sure that the live number still means the release that is served."""
        assert self._watch is not None
        candidate = self._candidate(self.release.name)
        self._failed.pop(candidate.name, None)
        await in_thread(self._watch.add, [candidate.manifest_file])
        try:
            await in_thread(candidate.watch_files, self.release)
        except Exception as error:
            self._refuse(LIVE_FILE, error)
        else:
            self._refusals.accept(LIVE_FILE)
            self._refusals.accept(candidate.name)
            self._pool.note(behind=False)

    async def _attempt(self, name: str, step: Step) -> None:
        if name in self._failed and not await in_thread(self._failed[name].is_due):
            return
        candidate = self._failed.pop(name, None) or self._candidate(name)
        if name not in self._leases:
            self._leases[name] = await in_thread(lease, candidate.folder)
        checked = None
        try:
            checked = await self._while_live(in_thread(candidate.checked, self._ready.get(name)))
            await step(*checked)
        except _SupersededError:
            raise
        except UnavailableError as error:
            self._refusals.tell(name, f"Release {name} waits for Triton. {error}")
            candidate.retry_at = time.monotonic() + _RETRY_UNAVAILABLE_SECONDS
            self._failed[name] = candidate
        except Exception as error:  # Whatever is wrong with a new release, the others serve on.
            self._give_up(candidate, error, by_triton=isinstance(error, _TritonRefusedError))
        await self._settle()

    async def _switch(self, release: Release, verified: VerifiedRelease) -> None:
        started, old = time.monotonic(), self.release.name
        with self._hosting.switching() if self._hosting else nullcontext():
            await self._outlasting_triton(self._make_live, release, verified)
        # A variant that only made do with the old release must not outlast a rollback on it.
        self._routes = {key: release.name if n == old else n for key, n in self._routes.items()}
        self._pool.note(switches=self._pool.status.switches + 1, behind=False)
        self._refusals.accept(release.name)
        await self._settle()
        self._say(f"Switched to release {release.name} in {time.monotonic() - started:.1f} s.")

    async def _add(self, release: Release, verified: VerifiedRelease) -> None:
        started = time.monotonic()
        if self._hosting is not None and self._hosting.owned:
            await self._outlasting_triton(self._load_beside, release, verified)
        else:
            # Another Triton may never get these models, and the other variants are waiting.
            await self._load_beside(release, verified)
        self._refusals.accept(release.name)
        await self._settle()
        seconds = time.monotonic() - started
        self._say(
            f"Loaded release {release.name} {self._purpose(release.name)} in {seconds:.1f} s."
        )

    async def _make_live(self, release: Release, verified: VerifiedRelease) -> None:
        """The entry model goes last, since gRPC callers see it as soon as it has loaded."""
        with self._pool.switching_to(release.name, verified):
            loads = self._host(release, verified), self._pool.load(release.name, verified)
            hosted, _ = await self._while_live(all_of(*loads))
            if self._hosting is not None:
                await self._hosting.serve(hosted)
        self.release = self._ready[release.name] = release

    async def _load_beside(self, release: Release, verified: VerifiedRelease) -> None:
        hosted = await self._while_live(self._host(release, verified))
        await self._while_live(self._pool.load(release.name, verified))
        if self._hosting is not None and hosted is not None:
            self._hosting.keep(hosted)
        self._ready[release.name] = release

    async def _host(self, release: Release, verified: VerifiedRelease) -> Hosted | None:
        if self._hosting is None:
            return None
        try:
            return await self._hosting.load(release, verified.stamp)
        except UnavailableError:
            raise
        except ServingError as error:
            raise _TritonRefusedError(error) from error

    async def _outlasting_triton(
        self, step: Step, release: Release, verified: VerifiedRelease
    ) -> None:
        """Repeat the step while Triton is away, unless this release is what ends it."""
        crashes, told = self._hosting.crashes if self._hosting else 0, False
        while True:
            try:
                return await step(release, verified)
            except UnavailableError as error:
                if self._hosting and self._hosting.crashes - crashes >= _CRASHES_TO_BLAME_A_RELEASE:
                    raise ServingError("Triton keeps failing while it loads it.") from error
                if not told:
                    told = True
                    self._say(f"Release {release.name} waits for Triton. {error}")
                await self._while_live(asyncio.sleep(_WAIT_SECONDS))

    async def _while_live(self, job: Awaitable[Result]) -> Result:
        """Give the job up if live.json moves on, as at the rollback of a release that is slow."""

        async def moved_on() -> NoReturn:
            wanted = _demands(self._live)
            with suppress(StorageError):
                while _demands(await in_thread(read_live, self._repository)) == wanted:
                    await asyncio.sleep(_LOOK_SECONDS)
            raise _SupersededError

        # Before `follow` has read the file there is only the first release, to load or to fail on.
        return await (job if self._watch is None else first_of(job, moved_on()))

    def _route(self) -> None:
        """Until a variant's release is ready, it keeps the one that it had."""
        routes, behind = {}, 0
        for key, variant in self._live.variants.items():
            wanted = str(variant.number or self.release.name)
            behind += wanted not in self._ready
            name = wanted if wanted in self._ready else self._routes.get(key, "")
            if name in self._ready:
                routes[key] = name
        self._routes = routes
        self._pool.note(variants_behind=behind)
        if self._is_open:
            slots = {key: variant.slots for key, variant in self._live.variants.items()}
            self._pool.route(self.release.name, Routing(self._live.salt, slots, routes))

    async def _settle(self) -> None:
        """Route to what is ready, and unload the rest once no request uses it."""
        self._route()
        names = self.release.name, *self._routes.values(), *self._wanted()
        self._ready = {name: self._ready[name] for name in names if name in self._ready}
        await self._pool.keep_only(list(self._ready))
        if self._hosting is not None:
            self._hosting.keep_only(self._ready)
        self._end_leases(self._leases.keys() - self._ready.keys())

    def _end_leases(self, names: set[str]) -> None:
        for name in names:
            self._leases.pop(name).close()

    def _faults(self) -> dict[str, str]:
        """Variants' releases that a restarted worker or Triton could not load again."""
        found = self._pool.faults() | (self._hosting.faults if self._hosting else {})
        return {n: why for n, why in found.items() if n in self._ready and n != self.release.name}

    async def _drop_faulty(self) -> None:
        """On all workers, so that a user's answer does not depend on which one is reached."""
        if faults := self._faults():
            for name, reason in faults.items():
                candidate = self._candidate(name)
                with suppress(RanklineError):
                    await in_thread(candidate.watch_files, None)
                del self._ready[name]
                self._give_up(candidate, ServingError(reason), by_triton=True)
            await self._settle()

    def _give_up(self, candidate: Candidate, error: Exception, by_triton: bool) -> None:
        elsewhere = by_triton and self._hosting is not None and not self._hosting.owned
        candidate.give_up(_RETRY_ELSEWHERE_SECONDS if elsewhere else float("inf"))
        self._failed[candidate.name] = candidate
        self._refuse(candidate.name, error)

    def _refuse(self, name: str, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, RanklineError):
            reason = f"Loading it raised {type(error).__name__}: {error}"
        if name in (LIVE_FILE, str(self._live.number)):
            subject = name if name == LIVE_FILE else f"release {name}"
            headline = f"Refused {subject}, and release {self.release.name} stays."
            self._pool.note(behind=True)
        else:
            headline = f"Refused release {name} {self._purpose(name)}."
        self._refusals.refuse(name, headline, reason)

    def _purpose(self, name: str) -> str:
        keys = [key for key, variant in self._live.variants.items() if str(variant.number) == name]
        return f"for the variant {' and '.join(keys)}" if keys else "for its variants"
