"""Rows whose user is missing, or is an id that a shop gives to everyone who has no account."""

from __future__ import annotations

import numpy as np
import polars as pl

from ..columns.coded import Distinct

_NUMERAL = r"^(-1|-9+|9{4,}|0[-0]*)(\.0)?$"
_WORD = (
    r"(?i)^[(<\[]?(guest|anon(ymous)?|unknown|unregistered|none|null|undefined|n/a|default|deleted"
    r"|visitor|walk.?in|cash|not.?set|no.?(user|e?mail|reply))(.?(user|customer))?[)>\]]?(@.*)?$"
)
# A placeholder has this many rows, and this many times those of the busiest id that is none.
_LEAST = {"word": (2, 1), "user": (10, 5), "item": (20, 10), "any": (100, 20)}
_LEAST_SHARE, _LEAST_IDS = 0.1, 20
_LARGE_SHARE, _FEWER_TIMES = 0.25, 4
_LEAST_PEOPLE = 3


def is_suspect(ids: pl.Series) -> pl.Series:
    """Whether each is spelled as placeholders are."""
    return ids.str.strip_chars().str.contains(f"{_NUMERAL}|{_WORD}")


def placeholders(ids: Distinct, role: str) -> list[str]:
    """The ids with an absurd share of the rows. docs/guides/data.md states the rules."""
    counts = ids.counts()
    suspect = is_suspect(ids.texts).to_numpy()
    if suspect.all():
        return []
    word = ids.texts.filter(suspect).str.contains(_WORD).to_numpy() & (role == "user")
    least, times = np.where(word[:, None], _LEAST["word"], _LEAST[role]).T
    own = counts[suspect]
    if role == "user":
        times = np.where(own >= _LARGE_SHARE * counts.sum(), times.clip(max=_FEWER_TIMES), times)
    is_absurd = (own >= least) & (own > times * counts[~suspect].max())
    found = ids.texts.filter(suspect).filter(is_absurd).to_list()
    if role == "user" and (~suspect).sum() > _LEAST_IDS:
        second, first = np.argpartition(np.where(suspect, 0, counts), (-2, -1))[-2:]
        rows, factor = _LEAST["any"]
        if counts[first] >= max(rows, _LEAST_SHARE * counts.sum(), factor * counts[second]):
            found.append(ids.texts[int(first)])
    return found


def shared_by_several(frame: pl.DataFrame) -> list[str]:
    """The suspect users that come with the emails of several people, however few their rows."""
    people = frame.select("user", "guest").drop_nulls().group_by("user").n_unique()
    users = people.filter(pl.col("guest") >= _LEAST_PEOPLE)["user"].cast(pl.String)
    return users.filter(is_suspect(users)).sort().to_list()


def logins(pairs: pl.DataFrame) -> pl.DataFrame:
    """Each `guest` that was seen with one `user` only. A shared device stays a guest."""
    return pairs.drop_nulls().unique().filter(pl.col("guest").is_unique()).cast(pl.String)
