"""Users' files and DataFrames in, clean tables out. docs/guides/data.md states the rules."""

from .attributes import AttributeTable, read_attributes, read_user_ids
from .formats.table import Source
from .formats.writing import write_table
from .logs.events import EventTable, read_events
from .options import Columns

__all__ = [
    "AttributeTable",
    "Columns",
    "EventTable",
    "Source",
    "read_attributes",
    "read_events",
    "read_user_ids",
    "write_table",
]
