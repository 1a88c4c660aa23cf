"""Keeps the models of the releases in use loaded in a Triton server, and unloads the others."""

from __future__ import annotations

import asyncio
import copy
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.files import verify
from rankline_contract.base.tensor_calls import drive_async
from rankline_contract.errors import RanklineError, ServingError, StorageError
from rankline_contract.manifest.release import Release
from rankline_releases.files.watching import release_stamp
from rankline_releases.triton_config import BY_CORES
from rankline_server.common.background import UNSTABLE_SECONDS, Backoff, Say, all_of, in_thread
from rankline_server.common.cores import default_instances
from rankline_server.common.devices import CPU
from rankline_server.engines.triton.client import TensorClient
from rankline_server.engines.triton.errors import ControlClosedError, UnavailableError

from . import ENTRY_BACKEND, FATAL_PARAMETER, KEY_VARIABLE, SOCKET_VARIABLE
from .control import Control, blank_inputs, read_config
from .process import TritonProcess
from .several import hides_several

_TEND_SECONDS = 0.5
# Unloading waits, since other gateways may use the same Triton and switch a little later.
_LINGER_SECONDS = {True: 2.0, False: 30.0}
_TRIAL_SECONDS = 120.0
_OUTAGES_TO_BLAME_A_RELEASE = 2


@dataclass(frozen=True, eq=False)
class Hosted:
    """A release whose tensor models have given an answer."""

    release: Release
    stamp: str
    entry_config: Any
    """With this release as its only version. The file follows live.json, even to a refused one."""
    probes: dict[str, Arrays]
    """The inputs of a request for each model."""

    @property
    def tensor_models(self) -> list[str]:
        return list(self.release.manifest.tensor_models.values())


