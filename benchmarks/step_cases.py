"""Whole training steps for `kernels.py` to time: forward, backward and the optimiser, in bfloat16.

The baselines are the same models in plain PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import kernels_cases as cases
import torch
from kernels_cases import OURS, Case, Step, baseline, popular
from torch import Tensor, nn
from torch.nn import functional

import rankline_kernels as kernels
from rankline_training.clicks.embeddings.batch import ClickBatch
from rankline_training.clicks.embeddings.static_table import StaticTable
from rankline_training.clicks.models.dlrm import ClickDlrm, DlrmRecipe
from rankline_training.fit.devices import sent
from rankline_training.recommender.models.encoder import Sequences
from rankline_training.recommender.models.hstu import Hstu

_NUMBERS, _FEATURES = 13, 26


def _stepping(
    variant: str, model: nn.Module, loss: Callable[[], Tensor], after: Callable[[], object]
) -> Step:
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> Tensor:
        with nullcontext() if variant == OURS else kernels.force_implementation("pytorch"):
            with torch.autocast(cases.DEVICE, torch.bfloat16):
                value = loss()
            optimiser.zero_grad()
            value.backward()
        optimiser.step()
        after()
        return value.detach()

    return step


def hstu_large(batch: int, length: int, items: int, variant: str) -> Step:
    """Windows are full, as the trainer batches them by length. The softmax is over all items."""
    model = Hstu(items, blocks=8, heads=2, max_length=length, timed=True, channels=True)
    model.to(cases.DEVICE)
    events, times = popular(items, batch, length + 1), popular(10**6, batch, length + 1).cumsum(1)
    lengths, targets = torch.full_like(events[:, 0], length), events[:, 1:].flatten()
    sequences = Sequences(events[:, :-1], lengths, times[:, :-1], times[:, 1:])

    def loss() -> Tensor:
        queries, vectors = model(sequences).flatten(0, 1), model.item_vectors()
        if variant == OURS:
            return kernels.softmax_loss(queries, vectors, targets, 0.05)
        return functional.cross_entropy(queries / 0.05 @ vectors.T, targets)

    return _stepping(variant, model, baseline(variant, loss), lambda: None)


def dlrm(batch: int, rows: int, variant: str) -> Step:
    """The default model on Criteo's columns. The baseline has sparse gradients and Adagrad."""
    recipe, device = DlrmRecipe(), torch.device(cases.DEVICE)
    sizes = {
        "numbers": _NUMBERS,
        "widths": [recipe.width] * _FEATURES,
        "data_norm": None,
        "labels": 1,
    }
    model = ClickDlrm.build(recipe.arguments() | sizes | {"width": recipe.width, "dropout": 0.0})
    numbers = torch.randn(batch, _NUMBERS, device=device)
    with torch.no_grad():
        model.to(device).prepare(numbers, 0.5)
    ids, labels = popular(rows, batch, _FEATURES).cpu(), (numbers[:, 0] > 0).float()
    clicks = ClickBatch(labels, numbers, ids.int().numpy(), batch)
    if variant == OURS:
        table = StaticTable(rows, range(_FEATURES), 1, recipe, device)
        look_up, update = partial(table, clicks.ids), partial(table.update, clicks)
    else:
        joined = nn.Embedding(rows, recipe.width + 1, sparse=True, device=device)
        adagrad = torch.optim.Adagrad(joined.parameters())

        def look_up() -> tuple[Tensor, Tensor]:
            found = joined(sent(ids, device))
            return found[:, :, 0], found[:, :, 1:].flatten(1)

        def update() -> None:
            adagrad.step()
            adagrad.zero_grad()

    network = baseline(variant, model)

    def loss() -> Tensor:
        first_order, vectors = look_up()
        logits = network(numbers, vectors)[:, 0] + first_order.sum(1)
        return functional.binary_cross_entropy_with_logits(logits, labels)

    return _stepping(variant, model, loss, update)


STEPS = [
    Case(
        f"step: hstu-large, {batch} windows of {length}, 20000 items",
        partial(hstu_large, batch, length, 20_000),
        repeatable=False,
    )
    for batch, length in ((20, 200), (2, 2048))
]
STEPS.append(
    Case(
        "step: DLRM, 16384 samples, 10 million rows", partial(dlrm, 16_384, 10**7), repeatable=False
    )
)
