"""Explains a model that does not fit in memory, before it is built if its recipe shows that."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rankline_contract.errors import ConfigError

_GIB = 1 << 30
_NO_MEMORY = re.compile("can't allocate memory|out of memory|Storage size calculation overflowed")


@contextmanager
def fitting_in_memory(needs: dict[str, int]) -> Iterator[None]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (total := sum(needs.values())) > memory:
        raise ConfigError(
            f"This recipe needs at least {total / _GIB:,.0f} GiB of memory, and the machine has "
            f"{memory / _GIB:,.0f} GiB. Lower {max(needs, key=needs.__getitem__)}."
        )
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        raise ConfigError(
            "Training ran out of memory. Lower the model's width or the size of its batches, or "
            "train on less data."
        ) from error
