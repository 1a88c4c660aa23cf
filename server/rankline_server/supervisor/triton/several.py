"""Tells whether one address leads to several Triton servers, which have no names to ask for."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from rankline_contract.base.arrays import Arrays

from .control import Control

_CONNECTIONS = 12
_COUNTING_SECONDS = 0.05


async def hides_several(url: str, model: str, probe: Arrays) -> bool:
    """Asked anew each time, a lone server always has the model, and its count never falls."""

    async def anew(call: Callable[[Control], Awaitable[Any]]) -> Any:
        control = Control(url)
        try:
            return await call(control)
        finally:
            await control.close()

    if len({await anew(lambda control: control.is_ready(model)) for _ in range(_CONNECTIONS)}) > 1:
        return True
    counts = []
    # The first request may only bring two servers' counts level.
    for _ in range(2):
        await anew(lambda control: control.try_out(model, probe))
        # Triton counts a request after it has answered.
        await asyncio.sleep(_COUNTING_SECONDS)
        counts += [await anew(lambda control: control.answered(model)) for _ in range(_CONNECTIONS)]
    return counts != sorted(counts)
