"""Owns the port, the gateway's workers and Triton.

Each duty is a task of its own on one event loop, so that a slow repair delays no other. The loop
has a thread to itself, which leaves the main one to signals and to whoever started the server.
"""

from __future__ import annotations

import asyncio
import socket
import tempfile
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rankline_contract.errors import ConfigError, ServingError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import read_erased

from .common.background import Say, first_of
from .common.cores import default_workers
from .common.devices import CUDA, require_gpu
from .common.options import READ_KEYS_VARIABLE, WRITE_KEYS_VARIABLE, GatewayOptions, WorkerSetup
from .common.ports import LOOPBACK, free_port, is_loopback, listen, reachable, require_free
from .engines.triton.errors import UnavailableError
from .experiments.impression_log import prepare_impression_log
from .store import prepare_store
from .supervisor.follower import Follower
from .supervisor.pool import WorkerPool
from .supervisor.release_checks import check
from .supervisor.rollout import Rollout
from .supervisor.triton import install
from .supervisor.triton.process import TritonProcess

# The local engine does without gRPC's libraries.
if TYPE_CHECKING:
    from .supervisor.triton.hosting import Hosting
    from .supervisor.triton.managed import ManagedTriton

_SIGNAL_SECONDS = 0.1


@dataclass(frozen=True)
class Options:
    """A port of 0 asks for any free one."""

    repository: Path
    engine: str | None = None
    triton_url: str | None = None
    host: str = LOOPBACK
    port: int = 8080
    triton_grpc_host: str = LOOPBACK
    """It does not follow `host`, since API keys do not cover gRPC."""
    triton_grpc_port: int = 8001
    workers: int | None = 1
    """None goes by the machine's cores."""
    follow: str | None = None
    """The URL of a remote, of which the repository is to be a copy."""
    follow_seconds: float = 2.0
    gateway: GatewayOptions = field(default_factory=GatewayOptions)


