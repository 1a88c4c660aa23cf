"""Tells whether a written title says only what the item's own text does."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Set
from itertools import pairwise

from .prompt import ItemText

_MOST_ADDED_WORDS, _ENOUGH_TO_NAME = 10, 4
_WORD = re.compile(r"[$€£¥]?\d+(?:[.,/]\d+)*%?|[^\W\d_]+(?:['’][^\W\d_]+)?|[,;:.|()\n]")  # noqa: RUF001
_BREAKS = frozenset(",;:.|()\n")
_PUNCTUATION = _BREAKS | set(" -–—!?'\"&")  # noqa: RUF001
_NEUTRAL = {*"a an and by for from in of on or the to with you your".split()}  # noqa: SIM905
# These turn a word's meaning, so neither stands without the other.
_BEFORE = {"anti", "faux", "imitation", "never", "no", "non", "not", "without"}
_AFTER = {"effect", "free", "inspired", "less", "like", "look", "proof", "resistant", "style"}


def fault_of(written: str, item: ItemText) -> str | None:
    """Why it may not be shown, if there is a reason."""
    source = _plain(f"{item.title}\n{item.description}")
    words = _WORD.findall(source)
    # Such as "SPF", which must not move to another number.
    names = {word for word, following in pairwise(words) if _is_number(following)}
    terms, own = (list(_terms(_plain(text), names)) for text in (written, item.title))
    known = {form for term in _terms(source, names) for form in term}
    strangers = [term[0] for term in terms if term[0] not in known]
    if any(re.search(r"\d", term) for term in strangers):
        return "a number that the item lacks"
    if strangers or {c for c in _plain(written) if not c.isalnum()} - {*source, *_PUNCTUATION}:
        return "a claim that the item lacks"
    if "\n" in written or len(terms) > len(own) + _MOST_ADDED_WORDS:
        return "too long"
    kept = {term[0] for term in terms} & {form for term in own for form in term}
    if not written or len(kept) < min(len(set(own)) / 2, _ENOUGH_TO_NAME):
        return "does not name the item"
    return None


def _plain(text: str) -> str:
    return re.sub(r" [-–—] ", " | ", unicodedata.normalize("NFKC", text).casefold())  # noqa: RUF001


def _terms(text: str, names: Set[str]) -> Iterator[tuple[str, ...]]:
    """Each claim, then the weaker ones that follow from it. A number claims its unit too."""
    words = ["", *("" if word in _BREAKS else word for word in _WORD.findall(text)), ""]
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        if not word or word in _NEUTRAL:
            continue
        if _is_number(word):
            name = before if before in names else ""
            unit = "" if after in _NEUTRAL else _singular(after)
            yield f"{name} {word} {unit}", f"{name} {word} ", f" {word} {unit}"
        else:
            left = before if before in _BEFORE or word in _AFTER else ""
            right = after if after in _AFTER or word in _BEFORE else ""
            yield (" ".join(map(_singular, (left, word, right))),)


def _is_number(word: str) -> bool:
    return word[-1].isdigit() or word[-1] == "%"


def _singular(word: str) -> str:
    return word.removesuffix("s") if len(word) > 3 else word
