"""What an export takes over from the repository's items, and what it changes in them."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from rankline_contract.base.files import read_json
from rankline_contract.catalogue.attributes import REVISED_FILE, pack_revised
from rankline_contract.catalogue.items import IDS_FILE, Catalogue
from rankline_contract.catalogue.offer import WITHDRAWN_FILE, ItemList
from rankline_contract.errors import DataError, StorageError
from rankline_contract.manifest.live import read_live
from rankline_releases.repository import Repository

from ..reading import AttributeTable, Source
from ..recommender.run import Run
from .new_items import read_item_file, with_items
from .staging import Staged


@contextmanager
def offering(
    run: Run, items: Source | None, repository: Repository, staged: Staged
) -> Iterator[Run]:
    """The run with the items that its release may offer."""
    withdrawn, catalogue = repository.withdrawn().ids, Catalogue.open(run.folder)
    table = None
    if items is not None:
        table = read_item_file(run, catalogue, items, staged.say, staged.options.encoding)
        known = {*withdrawn, *catalogue.ids, *_released_ids(repository)}
        # The repository takes it over when the release is accepted.
        listed = ItemList(staged.number, known - set(table.ids), time.time_ns() // 1000)
        listed.write(staged.entry / WITHDRAWN_FILE)
    elif not withdrawn.isdisjoint(catalogue.ids):
        table = _the_rest(catalogue, withdrawn, repository)
    # Named like the staging folder, so that an erasure finds it if the export is killed.
    root = staged.repository.root
    with tempfile.TemporaryDirectory(prefix=root.name, dir=root.parent) as scratch:
        if table is not None:
            run = with_items(run, catalogue, table, Path(scratch), staged.say)
            catalogue = Catalogue.open(run.folder)
        if revised := _revised(catalogue, repository):
            (staged.entry / REVISED_FILE).write_bytes(save(pack_revised(revised)))
        yield run


def _the_rest(catalogue: Catalogue, withdrawn: Set[str], repository: Repository) -> AttributeTable:
    if not (ids := [item_id for item_id in catalogue.ids if item_id not in withdrawn]):
        raise DataError(
            f"{repository.root} has withdrawn every item of this run. Give --items, with all that "
            "can be recommended."
        )
    return AttributeTable(ids, {}, {}, {}, None, [])


def _released_ids(repository: Repository) -> set[str]:
    """A rollback or a variant may serve any of them."""
    ids: set[str] = set()
    for number in repository.numbers():
        # A damaged release is never served.
        with suppress(StorageError):
            ids.update(read_json(repository.folder(number) / IDS_FILE))
    return ids


def _revised(new: Catalogue, repository: Repository) -> dict[str, np.ndarray]:
    """When each value last changed from one live release to the next, which ends a PUT of it."""
    if (old := _last_live(repository)) is None:
        return {}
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
    return revised


def _last_live(repository: Repository) -> Catalogue | None:
    """Or else the nearest to it that is whole, since an export is how damage is repaired."""
    numbers = repository.numbers()
    with suppress(StorageError):
        live = read_live(repository.root)
        numbers = [*live.earlier, live.number] if live else []
    for number in reversed(numbers):
        with suppress(StorageError):
            return Catalogue.open(repository.folder(number))
    return None
