"""When each item's value last changed from one live release to the next, which ends a PUT of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from safetensors.numpy import save

from rankline_contract.catalogue.attributes import REVISED_FILE, pack_revised
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.clicks.items import ItemTable
from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import read_live
from rankline_releases.repository import Repository

Items = TypeVar("Items", bound=Catalogue | ItemTable)


def write_revised(new: Items, old: Items | None, folder: Path) -> None:
    if old is None:
        return
    places = old.look_up(new.ids)[0]
    items = (places >= 0).nonzero()[0]
    places, now, revised = places[items], time.time_ns() // 1000, {}
    for name in sorted({*old.attributes.names, *old.attributes.revised, *new.attributes.names}):
        times = np.zeros(len(new), np.int64)
        if name in old.attributes.revised:
            times[items] = old.attributes.revised[name][places]
        values = new.attributes.values(name, items), old.attributes.values(name, places)
        times[items[[one != other for one, other in zip(*values, strict=True)]]] = now
        if times.any():
            revised[name] = times
    if revised:
        (folder / REVISED_FILE).write_bytes(save(pack_revised(revised)))


def last_live(repository: Repository, open_items: Callable[[Path], Items]) -> Items | None:
    """Or else the nearest to it that is whole, since an export is how damage is repaired."""
    numbers = repository.numbers()
    with suppress(StorageError):
        live = read_live(repository.root)
        numbers = [*live.earlier, live.number] if live else []
    for number in reversed(numbers):
        with suppress(StorageError):
            return open_items(repository.folder(number))
    return None
