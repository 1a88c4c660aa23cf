"""What an export takes over from the repository's items, and what it changes in them."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from rankline_contract.base.files import read_json
from rankline_contract.catalogue.items import IDS_FILE, Catalogue
from rankline_contract.catalogue.offer import WITHDRAWN_FILE, ItemList
from rankline_contract.errors import DataError, StorageError
from rankline_releases.repository import Repository

from ..reading import AttributeTable, Source
from ..recommender.run import Run
from .new_items import read_item_file, with_items
from .revisions import last_live, write_revised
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
        write_revised(catalogue, last_live(repository, Catalogue.open), staged.entry)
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
