"""Finds the columns that are known only after the impression, and so give its label away."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.clicks.rows import Encoded, RowSchema
from rankline_contract.errors import DataError
from rankline_training.reading.columns import values
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.names import matching, spelling
from rankline_training.reading.report import quoted

from ..metrics import as_classes, auc
from .options import Features

OTHER_LABEL = "another label. To predict it too, add it with --label-column"

_ACTION = (
    "click(ed)?|liked?|disliked?|hated?|follow(ed)?|comment(ed)?|forward(ed)?|shared?|saved?"
    "|collect(ed)?|fav(ou?rited?)?|bookmark(ed)?|add(ed)?tocart|cart|purchased?|buy|bought|ordered"
    "|convert(ed)?|conversion|attributed|install(ed)?|longview|profileenter|finish(ed)?"
    "|completed?|skip(ped)?|bounced?"
)
_LABEL = re.compile(f"(is|did|was|label)?({_ACTION})(flag|label)?|label.*|target|y")
_OUTCOME = re.compile(
    "(profile|comment|page|video|item)?"
    "((play|watch|view|stay|dwell|read|listen)(ed|ing)?(time|duration|seconds|ratio|percent)"
    "|dwell|timespent|timeon(page|item)|(purchase|order|conversion)(value|amount)|revenue)"
    "(ms|s|sec|secs|seconds|millis)?"
)
_MOST_ROWS, _BINS, _LEAST_ROWS = 1 << 15, 64, 30
# No feature that precedes an impression comes near this on its own.
_TELLING_AUC = 0.95
_ALWAYS, _FAR_FROM_ALWAYS = 0.98, 0.75


def is_other_label(log: OpenLog, name: str, column: pl.Series) -> bool:
    if name in log.outcomes:
        return True
    if name not in log.first.names or column.dtype != pl.String:
        return False
    filled = values.present(column).drop_nulls()
    return (
        bool(_LABEL.fullmatch(spelling(name))) and values.labels(filled).count() > len(filled) / 2
    )


class Evidence:
    """Rows at even steps through the file."""

    def __init__(self) -> None:
        self._parts: list[list[np.ndarray]] = []
        self._step, self._seen = 1, 0

    def add(self, labels: NDArray[np.float32], rows: Encoded) -> None:
        while self._seen + len(labels) > self._step * _MOST_ROWS:
            self._parts, self._step = (
                [[a[::2].copy() for a in p] for p in self._parts],
                2 * self._step,
            )
        self._parts.append(
            [a[-self._seen % self._step :: self._step].copy() for a in (labels, *rows)]
        )
        self._seen += len(labels)

    def leaks(
        self, log: OpenLog, draft: RowSchema, schema: RowSchema, trusted: Sequence[str]
    ) -> dict[str, str]:
        """The rows are `draft`'s, and the features that are judged `schema`'s."""
        if not self._parts:
            return {}
        labels, numbers, keys = map(np.concatenate, zip(*self._parts, strict=True))
        spared = {schema.position, *(n for t in trusted for n in matching([*schema.columns], t))}
        found = {}
        for name in (name for name in schema.columns if name not in spared):
            if name in draft.numeric:
                groups = _binned(numbers[:, draft.numeric.index(name)])
            else:
                slot = draft.slot_features.index(draft.categorical.index(name))
                groups = np.unique(keys[:, slot], return_inverse=True)[1]
            if reason := next(_reasons(log, name, groups, labels, schema), None):
                found[name] = reason
        return found


def _reasons(
    log: OpenLog, name: str, groups: np.ndarray, labels: np.ndarray, schema: RowSchema
) -> Iterator[str]:
    for label, column in zip(schema.labels, labels.T, strict=True):
        known = ~np.isnan(column)
        own, classes = groups[known], as_classes(column[known], label.is_number)
        if (score := _auc_alone(own, classes)) >= _TELLING_AUC:
            yield f"alone, it predicts {quoted(label.name)} with an AUC of {score:.2f}"
        if _is_set_only_with(own, classes):
            yield f"it is hardly ever set without {quoted(label.name)}"
    if name in log.first.names:
        if _OUTCOME.fullmatch(spelling(name)):
            yield "by its name, it measures what the user then did"
        if name in log.outcomes or (groups.max() <= 2 and _LABEL.fullmatch(spelling(name))):
            yield "by its name, it is another label"


def _binned(numbers: np.ndarray) -> np.ndarray:
    """A value that many rows share, as 0 often is, has a bin to itself. So has a missing one."""
    present = numbers[~np.isnan(numbers)]
    shares = np.arange(_BINS) / _BINS
    edges = np.unique(np.quantile(present, shares, method="lower")) if len(present) else present
    bins = edges.searchsorted(numbers) + edges.searchsorted(numbers, "right")
    return np.unique(np.where(np.isnan(numbers), -1, bins), return_inverse=True)[1]


def _auc_alone(groups: np.ndarray, classes: np.ndarray) -> float:
    """Of each group's rate in half of the rows, on the other half. Less its standard error."""
    learned = np.random.default_rng(0).random(len(groups)) < 0.5
    tested = classes[~learned]
    if (rarer := min(np.count_nonzero(tested), np.count_nonzero(tested == 0))) < _LEAST_ROWS:
        return 0.5
    rows, hits = (np.bincount(groups, weights) for weights in (learned, classes * learned))
    score = auc(tested, ((hits + classes.mean()) / (rows + 1))[groups[~learned]])
    return score - math.sqrt(score * (1 - score) / rarer)


def _is_set_only_with(groups: np.ndarray, classes: np.ndarray) -> bool:
    """A column is set where it lacks the value that most rows have."""
    is_set = groups != np.bincount(groups, minlength=1).argmax()
    if not 2 * _LEAST_ROWS <= is_set.sum() <= len(groups) / 2:
        return False
    return bool(classes[is_set].mean() >= _ALWAYS and classes[~is_set].mean() <= _FAR_FROM_ALWAYS)


def refuse_leaks(leaks: Mapping[str, str], origin: str, features: Features, is_warm: bool) -> None:
    if not leaks:
        return

    def option(setting: str) -> str:
        names = ",".join((*getattr(features, setting), *leaks))
        return "--set " + shlex.quote(f"features.{setting}={names}")

    reasons = "".join(f"\n  {quoted(name)}: {reason}" for name, reason in leaks.items())
    raise DataError(
        f"In {origin}, these columns seem to be known only after the impression. A model that read "
        f"them would test well and serve badly.{reasons}\n"
        f"Leave them out{', with no warm start' * is_warm}: {option('ignore')}\n"
        f"Or confirm that they are known before it: {option('known_before')}"
    )
