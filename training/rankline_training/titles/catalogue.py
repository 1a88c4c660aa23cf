"""The text of a release's items, as labelling and export both read it."""

from __future__ import annotations

from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import ConfigError

from ..recommender.data.attributes import describing_columns, values_of
from ..recommender.data.item_file import stored_table
from .prompt import ItemText


def item_texts(catalogue: Catalogue) -> tuple[list[ItemText], list[str]]:
    """Each item's title and description, and the attributes that they are made of."""
    table = stored_table(catalogue)
    if table is None or table.title is None:
        raise ConfigError(
            "The items have no titles. Give --items a file with a column such as title or name."
        )
    names = describing_columns(table)
    columns = ([", ".join(row).strip() for row in values_of(table, name) or ()] for name in names)
    rows = zip(*columns, strict=True)
    return [ItemText(title, ". ".join(filter(None, rest))) for title, *rest in rows], names