class Supervisor:
    """As a context manager, it is entered once requests can be answered."""

    def __init__(self, options: Options, say: Say) -> None:
        self._options, self._say = options, say
        self._follower = None
        if options.follow is not None:
            self._follower = Follower(
                options.follow, options.repository, options.follow_seconds, say
            )
            if options.gateway.store is None:
                say("This replica has a store of its own. To share one, give --store a Redis URL.")
        # With no live.json, `Release.live` says what to do.
        live = read_live(options.repository) or Release.live(options.repository).manifest
        self._first, self._verified = check(options.repository, live.entry_model, live.number)
        self._rollout: Rollout | None = None
        self._started: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._ended: Future[None] = Future()
        self.engine = self._choose_engine()
        self.owns_triton = self.engine == "triton" and not options.triton_url
        if options.gateway.device == CUDA and not options.triton_url:
            require_gpu()
        self.url = ""
        self.triton_url = options.triton_url

    @property
    def release(self) -> Release:
        """The one that is served as the live release now."""
        return self._rollout.release if self._rollout else self._first

    def __enter__(self) -> Supervisor:
        options, host = self._options, reachable(self._options.host)
        with ExitStack() as undo:
            listener = undo.enter_context(listen(options.host, options.port, "--port"))
            self.url = f"http://{host}:{listener.getsockname()[1]}{options.gateway.path_prefix}"
            if self.owns_triton:
                self._choose_grpc_address()
            setup = self._worker_setup(undo)
            thread = threading.Thread(target=self._run, args=(setup, listener), name="supervisor")
            thread.start()
            undo.callback(thread.join)
            undo.callback(self._stop.cancel)
            _wait_for(self._started)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def watch(self) -> NoReturn:
        """Wait until a signal's handler raises."""
        _wait_for(self._ended)
        raise ServingError("The supervisor has stopped.")

    def _worker_setup(self, undo: ExitStack) -> WorkerSetup:
        """Check the keys, the store and the impression log once, for all workers."""
        repository, gateway = self._options.repository, self._options.gateway
        warn_if_exposed(gateway, self._options.host, self._say)
        read_erased(repository)
        gateway = replace(gateway, store=prepare_store(gateway.store, repository, self._say))
        if (log := gateway.impression_log) is not None:
            gateway = replace(gateway, impression_log=str(prepare_impression_log(log)))
        try:
            scratch = tempfile.TemporaryDirectory(prefix="rankline-", ignore_cleanup_errors=True)
        except OSError as error:
            raise ConfigError(
                f"The workers need a folder for their metrics: {error}. Set TMPDIR to one that "
                "can be written."
            ) from error
        folder, model_format = Path(undo.enter_context(scratch)), self.release.manifest.model_format
        return WorkerSetup(repository, folder, gateway, self.triton_url, model_format)

    def _choose_engine(self) -> str:
        engine = self._options.engine
        if engine == "local" and self._options.triton_url:
            raise ConfigError("--triton-url cannot be used with --engine local. Drop one of them.")
        if engine is not None or self._options.triton_url:
            return engine or "triton"
        if install.is_installed():
            self._say("Engine: triton, since it is installed (--engine local runs without it).")
            return "triton"
        self._say("Engine: local, since the triton-server extra is not installed.")
        return "local"

    def _choose_grpc_address(self) -> None:
        host = self._options.triton_grpc_host
        self._grpc_port = self._options.triton_grpc_port or free_port()
        require_free(host, self._grpc_port, "--triton-grpc-port")
        self.triton_url = f"{reachable(host)}:{self._grpc_port}"
        if not is_loopback(host):
            self._say(
                f"Warning: anyone who can reach {host} may call the models over gRPC, which API "
                "keys do not cover. Let only your own servers reach that port."
            )

    def _run(self, setup: WorkerSetup, listener: socket.socket) -> None:
        try:
            asyncio.run(self._supervise(setup, listener))
            self._ended.set_result(None)
        except BaseException as error:
            (self._ended if self._started.done() else self._started).set_exception(error)

    async def _supervise(self, setup: WorkerSetup, listener: socket.socket) -> None:
        options, loop, stopping = self._options, asyncio.get_running_loop(), asyncio.Event()
        self._stop.add_done_callback(
            lambda _: loop.is_closed() or loop.call_soon_threadsafe(stopping.set)
        )
        workers = options.workers or default_workers()
        pool = WorkerPool(setup, listener, workers, self._say)
        hosting = triton = None
        async with AsyncExitStack() as undo:
            if self.owns_triton:
                from .supervisor.triton.managed import ManagedTriton

                process = TritonProcess(
                    options.repository,
                    [],
                    host=options.triton_grpc_host,
                    grpc_port=self._grpc_port,
                    device=options.gateway.device,
                )
                hosting = self._hosting(process, pool)
                triton = ManagedTriton(process, hosting, self._say, pool.note)
                undo.push_async_callback(triton.stop)
            elif self.triton_url:
                hosting = self._hosting(None, pool)
            if hosting is not None:
                undo.push_async_callback(hosting.close)
            self._rollout = Rollout(self._first, pool, hosting, self._say)
            undo.callback(self._rollout.close)
            undo.push_async_callback(pool.stop)
            del self._first
            # The workers import their libraries while Triton starts.
            duties = self._serve(self._rollout, hosting, triton)
            following = [self._follower.keep_up(pool.note)] if self._follower else []
            await first_of(stopping.wait(), pool.keep_running(), duties, *following)

    def _hosting(self, own: TritonProcess | None, pool: WorkerPool) -> Hosting:
        from .supervisor.triton.hosting import Hosting

        assert self.triton_url is not None
        return Hosting(self.triton_url, own, self._say, pool.note, self._options.gateway.device)

    async def _serve(
        self, rollout: Rollout, hosting: Hosting | None, triton: ManagedTriton | None
    ) -> None:
        if triton is not None:
            await triton.start()
        try:
            await rollout.begin(self._verified)
        except UnavailableError as error:
            if triton is not None:
                raise ServingError(f"{error}\nIts log ended:\n{triton.log_tail()}") from None
            models = " and ".join(self.release.manifest.tensor_models.values())
            raise ServingError(
                f"No Triton at {self.triton_url} has {models} ready. Start it on this repository, "
                f"and give --triton-url its gRPC port. {error}"
            ) from None
        duties: list[Awaitable[Any]] = [rollout.follow(), self._open(rollout)]
        duties += [hosting.tend()] if hosting else []
        duties += [triton.keep_running()] if triton else []
        await first_of(*duties)

    async def _open(self, rollout: Rollout) -> None:
        """It runs beside the other duties, since a variant may crash Triton at the start."""
        await rollout.open()
        self._started.set_result(None)
        await asyncio.Event().wait()


def warn_if_exposed(options: GatewayOptions, host: str, say: Say) -> None:
    if options.read_keys or is_loopback(host):
        return
    allowed, variables = "read recommendations", READ_KEYS_VARIABLE
    if not options.write_keys:
        allowed += ", post events, change items and erase users"
        variables += f" and {WRITE_KEYS_VARIABLE}"
    say(f"Warning: anyone who can reach {host} may {allowed}, with no API key. Set {variables}.")


def _wait_for(outcome: Future[None]) -> None:
    # The system may hand a signal to another thread, which would not wake this one.
    while not outcome.done():
        wait([outcome], _SIGNAL_SECONDS)
    outcome.result()
