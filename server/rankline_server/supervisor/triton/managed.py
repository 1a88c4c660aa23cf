"""Keeps our own Triton process running. `Hosting` fills it with models."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from rankline_contract.errors import RanklineError
from rankline_server.common.background import Backoff, Say, after

from .health import Health
from .hosting import Hosting
from .process import TritonProcess


class ManagedTriton:
    def __init__(
        self, process: TritonProcess, hosting: Hosting, say: Say, note: Callable[..., None]
    ) -> None:
        self._process, self._hosting, self._say, self._note = process, hosting, say, note
        # One thread, so that stopping waits for a start that is under way.
        self._thread = ThreadPoolExecutor(1, "triton")

    async def start(self) -> None:
        await self._do(self._process.start)

    async def stop(self) -> None:
        await self._do(self._process.stop)
        self._thread.shutdown()

    def log_tail(self) -> str:
        return self._process.log_tail(5)

    async def keep_running(self) -> NoReturn:
        backoff, restarts = Backoff(), 0
        while True:
            fault = await Health(self._process, self._hosting).fault()
            self._hosting.lost()
            await self._do(self._process.kill)
            pause = backoff.after_failure()
            self._say(f"{fault}, and is starting again{after(pause)}. Its log ended:")
            self._say(self.log_tail())
            while True:
                await asyncio.sleep(pause)
                try:
                    await self.start()
                    break
                except (RanklineError, OSError) as error:
                    pause = backoff.after_failure()
                    self._say(f"{error}\nTrying again{after(pause)}.")
            restarts += 1
            self._note(triton_restarts=restarts)
            self._hosting.restarted()

    async def _do(self, step: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, step)
