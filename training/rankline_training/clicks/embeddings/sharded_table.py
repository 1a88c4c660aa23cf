"""The static table spread over the ranks by TorchRec: rank r of n holds rows r, r + n and so on.

Each rank's rows are a TorchRec table of their own, sharded table-wise, the one kind that gloo and
NCCL both support. The split is even whatever the sizes of the features.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, distributed, nn
from torch.nn import functional
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingEnv

from rankline_training.fit.distributed import ranks

from ..config import SHARDED_COLUMNS, ClickRecipe
from . import table_files
from .batch import ClickBatch
from .static_table import pool

_FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "eps": 1e-8}
# TorchRec calls a deprecated function of PyTorch, which users can do nothing about.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class ShardedTable(nn.Module):
    """It starts from the values of `StaticTable`, and learns the same."""

    def __init__(
        self,
        rows: int,
        slot_features: Sequence[int],
        labels: int,
        recipe: ClickRecipe,
        device: torch.device,
    ) -> None:
        super().__init__()
        width, self.rate = recipe.width, recipe.table_rate
        self.rows, self.features = rows, slot_features[-1] + 1
        self.slot_features = torch.tensor(slot_features, device=device)
        self.part, self.parts = ranks.rank(), ranks.count()
        # The first-order weights are kept several times over, to fill a row.
        self.labels, self.copies = labels, SHARDED_COLUMNS // math.gcd(labels, SHARDED_COLUMNS)
        self.widths = {"vectors": width, "weights": labels * self.copies}
        self.keys = [f"{kind}_{part}" for kind in self.widths for part in range(self.parts)]
        self.sharded = self._shard(device)
        self.columns = self._own_columns()
        table_files.fill_new(
            self.columns, rows, self.part, self.parts, recipe.seed, recipe.table_damping or 1
        )

    def forward(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        self._fetched, places = self._fetch(rows)
        self._copies = [values.detach().requires_grad_(self.training) for values in self._fetched]
        real = torch.from_numpy(rows > 0).to(places.device)[:, :, None]
        vectors, weights = (
            pool(functional.embedding(places, values) * real, self.slot_features, self.features)
            for values in self._copies
        )
        return weights[:, :, : self.labels].mT.flatten(1), vectors.flatten(1)

    def update(self, batch: ClickBatch) -> None:
        # TorchRec takes the mean over ranks.
        gradients: list[Any] = [copy.grad for copy in self._copies]
        vectors, weights = (part * (batch.total * self.parts) for part in gradients)
        weights = weights[:, : self.labels].repeat(1, self.copies)
        torch.autograd.backward(self._fetched, [vectors, weights])

    def save(self, folder: Path) -> None:
        columns = self.columns | {"weights": self.columns["weights"][:, : self.labels]}
        table_files.write_part(folder, columns, self.part, self.parts)

    def load(self, folder: Path) -> None:
        weights = self.columns["weights"]
        columns = self.columns | {"weights": weights[:, : self.labels]}
        table_files.read_part(folder, columns, self.rows, self.part, self.parts)
        weights.copy_(columns["weights"].repeat(1, self.copies))

    def _fetch(self, rows: np.ndarray) -> tuple[list[Tensor], Tensor]:
        """The batch's distinct rows, each asked for once, and the place of each of `rows` there."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        inside, holders = np.divmod(distinct, self.parts)
        order, counts = holders.argsort(kind="stable"), np.bincount(holders, minlength=self.parts)
        # To TorchRec, sample n holds the nth row that is wanted from each rank.
        filled = np.arange(max(counts.max(), 1)) < counts[:, None]
        places = np.empty(len(distinct), np.int64)
        places[order] = filled.ravel().nonzero()[0]
        request = KeyedJaggedTensor(
            keys=self.keys,
            values=torch.from_numpy(np.tile(inside[order].astype(np.int64), len(self.widths))),
            lengths=torch.from_numpy(np.tile(filled.ravel().astype(np.int32), len(self.widths))),
        )
        device = self.slot_features.device
        found = self.sharded(request.to(device)).wait().to_dict()
        fetched = [
            torch.cat([found[f"{kind}_{part}"] for part in range(self.parts)])
            for kind in self.widths
        ]
        return fetched, torch.from_numpy(places[inverse].reshape(rows.shape)).to(device)

    def _shard(self, device: torch.device) -> Any:
        holders = {key: place % self.parts for place, key in enumerate(self.keys)}
        configs = [
            EmbeddingBagConfig(
                name=key,
                feature_names=[key],
                embedding_dim=self.widths[key.partition("_")[0]],
                num_embeddings=max(table_files.share_size(self.rows, holder, self.parts), 1),
                # `fill_new` sets every value, and the ranks' random streams stay alike.
                init_fn=nn.init.zeros_,
            )
            for key, holder in holders.items()
        ]
        collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
        sharder = EmbeddingBagCollectionSharder(fused_params=_FUSED | {"learning_rate": self.rate})
        plan = construct_module_sharding_plan(
            collection,
            {
                key: table_wise(rank=holder, compute_kernel="fused")
                for key, holder in holders.items()
            },
            sharder=sharder,
            world_size=self.parts,
            device_type=device.type,
        )
        group = ShardingEnv.from_process_group(distributed.group.WORLD)
        return sharder.shard(collection, plan, group, device)

    def _own_columns(self) -> table_files.Columns:
        tables, states = (
            self.sharded.state_dict(),
            self.sharded.fused_optimizer.state_dict()["state"],
        )
        size, columns = table_files.share_size(self.rows, self.part, self.parts), {}
        for kind, squares in (("vectors", "vector_squares"), ("weights", "weight_squares")):
            key = f"{kind}_{self.part}"
            name = f"embedding_bags.{key}.weight"
            for column, held in ((kind, tables[name]), (squares, states[name][f"{key}.momentum1"])):
                columns[column] = held.local_shards()[0].tensor.detach()[:size]
        return columns
