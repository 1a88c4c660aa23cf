"""The dataset of a warm start, numbered and coded as the earlier run's was."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from rankline_contract.catalogue import Catalogue
from rankline_contract.errors import ConfigError
from rankline_contract.history import Erased, user_digest
from rankline_contract.settings import EventTypes

from ..attributes import CODES_FILE, USER_CODES_FILE, Attributes, Field, encode_with, read_fields
from ..dataset import Dataset, arranged, check_event_types, require_shared_ids
from ..item_file import stored_table
from ..merging import merged
from ..reading import AttributeTable
from ..run import Run


def continue_dataset(
    parent: Run,
    earlier: Dataset,
    frame: pl.DataFrame,
    item_table: AttributeTable | None,
    user_table: AttributeTable | None,
    erased: Erased,
    by_content: bool,
) -> Dataset:
    """New items and types come after the known ones, whose indices stay."""
    data = arranged(frame, earlier.item_ids, _grown_types(earlier.event_types, frame))
    require_shared_ids(data, item_table, user_table)
    item_ids = data.item_ids
    if by_content and item_table is not None:
        item_ids = list(dict.fromkeys(item_ids + item_table.ids))
    fields = _fields(parent, "item", CODES_FILE)
    table = stored_table(Catalogue.open(parent.folder))
    if table or item_table or fields:
        table = merged(table, item_table or AttributeTable([], {}, {}, {}, None, []), item_ids)
    items = Attributes.none(len(item_ids))
    if table and fields:
        items = encode_with(fields, table, item_ids)
    users = _user_attributes(parent, earlier, data.user_ids, user_table, erased)
    return replace(
        data, item_ids=item_ids, item_attributes=items, user_attributes=users, item_table=table
    )


def _grown_types(known: EventTypes | None, frame: pl.DataFrame) -> EventTypes | None:
    """A new type informs the models, and is neither predicted nor counted as seen."""
    if known is None:
        return None
    new = sorted(set(frame["event"].unique()) - set(known.names))
    check_event_types(len(known.names) + len(new))
    no = [False] * len(new)
    return EventTypes(known.names + new, known.targets + no, known.seen + no)


def _fields(parent: Run, role: str, file: str) -> list[Field]:
    if file in parent.record["checksums"]:
        return read_fields(parent.folder / file)
    models = parent.record["models"].values()
    if any(model["arguments"].get(f"{role}_codes", 1) > 1 for model in models):
        raise ConfigError(
            f"{parent.folder} is from a Rankline that did not record how {role} attributes are "
            f"coded. {'Leave out --users, or train' if role == 'user' else 'Train'} once without "
            "--warm-start."
        )
    return []


def _user_attributes(
    parent: Run, earlier: Dataset, ids: list[str], table: AttributeTable | None, erased: Erased
) -> Attributes:
    """Users keep their codes, unless the file has them or they were erased."""
    row_of = {user: row for row, user in enumerate(earlier.user_ids)}
    known = earlier.user_attributes
    codes = np.pad(known.codes, ((0, 1), (0, 0)))[[row_of.get(user, -1) for user in ids]]
    fields: list[Field] = []
    if table is not None or USER_CODES_FILE in parent.record["checksums"]:
        fields = _fields(parent, "user", USER_CODES_FILE)
    if erased:
        codes[[user_digest(user) in erased for user in ids]] = 0
    if table is not None and fields:
        listed = set(table.ids)
        rows = [row for row, user in enumerate(ids) if user in listed]
        codes[rows] = encode_with(fields, table, [ids[row] for row in rows]).codes
    return Attributes(codes, known.size, fields)
