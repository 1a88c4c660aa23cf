"""A click model's side files in a release: those of its run, or newer ones."""

from __future__ import annotations

import shutil
from functools import partial

from rankline_contract.base.arrays import Arrays
from rankline_contract.clicks.items import ITEMS_FOLDER, ItemTable
from rankline_contract.clicks.users import read_users
from rankline_contract.manifest.release import CLICK
from rankline_releases.files.runs import USERS_FILE
from rankline_releases.repository import Repository

from ..clicks.data.side_files import SideFile, SideSources, pack_items, stored_values, write_items
from ..clicks.run import ClickRun
from .revisions import last_live, write_revised
from .staging import Staged


def stage_sides(
    run: ClickRun, sources: SideSources, staged: Staged, repository: Repository
) -> Arrays | None:
    """Writes the items' values, and returns the user rows."""
    schema, encoding = run.schema, staged.options.encoding
    users = read_users(run.folder / USERS_FILE) if schema.user_columns else None
    notes = []
    if sources.users is not None:
        file = SideFile(sources.users, "user", schema.user or "", (), encoding)
        file.match(schema.user_columns, may_lack=False)
        users, notes = file.user_rows(schema), file.notes()
    if sources.items is not None:
        known = set(ItemTable.open(run.folder, schema.item).ids)
        file = SideFile(sources.items, "item", schema.item or "", known, encoding)
        file.match(schema.item_columns, may_lack=True)
        layers = [stored_values(run.folder, schema), file.item_values(schema)]
        write_items(staged.entry, *pack_items(layers, schema))
        notes += file.notes()
    elif schema.item_columns:
        shutil.copytree(run.folder / ITEMS_FOLDER, staged.entry / ITEMS_FOLDER)
    for note in notes:
        staged.say(note)
    if schema.item_columns and repository.kind == CLICK:
        opened = partial(ItemTable.open, column=schema.item)
        write_revised(
            opened(staged.entry), last_live(repository, opened), staged.entry / ITEMS_FOLDER
        )
    return users
