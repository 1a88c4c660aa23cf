"""What the name of an event type means, in the spellings that shops and trackers use."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

import numpy as np

UNTYPED = "untyped"
"""The first type of a run whose own log has none, and which learned others from posted events."""


class Meaning(Enum):
    PURCHASE = auto()
    CART = auto()
    CLICK = auto()
    VIEW = auto()
    OTHER = auto()
    REMOVAL = auto()
    """It takes an earlier event back, as a refund does."""
    DISLIKE = auto()


_FILLER = re.compile("products?|items?|ecommerce|inapp|event")
_DONE = "(completed?|placed?|confirmed|success(ful)?|made|paid|created)"
_BOUGHT = "(purchas(es?|ed)|buy|bought|order(s|ed)?|transactions?|sale|sold|conversion|paid)"
_PAID = "(checkout|payment)"
# Matched in order, against the name's words in lower case, and again with no spaces.
_SPELLINGS = {
    Meaning.REMOVAL: r"\b(remov(e|al)|refund|cancel|delet(e|ion)|chargeback|skip)"
    r"|^(order|purchase|cart)?(return(s|ed)?|removed?|refund(ed)?|cancell?ed)(order|purchase)?$"
    r"|\bun(do|like|dislike|hide|block|fav|follow|save|subscribe|bookmark|wishlist)",
    Meaning.DISLIKE: r"(not?|un|dis)interest|not(relevant|forme)|irrelevant|dislike|thumbs?down"
    r"|down(vote)|votedown|(donot|dont)(like|recommend|show)|(see|show)(less|fewer)"
    r"|\b(hid(e|den)?|hated?|dismiss(ed)?|negative feedback)\b|^(block|reject)(ed)?$",
    Meaning.PURCHASE: rf"^({_DONE}?{_BOUGHT}{_DONE}?|{_DONE}{_PAID}|{_PAID}{_DONE})$",
    Meaning.CART: r"cart|basket|checkout|wishlist|^added$",
    Meaning.CLICK: r"\b(click|select)",
    Meaning.VIEW: r"\b(page|detail)?view(s|ed)?\b|impression|^(pv|detail|shown|browse|search)$",
}


@lru_cache(maxsize=1024)
def meaning(name: str) -> Meaning:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    forms = " ".join(words), _FILLER.sub("", "".join(words))
    for found, spellings in _SPELLINGS.items():
        if any(re.search(spellings, form) for form in forms):
            return found
    return Meaning.OTHER


def is_negative(name: str) -> bool:
    """The models never read or predict such an event, so it cannot lift its item."""
    return meaning(name) in (Meaning.REMOVAL, Meaning.DISLIKE)


def usual_targets(names: Collection[str]) -> list[str]:
    """Purchases where there are any, and otherwise all that shows interest."""
    purchases = [name for name in names if meaning(name) is Meaning.PURCHASE]
    return purchases or [name for name in names if not is_negative(name)]


def like_the_log(posted: Collection[str]) -> list[str]:
    """Of the types that a site posts, those that stand for the events of its log without types."""
    meanings = [found for name in posted if (found := meaning(name)) is not Meaning.DISLIKE]
    browsing = {Meaning.VIEW, Meaning.CART} if len(meanings) > 1 else set()
    if browsing and not {Meaning.CART, Meaning.REMOVAL}.isdisjoint(meanings):
        # These show a shop, whose log holds purchases. In a feed, a click is what counts.
        browsing.add(Meaning.CLICK)
    return [name for name in usual_targets(posted) if meaning(name) not in browsing]


@dataclass(frozen=True)
class EventTypes:
    """Kinds of event. An event that names none is of the first kind, which is a target."""

    names: list[str]
    targets: list[bool]
    """Whether the models predict each kind."""
    seen: list[bool]
    """Whether `exclude_seen` applies to each kind."""

    @cached_property
    def negative(self) -> np.ndarray | None:
        """A mask of the kinds, or None if none is negative."""
        mask = np.array([is_negative(name) for name in self.names])
        return mask if mask.any() else None

    @cached_property
    def dislikes(self) -> np.ndarray:
        return np.array([meaning(name) is Meaning.DISLIKE for name in self.names])
