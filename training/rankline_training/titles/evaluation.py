"""Whether the user's vector matters to the titles of users that training never saw."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from ..clicks.metrics import auc
from ..fit.distributed.samplers import strided
from .clusters import affinities, centres_of
from .task import TitleTask

LIKELIHOOD = "likelihood"
_CLUSTERED_USERS, _WRITTEN, _SHOWN, _USERS_AT_ONCE = 16_384, 256, 8, 1_024
# Four passes for the losses, and writing, which takes about as long again.
TEST_PASSES = 8


@torch.no_grad()
def _users(task: TitleTask, rows: np.ndarray) -> torch.Tensor:
    parts = np.array_split(rows, math.ceil(len(rows) / _USERS_AT_ONCE))
    return torch.cat(list(map(task.users, parts)))


def likelihood(task: TitleTask, rows: np.ndarray) -> float:
    """The geometric mean of the probabilities of the titles' tokens."""
    tokens = sum(len(completion.response) for completion in task.titles(rows))
    return math.exp(-task.title_losses(rows, _users(task, rows)).sum() / tokens)


@torch.no_grad()
def evaluate(task: TitleTask, rows: np.ndarray, random: np.random.Generator) -> dict[str, Any]:
    model, data = task.model, task.data
    # Shuffled, so that the next row is a stranger's.
    rows = random.permutation(rows)
    users = _users(task, rows)
    centres = centres_of(_users(task, random.permutation(task.rows)[:_CLUSTERED_USERS]))
    given = {
        "user": users,
        "cluster": centres[affinities(users, centres).argmax(1)],
        "shuffled": users.roll(1, 0),
        "zero": torch.zeros_like(users),
    }
    losses = {name: task.title_losses(rows, vectors) for name, vectors in given.items()}
    items = model.user.item(task.texts[data.targets[rows]])
    matches = torch.cat([model.user.match(given[name], items) for name in ("user", "shuffled")])

    texts = [data.items[row] for row in rows[:_WRITTEN]]
    written = strided(
        lambda places: model.write([texts[n] for n in places], given["cluster"][list(places)]),
        range(len(texts)),
    )
    pairs = list(zip(texts, written, strict=True))
    changed = [(item.title, title) for item, (title, fault) in pairs if not fault]
    return {
        "rows": len(rows),
        "losses": {name: _beside(each, losses["user"]) for name, each in losses.items()},
        "match_auc": auc(np.repeat([1, 0], len(rows)), matches.float().cpu().numpy()),
        "written": len(written),
        "rejected": dict(Counter(fault for _, fault in written if fault)),
        "examples": [list(pair) for pair in changed if pair[0] != pair[1]][:_SHOWN],
    }


def _beside(losses: np.ndarray, own: np.ndarray) -> dict[str, float]:
    """The mean, and the standard error of its difference from the user's `own`."""
    return {"loss": float(losses.mean()), "error": float((losses - own).std() / len(own) ** 0.5)}
