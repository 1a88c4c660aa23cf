"""What a report concludes, in plain words: which score wins, and whether training converged."""

from __future__ import annotations

from dataclasses import dataclass

from ..fit.schedule import Record, best_round

WINS, LOSES, UNCLEAR = "wins", "loses", "unclear"
# In standard errors.
_CLEAR = 2
# With fewer test cases, the standard error is itself too uncertain to go by.
_ENOUGH = 30
# The learning rate has all but vanished by the last round, so that round alone always looks level.
# This is just under a quarter, since epochs differ a little in their steps.
_LAST_PART = 0.24
_VERBS = {WINS: "beats", LOSES: "loses to", UNCLEAR: "shows no clear difference from"}


@dataclass(frozen=True)
class Comparison:
    metric: str
    ours: float
    theirs: float
    error: float | None
    """The standard error of the difference, which an old run may not have."""
    cases: int
    higher_is_better: bool = True

    @property
    def outcome(self) -> str:
        lead = self.ours - self.theirs if self.higher_is_better else self.theirs - self.ours
        if self.error is None or self.cases < _ENOUGH or abs(lead) <= _CLEAR * self.error:
            return UNCLEAR
        return WINS if lead > 0 else LOSES

    def verdict(self, ours: str, theirs: str) -> str:
        return f"{ours} {_VERBS[self.outcome]} {theirs}."

    def evidence(self) -> str:
        gap = self.ours - self.theirs
        share = f" ({gap / self.theirs:+.1%})" if self.theirs else ""
        figures = (
            f"Its test {self.metric} is {self.ours:.4f} against {self.theirs:.4f}, "
            f"a difference of {gap:+.4f}{share}."
        )
        if self.error is None:
            return f"{figures} This run recorded no standard error, so that may be chance."
        if self.cases < _ENOUGH:
            return f"{figures} A test of {self.cases} is too small to tell that from chance."
        if not self.error:
            return f"{figures} The difference is the same throughout the test."
        size = f"That is {abs(gap) / self.error:.1f} standard errors (one is {self.error:.4f})"
        if self.outcome == UNCLEAR:
            return f"{figures} {size}, and up to {_CLEAR} may be chance."
        return f"{figures} {size}."


def convergence(model: str, records: list[Record], metric: str, setting: str, gain: float) -> str:
    """A fit was still improving if its last quarter raised its best score by the share `gain`."""
    best, length = best_round(records, metric), _place(records[-1])
    if best is None:
        return (
            f"{model} was not validated, so whether it had converged is unknown. "
            f"It was kept as it stood after {length}."
        )
    score, name = records[best][metric], validation_title(metric)
    kept = f"The best, {_place(records[best])} of {_length(records)}, was kept."
    start = (1 - _LAST_PART) * _progress(records[-1])
    earlier = [r[metric] for r in records if metric in r and _progress(r) <= start]
    if not earlier:
        return (
            f"{model} was validated too few times to tell whether it had converged. "
            f"It was kept after {_place(records[best])}, with {name} {score:.4f}."
        )
    rise = f"{name} from {max(earlier):.4f} to {score:.4f}"
    if score > (1 + gain) * max(earlier):
        return (
            f"{model} was still improving: the end of training raised {rise}. {kept} "
            f"More epochs ({setting}) may help."
        )
    if score > max(earlier):
        return f"{model} had converged: the end of training only raised {rise}. {kept}"
    return f"{model} had converged: {name} rose no further than {score:.4f}. {kept}"


def validation_title(metric: str) -> str:
    return f"validation {metric if metric == 'likelihood' else metric.upper()}"


def _progress(record: Record) -> int:
    return int(record["steps" if "steps" in record else "epoch"])


def _place(record: Record) -> str:
    return f"step {record['steps']:,}" if "paused_at" in record else f"epoch {record['epoch']}"


def _length(records: list[Record]) -> str:
    last = records[-1]
    if any("paused_at" in record for record in records):
        return f"{last['steps']:,} steps in all"
    return str(last["epoch"])
