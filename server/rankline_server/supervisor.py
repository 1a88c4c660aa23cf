"""Owns the port, the gateway's workers and Triton, and starts again whichever of them dies."""

from __future__ import annotations

import asyncio
import multiprocessing
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from rankline_contract.errors import ConfigError, RanklineError, ServingError
from rankline_contract.release import Release

from .engines import TritonEngine
from .ports import LOOPBACK, free_port, listen, reachable, require_free
from .triton import install
from .triton.process import TritonProcess
from .worker import DRAIN_SECONDS, Assignment, work

_WATCH_SECONDS = 0.25
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True)
class Options:
    """A port of 0 asks for any free one."""

    repository: Path
    engine: str | None = None
    triton_url: str | None = None
    host: str = LOOPBACK
    port: int = 8080
    triton_grpc_port: int = 8001
    workers: int = 1


class Supervisor:
    """As a context manager, it is entered once requests can be answered."""

    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self._options, self._say = options, say
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self._triton: TritonProcess | None = None
        self.release = Release.live(options.repository)
        self.engine = self._choose_engine()
        self.owns_triton = self.engine == "triton" and not options.triton_url
        self.url = ""
        self.triton_url = options.triton_url

    def __enter__(self) -> Supervisor:
        with ExitStack() as undo:
            undo.callback(self._stop_triton)
            self._listener = listen(self._options.host, self._options.port, "--port")
            undo.callback(self._stop_workers)
            self._start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def watch(self) -> NoReturn:
        """Keep everything running, until a signal's handler raises."""
        pause = _WATCH_SECONDS
        while True:
            time.sleep(pause)
            try:
                self._revive()
                pause = _WATCH_SECONDS
            except RanklineError as error:
                pause = min(pause * 2, _LONGEST_PAUSE)
                self._say(f"{error}\nTrying again in {pause:g} s.")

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

    def _start(self) -> None:
        options = self._options
        host = reachable(options.host)
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        if self.owns_triton:
            self._grpc_port = options.triton_grpc_port or free_port()
            require_free(options.host, self._grpc_port, "--triton-grpc-port")
            self.triton_url = f"{host}:{self._grpc_port}"
        elif self.triton_url:
            asyncio.run(self._check_other_triton(self.triton_url))
        # The workers import their libraries while Triton loads.
        for _ in range(options.workers):
            self._workers.append(self._spawn())
        if self.owns_triton:
            self._start_triton()
        for _, report in self._workers:
            _wait_until_loaded(report)

    async def _check_other_triton(self, url: str) -> None:
        engine = TritonEngine(self.release, url)
        ready = await engine.is_ready()
        await engine.close()
        if not ready:
            models = " and ".join(self.release.manifest.tensor_models.values())
            raise ServingError(
                f"No Triton at {url} has {models} ready. Start it on this repository, and give "
                "--triton-url its gRPC port."
            )

    def _start_triton(self) -> None:
        repository, manifest = self._options.repository, self.release.manifest
        # After a restart the entry model follows live.json, which may have moved on.
        live = Release.live(repository).manifest if self._triton else manifest
        models = [*manifest.tensor_models.values(), *live.tensor_models.values(), live.entry_model]
        self._triton = TritonProcess(
            repository, models, host=self._options.host, grpc_port=self._grpc_port
        )
        self._triton.start()

    def _spawn(self) -> tuple[BaseProcess, Connection]:
        manifest, context = self.release.manifest, multiprocessing.get_context("spawn")
        job = Assignment(
            self._options.repository, manifest.entry_model, manifest.number, self.triton_url
        )
        report, reporter = context.Pipe(duplex=False)
        with reporter:
            process = context.Process(target=work, args=(job, self._listener, reporter))
            process.start()
        return process, report

    def _revive(self) -> None:
        if self._triton is not None and not self._triton.running:
            self._say(
                f"Triton stopped, and is starting again. Its log ended:\n{self._triton.log_tail(5)}"
            )
            self._triton.stop()
            self._start_triton()
        for place, (process, _) in enumerate(self._workers):
            if not process.is_alive():
                self._say(f"A worker ended with code {process.exitcode}, and is starting again.")
                self._workers[place] = self._spawn()
                _wait_until_loaded(self._workers[place][1])

    def _stop_workers(self) -> None:
        self._listener.close()
        for process, _ in self._workers:
            process.terminate()
        for process, report in self._workers:
            process.join(DRAIN_SECONDS + 1)
            process.kill()
            process.join()
            report.close()

    def _stop_triton(self) -> None:
        if self._triton is not None:
            self._triton.stop()


def _wait_until_loaded(report: Connection) -> None:
    try:
        error = report.recv()
    except EOFError:
        raise ServingError("A gateway worker failed to start. Its error is above.") from None
    if error is not None:
        raise error