class Hosting:
    """`own` is the server's process if we started it, so that nobody else loads models into it."""

    def __init__(
        self,
        url: str,
        own: TritonProcess | None,
        say: Say,
        note: Callable[..., None],
        device: str = CPU,
    ) -> None:
        if own is not None:
            self.control = Control(url, socket=lambda: own.http_socket)
        elif socket := os.environ.get(SOCKET_VARIABLE):
            self.control = Control(url, socket=lambda: Path(socket))
        else:
            self.control = Control(url, os.environ.get(KEY_VARIABLE))
        self._client, self._url, self._device = TensorClient(url), url, device
        self._say, self._note, self.owned = say, note, own is not None
        self.served: Hosted | None = None
        """The live release, which alone has the entry model."""
        self.faults: dict[str, str] = {}
        """Why a variant's release could not be loaded again, by its name."""
        self._kept: dict[str, Hosted] = {}
        self._missing: set[str] = set()
        """The kept releases that are yet to be loaded again."""
        self._outages: Counter[str] = Counter()
        self.crashes = 0
        self.restored = False
        """Whether the served release's models are all believed to be loaded."""
        self._entry_optional = self._restarting = self._making_way = self._is_several = False
        self._last_crash = -float("inf")
        self._unneeded_since: dict[str, float | None] = {}
        """Each tensor model that was asked for; None while it is needed."""
        self._lock = asyncio.Lock()
        self._wake = asyncio.Event()

    @property
    def probes(self) -> dict[str, Arrays]:
        """A request for each model that is believed to be loaded."""
        if self.served is None or not self.restored:
            return {}
        loaded = (hosted for name, hosted in self._kept.items() if name not in self._missing)
        others = {model: each.probes[model] for each in loaded for model in each.tensor_models}
        return others | self.served.probes

    @contextmanager
    def switching(self) -> Iterator[None]:
        """A release that may be crashing Triton is not restored while its successor loads."""
        self._making_way = time.monotonic() - self._last_crash < UNSTABLE_SECONDS
        try:
            yield
        finally:
            self._making_way = False

    async def load(self, release: Release, stamp: str) -> Hosted:
        """Load and try a release's tensor models. No caller is affected yet."""
        manifest = release.manifest
        probes: dict[str, Arrays] = {}
        config = read_config(release.repository / manifest.entry_model)
        config.version_policy.specific.versions[:] = [manifest.number]
        if self.owned:
            # Of a damaged config, Triton would say only that it failed to poll the model.
            for model in manifest.tensor_models.values():
                read_config(release.repository / model)
            config.backend = ENTRY_BACKEND
            _fit_to_cores(config)
        async with self._lock:
            self._unneeded_since |= dict.fromkeys(manifest.tensor_models.values())
        if release.name in self._kept:
            await self._supply_tensor_models(self._kept[release.name])
        else:
            models = manifest.tensor_models.values()
            await all_of(*(self._load(release.repository / model) for model in models))

        async def call(stage: str, inputs: Arrays) -> Arrays:
            model = manifest.tensor_models[stage]
            if not (probes or self.owned or self._is_several):
                await self._look_for_several(model, inputs)
            probes[model] = inputs
            return await self._client.infer(model, inputs, _TRIAL_SECONDS)

        await drive_async(release.warm_up(), call)
        probes[manifest.entry_model] = blank_inputs(config)
        return Hosted(release, stamp, config, probes)

    async def serve(self, hosted: Hosted) -> None:
        """Switch the entry model. Triton swaps versions only once the new one has loaded."""
        async with self._lock:
            await self._supply(hosted, switching=True)
            self.served = hosted
            self.keep(hosted)
            self._set_restored(True)

    def keep(self, hosted: Hosted) -> None:
        """From now on, its tensor models are watched, and loaded again when they are lost."""
        name = hosted.release.name
        self._kept[name] = hosted
        self._missing.discard(name)
        self.faults.pop(name, None)
        del self._outages[name]

    def keep_only(self, names: Collection[str]) -> None:
        """Note that no worker uses any other release."""
        self._kept = {name: hosted for name, hosted in self._kept.items() if name in names}
        needed = {model for hosted in self._kept.values() for model in hosted.tensor_models}
        for model, since in self._unneeded_since.items():
            if since is None and model not in needed:
                self._unneeded_since[model] = time.monotonic()

    def lost(self) -> None:
        """Note that our own Triton is about to be restarted."""
        self.crashes, self._last_crash = self.crashes + 1, time.monotonic()
        self._restarting, self._missing = True, set(self._kept)
        self._set_restored(False)

    def restarted(self) -> None:
        self._restarting = False
        self._wake.set()

    async def tend(self) -> NoReturn:
        """Load again what a restart has lost, and unload what has lingered long enough."""
        backoff, told = Backoff(), ""
        while True:
            pause = _TEND_SECONDS
            self._wake.clear()
            try:
                await self._tend_once()
                told = ""
            except (RanklineError, OSError) as error:
                self._set_restored(False)
                unreachable = isinstance(error, UnavailableError)
                if not unreachable:
                    pause = max(pause, backoff.after_failure())
                # Whoever restarts our own Triton has said why.
                if str(error) != told and not (unreachable and self.owned):
                    told = str(error)
                    self._say(f"The models are out of service. {told}")
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause)

    async def close(self) -> None:
        await self.control.close()
        await self._client.close()

    async def _look_for_several(self, model: str, probe: Arrays) -> None:
        # The trial call that follows reports a model that cannot answer.
        with suppress(ServingError):
            self._is_several = await hides_several(self._url, model, probe)
        if self._is_several:
            self._say(
                f"Warning: {self._url} leads to several Triton servers, and a load reaches only "
                "one of them. Requests to the others can fail. Give each gateway a Triton of its "
                "own, as the Helm chart does."
            )

    async def _tend_once(self) -> None:
        async with self._lock:
            if self.served is None or self._restarting or self._making_way:
                return
            await self._supply(self.served)
            if not (self.restored or self._restarting):
                self._set_restored(True)
                self._say(f"Triton serves release {self.served.release.name} again.")
            await self._unload_lingering(self.served.release.manifest.entry_model)
        # Without the lock, which a switch of the live release needs.
        for name in list(self._kept):
            hosted = None if name in self.faults else self._kept.get(name)
            if hosted is not None and not await self._tend_variant(name, hosted):
                return

    async def _tend_variant(self, name: str, hosted: Hosted) -> bool:
        """Returns False if Triton is away, for which the next release must not be blamed."""
        try:
            if hosted is not self.served:
                await self._supply_tensor_models(hosted)
        except (RanklineError, OSError) as error:
            self._outages[name] += 1
            self._missing.add(name)
            # Triton may have ended for another reason, but hardly twice at this very point.
            is_away = isinstance(error, UnavailableError)
            if not is_away or self._outages[name] >= _OUTAGES_TO_BLAME_A_RELEASE:
                self.faults[name] = f"Triton could not load it again. {error}"
            return not is_away
        del self._outages[name]
        if not self._restarting:
            self._missing.discard(name)
        return True

    async def _supply_tensor_models(self, hosted: Hosted) -> bool:
        """Returns whether any was missing."""
        repository, manifest = hosted.release.repository, hosted.release.manifest
        missing = [m for m in hosted.tensor_models if not await self.control.is_ready(m)]
        # Other files under the same names would answer in another vocabulary than the workers'.
        if missing and release_stamp(repository, manifest) != hosted.stamp:
            await in_thread(verify, repository, manifest.checksums)
        await all_of(*(self._load(repository / model) for model in missing))
        return bool(missing)

    async def _supply(self, hosted: Hosted, switching: bool = False) -> None:
        manifest, missing = hosted.release.manifest, await self._supply_tensor_models(hosted)
        # Gateways that share a Triton may disagree for a while, and must not fight over it.
        version = manifest.number if switching or self.owned else None
        if await self.control.is_ready(manifest.entry_model, version):
            return
        if switching or missing or not self._entry_optional:
            await self._load_entry(hosted)

    async def _load(self, folder: Path) -> None:
        model = folder.name
        try:
            await self.control.load(model, _own_config(folder, self.owned, self._device))
        except ControlClosedError as error:
            if not await self.control.is_ready(model):
                raise UnavailableError(
                    f"Triton does not have '{model}' ready, and will not load it on request "
                    f"({error})."
                ) from None

    async def _load_entry(self, hosted: Hosted) -> None:
        entry = hosted.release.manifest.entry_model
        try:
            await self.control.load(entry, hosted.entry_config)
            self._entry_optional = False
        except ControlClosedError:
            # That Triton takes the version from config.pbtxt, if it serves the model at all.
            self._entry_optional = True
        except UnavailableError:
            raise
        except ServingError as error:
            if self.owned or await self.control.is_ready(entry):
                raise
            self._entry_optional = True
            self._say(f"{error}\nThe gateway does not need that model, and goes on.")

    async def _unload_lingering(self, entry: str) -> None:
        limit = time.monotonic() - _LINGER_SECONDS[self.owned]
        for model, since in list(self._unneeded_since.items()):
            if since is None or since > limit:
                continue
            try:
                # The entry model's last version calls these until its queue is empty.
                if await self.control.is_unloading(entry):
                    return
                await self.control.unload(model)
            except UnavailableError:
                return
            except ServingError:
                pass  # Model control is closed, or Triton never had this model.
            del self._unneeded_since[model]

    def _set_restored(self, restored: bool) -> None:
        self.restored = restored and not self._restarting
        self._note(triton_up=self.restored)


def _own_config(folder: Path, owned: bool, device: str) -> Any:
    """What to load in place of the stored config. None where that will do."""
    # Triton may have a copy of its own, and reports a damaged one itself.
    with suppress(StorageError):
        stored = read_config(folder)
        config = copy.deepcopy(stored)
        config.parameters.pop(FATAL_PARAMETER, None)
        if owned:
            _fit_to_cores(config)
        # Our own backends choose their device themselves, and to Triton are on the CPU.
        for group in config.instance_group if owned or device != CPU else ():
            group.kind = group.KIND_CPU if owned else group.KIND_GPU
        return config if config != stored else None
    return None


def _fit_to_cores(config: Any) -> None:
    """Unless the export, or an edit, has chosen a number."""
    if BY_CORES in config.parameters and [group.count for group in config.instance_group] == [1]:
        config.instance_group[0].count = default_instances()
