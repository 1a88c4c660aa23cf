"""A merchandiser's rules: the last step of every list.

They go by an item's place in the order, never by its score, so they mean the same for every model.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..catalogue.conditions import Condition, Values, as_key, as_list
from ..catalogue.eligibility import Eligible
from ..catalogue.filters import Matches
from ..catalogue.items import NO_ITEMS, Catalogue
from .order import Order
from .query import ListRules

# Diversity chooses among this many of the next items, and compares them with the last few chosen.
WINDOW, MEMORY = 50, 10
_LOG_OF_100 = math.log(100)


class Entry(NamedTuple):
    place: float
    """After boosts."""
    item: int
    score: float
    own_place: int


class Page(NamedTuple):
    items: list[int]
    scores: list[float]
    pinned: set[int]
    boosted: set[int]
    """Those that stand higher than they would have."""
    has_more: bool


class _Caps:
    """What one page has room for."""

    def __init__(self, rules: ListRules, catalogue: Catalogue, seen: np.ndarray) -> None:
        self._most, self._attributes = rules.max_per, catalogue.attributes
        self._seen = set() if rules.max_seen is None else set(seen.tolist())
        self._seen_left = rules.max_seen or 0
        self._counts: dict[tuple[str, str], int] = {}
        self._full: set[tuple[str, str]] = set()
        self._known: dict[int, set[tuple[str, str]]] = {}

    def fits(self, item: int) -> bool:
        if self._seen_left <= 0 and item in self._seen:
            return False
        return not self._full or self._full.isdisjoint(self._values(item))

    def add(self, item: int) -> None:
        self._seen_left -= item in self._seen
        for value in self._values(item):
            count = self._counts[value] = self._counts.get(value, 0) + 1
            if count >= self._most[value[0]]:
                self._full.add(value)

    def room(self) -> np.ndarray:
        """A mask of the catalogue's items that fit."""
        full = ((name, [key for own, key in self._full if own == name]) for name in self._most)
        mask = self._attributes.passing(tuple(Condition(n, None, Values.of(k)) for n, k in full))
        if self._seen_left <= 0:
            mask[list(self._seen)] = False
        return mask

    def _values(self, item: int) -> set[tuple[str, str]]:
        if item not in self._known:
            self._known[item] = {
                (name, as_key(each))
                for name, value in self._attributes.of(item, self._most).items()
                for each in as_list(value)
            }
        return self._known[item]


def arrange(order: Order, rules: ListRules, k: int, eligible: Eligible, seen: np.ndarray) -> Page:
    caps, offset = _Caps(rules, eligible.catalogue, seen), rules.offset
    is_paged = rules.cursor is not None
    if rules.cursor is not None and offset:
        eligible = eligible.without(eligible.catalogue.with_keys(rules.cursor))
    pins = sorted((at - offset, item) for at, item in rules.pins.items() if at > offset)
    pins = [pin for pin in pins if eligible.keeps(np.array(pin[1:]))[0]]
    if order.best is None:
        pins = [(at, item) for at, item in pins if item in order.items]
    here = [(at, item) for at, item in pins if at <= k]
    # A pin further down waits for its page. With no pages, its item competes like any other.
    held = [item for at, item in pins if at <= k or is_paged]
    for _, item in here:
        caps.add(item)

    others = eligible.without(np.array(held, np.int32)) if held else eligible
    stream = _in_order(order, rules, rules.last_place(k), others, caps)
    fitting: Iterator[Entry] = (entry for entry in stream if caps.fits(entry.item))
    if rules.diversity:
        fitting = _varied(fitting, rules.diversity, held[: len(here)], caps, eligible.catalogue)
    chosen = []
    for entry in islice(fitting, k - len(here)):
        caps.add(entry.item)
        chosen.append(entry)

    items = [entry.item for entry in chosen]
    has_more = is_paged and order.has_any(others.without(np.array(items, np.int32)))
    if not has_more:
        # The list ends before their positions.
        here = pins[: min(len(held), k - len(items))]
    for at, item in here:
        items.insert(at - 1, item)
    pinned = {item for _, item in here}
    scores = {item: order.score_of(item) for item in pinned} | {e.item: e.score for e in chosen}
    raised = {entry.item: entry.own_place for entry in chosen if entry.place < entry.own_place}
    boosted = {item for at, item in enumerate(items, offset + 1) if at < raised.get(item, 0)}
    has_more = has_more or len(held) > len(here)
    return Page(items, [scores[item] for item in items], pinned, boosted, has_more)


def _in_order(
    order: Order, rules: ListRules, last_place: int, eligible: Eligible, caps: _Caps
) -> Iterator[Entry]:
    """By place over factor. Equal ones keep their order."""
    filters = eligible.catalogue.filters
    boosts = [(filters.matches(conditions).mask, factor) for conditions, factor in rules.boosts]
    own = np.minimum(np.arange(1, len(order.items) + 1), last_place)
    places = own / _factors(boosts, order.items)
    ranked = places.argsort(kind="stable")
    if rules.pins or rules.offset:
        ranked = ranked[eligible.keeps(order.items)[ranked]]
    items, scores = order.items.item, order.scores.item
    entries = (
        Entry(places.item(at), items(at), scores(at), own.item(at)) for at in ranked.tolist()
    )
    # The catalogue is searched only if the list gets as far as the best that it could hold.
    nearest = last_place / math.prod(max(factor, 1) for _, factor in boosts)
    rest = _beyond(order, boosts, last_place, eligible, caps)
    for entry in entries:
        if entry.place > nearest:
            yield from heapq.merge(chain([entry], entries), rest, key=itemgetter(0))
            return
        yield entry
    yield from rest


def _beyond(
    order: Order,
    boosts: list[tuple[np.ndarray, float]],
    last_place: int,
    eligible: Eligible,
    caps: _Caps,
) -> Iterator[Entry]:
    """The items that missed the shortlist, which all share the last place."""
    if order.best is None:
        return
    left = eligible.without(order.items).mask()
    factors = _factors(boosts, np.arange(len(left)))
    while (left := left & caps.room()).any():
        factor = factors[left].max()
        equals = left & (factors == factor)
        items, scores = order.best(
            Eligible(eligible.catalogue, NO_ITEMS, Matches(equals)), last_place
        )
        left[items if len(items) else equals] = False
        for item, score in zip(items.tolist(), scores.tolist(), strict=True):
            yield Entry(last_place / factor, item, score, last_place)


def _factors(boosts: list[tuple[np.ndarray, float]], items: np.ndarray) -> np.ndarray:
    factors = np.ones(len(items))
    for mask, factor in boosts:
        factors[mask.take(items)] *= factor
    return factors


def _varied(
    entries: Iterator[Entry], diversity: float, chosen: list[int], caps: _Caps, catalogue: Catalogue
) -> Iterator[Entry]:
    """Maximal marginal relevance. Relevance falls from 1 at the first place to 0 at the 100th."""
    window: list[Entry] = []
    while True:
        window = [entry for entry in window if caps.fits(entry.item)]
        window += islice(entries, WINDOW - len(window))
        if not window:
            return
        best = 0
        if chosen:
            places, items = (np.array(field) for field in list(zip(*window, strict=True))[:2])
            likeness = catalogue.likeness(items, np.array(chosen[-MEMORY:])).max(1)
            relevance = 1 - np.log(places) / _LOG_OF_100
            best = int(((1 - diversity) * relevance - diversity * likeness).argmax())
        chosen.append(window[best].item)
        yield window.pop(best)
