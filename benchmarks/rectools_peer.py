"""RecTools' HSTUModel, timed from the inside. It runs in the peer's environment, without Rankline.

The job is JSON in the first argument, and each result is a line of JSON on standard output.
"""

from __future__ import annotations

import json
import resource
import sys
import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from rectools.dataset import Dataset
from rectools.dataset.context import get_context
from rectools.models import HSTUModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet


def quiet_trainer(**options: Any) -> Trainer:
    silent = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(accelerator="cpu", **dict.fromkeys(silent, False), **options)


def build(timed: bool, **settings: Any) -> HSTUModel:
    """Meta's ML-1M settings, at the width of Rankline's default."""
    return HSTUModel(
        n_blocks=2,
        n_heads=1,
        n_factors=64,
        session_max_len=200,
        relative_time_attention=timed,
        item_net_block_types=(IdEmbeddingsItemNet,),
        similarity_module_kwargs={"distance": "cosine"},
        lightning_module_kwargs={"logits_t": 0.05},
        get_trainer_func=quiet_trainer,
        get_trainer_func_kwargs={"max_epochs": 1},
        **settings,
    )


def frame(users: np.ndarray, items: np.ndarray, clock: np.ndarray) -> pd.DataFrame:
    # Nanoseconds break ties, so that the peer keeps the order that Rankline has.
    moments = pd.to_datetime(clock * 10**9 + np.arange(len(clock)))
    return pd.DataFrame({"user_id": users, "item_id": items, "weight": 1.0, "datetime": moments})


def train(log: Any, job: dict[str, Any]) -> None:
    """Validation is off the clock."""
    torch.set_num_threads(job["threads"])
    torch.manual_seed(0)
    dataset = Dataset.construct(frame(log["users"], log["items"], log["clock"]))
    asked = frame(log["asking"], log["targets"], log["asked_at"] + 1)
    context = get_context(asked) if job["timed"] else None
    model, seconds = build(job["timed"], **job["settings"]), 0.0
    for epoch in range(1, job["epochs"] + 1):
        started = time.perf_counter()
        model.fit_partial(dataset, 1, 1)
        seconds += time.perf_counter() - started
        lists = model.recommend(log["asking"], dataset, 10, True, context=context)
        ranks = lists.merge(asked, on=["user_id", "item_id"])["rank"]
        result = {
            "epoch": epoch,
            "seconds": seconds,
            "ndcg@10": float((1 / np.log2(ranks + 1)).sum() / len(asked)),
            "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    train(np.load(request["log"]), request)
