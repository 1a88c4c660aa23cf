"""Find the header among the first rows of a text file or a sheet, if there is one."""

from __future__ import annotations

import re
from collections import Counter

from ..names import candidates, matching, spelling

SAMPLE_ROWS = 200
TITLE_ROWS = 30

_SURE = 3
_VALUE = re.compile(r"[-+]?[0-9][0-9.,:/ TZ+-]*")


def shape(cell: str) -> str:
    return re.sub(r"[0-9]+", "9", cell.strip())


def usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def recognition(row: list[str], expected: list[str]) -> int:
    """How surely a row is a header: 1 for a word that could be data as well, more when sure."""
    names = [cell.strip() for cell in row[:1000] if not _VALUE.fullmatch(cell.strip())]
    score = _SURE * sum(bool(matching(names, name)) for name in expected)
    for role in ("user", "item", "history", "id", "time", "label"):
        if found := candidates(names, role):
            sure = role != "id" and any(spelling(name).endswith("id") for name in found)
            # A row with numbers in it is data, even if one of its words is "click" or "book".
            score += _SURE if sure else len(names) == len(row[:1000])
    return score


def find_header(rows: list[list[str]], expected: list[str], by_number: bool) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header.

    `expected` holds names that the user gave; `by_number` says that they gave positions.
    """
    width = usual_width(rows)
    top = rows[:TITLE_ROWS]
    scores = [recognition(row, expected) for row in top]
    # A title such as "Customer ID: 7" may score as well, but the header fills more cells.
    best = max(range(len(top)), key=lambda n: (scores[n], _filled(top[n])))
    full = next((n for n, row in enumerate(top) if _filled(row) >= min(width, 2 + width // 4)), 0)
    # Nor may a row of data such as "Member, Book" displace the header "sku, brand, kind".
    displaces = full < best and scores[full] > 0 and _filled(top[full]) > 2
    if scores[best] >= _SURE or (scores[best] > 1 and not displaces):
        return best, True
    # A row of group names, which has gaps, may stand above the header.
    is_groups = best == full + 1 and scores[best] > scores[full] and not all(top[full])
    if is_groups and all(top[best]) and not re.search("[0-9]", "".join(top[full])):
        return best, True
    below = [row for row in rows[full + 1 :] if len(row) == len(rows[full])]
    if _is_header(rows[full], below, scores[full] > 0, by_number or width == 1):
        return full, True
    return next((n for n, row in enumerate(top) if width == 1 or not _is_title(row)), 0), False


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_title(row: list[str]) -> bool:
    return _filled(row) == 1 and (" " in row[0] or row[0].startswith("sep="))


def _is_header(row: list[str], below: list[list[str]], known: bool, unlikely: bool) -> bool:
    columns = [
        (cell, [other[position] for other in below if other[position]])
        for position, cell in enumerate(row)
        if cell
    ]
    if any(_VALUE.fullmatch(cell) for cell, _ in columns):
        return False
    if known and not any(cell in rest for cell, rest in columns):
        return True
    if any(
        rest and all(map(_VALUE.fullmatch, rest)) and not re.search("[0-9]{2}", cell)
        for cell, rest in columns
    ):
        return True
    return not unlikely and not any(
        cell in rest or shape(cell) in map(shape, rest) or len(re.findall("[0-9]", cell)) > 3
        for cell, rest in columns
    )
