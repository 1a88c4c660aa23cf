"""The DLRMs that Rankline's is timed against. Each is a function that takes one training step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_training.clicks.models.dlrm import DlrmRecipe

SHAPE = DlrmRecipe()


def _mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(
        *(part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU()))
    )


class PlainDlrm(nn.Module):
    def __init__(self, numbers: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(n, SHAPE.width, mode="sum", sparse=True) for n in sizes
        )
        for bag in self.bags:
            nn.init.uniform_(bag.weight, -0.05, 0.05)
        self.pairs = torch.tril_indices(len(sizes) + 1, len(sizes) + 1, -1)
        self.bottom = _mlp(numbers, *SHAPE.bottom, SHAPE.width)
        self.top = _mlp(SHAPE.width + self.pairs.shape[1], *SHAPE.top).append(
            nn.Linear(SHAPE.top[-1], 1)
        )

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        summary = self.bottom(numbers)
        vectors = torch.stack(
            [summary, *(bag(own) for bag, own in zip(self.bags, ids, strict=True))], 1
        )
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat((summary, products), 1))


def _stepper(model: nn.Module, optimisers: list[Any]) -> Callable[[Tensor, Tensor, Any], None]:
    def step(labels: Tensor, numbers: Tensor, ids: Any) -> None:
        functional.binary_cross_entropy_with_logits(model(numbers, ids)[:, 0], labels).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    return step


def _adam(model: nn.Module, *names: str) -> Any:
    dense = [weight for name in names for weight in getattr(model, name).parameters()]
    return torch.optim.AdamW(dense, fused=True)


def plain(
    numbers: int, sizes: Sequence[int], rule: Any = torch.optim.SGD
) -> tuple[Callable[..., None], Callable[[Tensor], Any]]:
    """The step, and what turns ids [batch, features] into its input. SGD is its fastest rule."""
    model = PlainDlrm(numbers, sizes)
    optimisers = [_adam(model, "bottom", "top"), rule(model.bags.parameters(), 0.1)]
    return _stepper(model, optimisers), lambda ids: ids.T.contiguous()[:, :, None]


def torchrec(
    numbers: int, sizes: Sequence[int]
) -> tuple[Callable[..., None], Callable[[Tensor], Any]]:
    """TorchRec's own DLRM, with FBGEMM's look-up and SGD fused into one operator."""
    from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    keys = [f"c{place}" for place in range(len(sizes))]
    tables = [
        EmbeddingBagConfig(
            name=key, feature_names=[key], embedding_dim=SHAPE.width, num_embeddings=size
        )
        for key, size in zip(keys, sizes, strict=True)
    ]
    bags = FusedEmbeddingBagCollection(
        tables, torch.optim.SGD, {"lr": 0.1}, device=torch.device("cpu")
    )
    model = DLRM(bags, numbers, [*SHAPE.bottom, SHAPE.width], [*SHAPE.top, 1])

    def jagged(ids: Tensor) -> Any:
        offsets = torch.arange(ids.numel() + 1)
        return KeyedJaggedTensor.from_offsets_sync(keys, ids.T.flatten(), offsets)

    return _stepper(model, [_adam(model, "dense_arch", "over_arch")]), jagged
