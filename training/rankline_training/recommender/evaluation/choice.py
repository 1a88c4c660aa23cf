"""Chooses between the models and the baselines, from their scores on the same requests."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rankline_contract.recommender.baselines import BASELINES, TRANSITIONS

# In standard errors. A night's few requests must not switch a release to and fro.
_CLEAR = 2


class Choice(NamedTuple):
    baseline: str | None
    """The one to serve, or None for the models."""
    note: str | None = None
    warning: str | None = None


def choose(
    scores: dict[str, np.ndarray], models: str, serve: str, standing: Choice | None = None
) -> Choice:
    """`scores` has the baselines, and the row of the `models` unless `serve` names a baseline.

    A `standing` choice, of an earlier run, yields only to one that is clearly better.
    """
    fixed = serve if serve in BASELINES else None
    rivals = [name for name in BASELINES if name != fixed]
    # It lists no new item and follows no trend, which validation hardly shows.
    if TRANSITIONS in rivals and not _clearly_above(scores[TRANSITIONS], scores[fixed or models]):
        rivals.remove(TRANSITIONS)
    rival = max(rivals, key=lambda name: scores[name].sum())
    if serve == "best" and standing and standing.baseline:
        rival = (
            rival if _clearly_above(scores[rival], scores[standing.baseline]) else standing.baseline
        )
    ours, theirs = scores[fixed or models], scores[rival]
    if not len(ours):
        return Choice(standing.baseline if standing and serve == "best" else fixed)
    if standing is None:
        loses = theirs.sum() > ours.sum() or (serve == "best" and theirs.sum() == ours.sum() > 0)
    elif standing.baseline and serve == "best":
        loses = not _clearly_above(ours, theirs)
    else:
        loses = _clearly_above(theirs, ours)
    if not loses:
        return Choice(fixed)
    figures = f"NDCG@10 {ours.mean():.4f} against {theirs.mean():.4f}, on {len(ours):,} requests"
    if serve == "best":
        beat = "clearly beat" if standing and standing.baseline else "beat"
        note = f"The models did not {beat} {rival} on validation ({figures}), so the release serves"
        return Choice(rival, f"{note} {rival}.")
    return Choice(
        fixed,
        warning=f"Warning: this recipe lost to the baseline {rival} on validation ({figures}). "
        f"Use --recipe {rival}, or the default recipe, which serves whichever is best.",
    )


def _clearly_above(high: np.ndarray, low: np.ndarray) -> bool:
    lead = high - low
    return len(lead) > 1 and bool(lead.mean() > _CLEAR * lead.std(ddof=1) / len(lead) ** 0.5)
