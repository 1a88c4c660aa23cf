"""The one training loop. A model joins it by way of a `Task`."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from tensorboardX import SummaryWriter
from torch import Tensor, nn

from rankline_contract.errors import ConfigError

from .checkpoint import Checkpoint, copy_weights
from .progress import Progress
from .sections import Optimisation

_MOST_VALIDATIONS = 20
_FINAL_RATE = 0.01


class Batches(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Task(Protocol):
    @property
    def model(self) -> nn.Module: ...
    def batches(self, random: np.random.Generator) -> Batches: ...
    def loss(self, batch: Any) -> Tensor: ...


@dataclass(frozen=True)
class Trainer:
    checkpoints: Path
    logs: Path
    seed: int
    device: torch.device
    precision: str
    progress: Progress

    def random(self, phase: str, epoch: int = 0) -> np.random.Generator:
        """Seed NumPy and torch afresh, so that a resumed run needs no saved generator."""
        random = np.random.default_rng((self.seed, zlib.crc32(phase.encode()), epoch))
        torch.manual_seed(int(random.integers(2**62)))
        return random

    def fit(
        self,
        phase: str,
        task: Task,
        config: Optimisation,
        validate: Callable[[], float] | None = None,
    ) -> list[dict[str, Any]]:
        """Train, keep the best epoch by `validate`, and return a record of each epoch."""
        assert config.epochs is not None
        optimiser = torch.optim.AdamW(
            task.model.parameters(), betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
        )
        path = self.checkpoints / f"{phase}.safetensors"
        state = Checkpoint.restore(path, task.model, optimiser)
        every = math.ceil(config.epochs / _MOST_VALIDATIONS)
        if state.epochs:
            self.progress.say(f"{phase}: continuing after epoch {len(state.epochs)}")
        with self.progress.bar(phase) as show, SummaryWriter(str(self.logs)) as board:
            while not _finished(state.epochs, config):
                record = self._epoch(phase, task, optimiser, config, state.epochs, show)
                state.epochs.append(record)
                task.model.eval()
                if validate and (record["epoch"] % every == 0 or record["done"] >= 1):
                    record["ndcg@10"] = validate()
                    if _best(state.epochs) is record:
                        state.best = copy_weights(task.model)
                state.save(path, task.model, optimiser)
                self._log(phase, record, config, board)
        if state.best:
            task.model.load_state_dict(state.best)
        task.model.eval()
        return state.epochs

    def _epoch(
        self,
        phase: str,
        task: Task,
        optimiser: torch.optim.Optimizer,
        config: Optimisation,
        earlier: list[dict[str, Any]],
        show: Callable[[float], None],
    ) -> dict[str, Any]:
        assert config.epochs is not None
        started = time.perf_counter() - (earlier[-1]["seconds"] if earlier else 0)
        budget = config.minutes * 60 if config.minutes else math.inf
        batches = task.batches(self.random(phase, len(earlier) + 1))
        losses, done = [], 0.0
        task.model.train()
        for step, batch in enumerate(batches, start=1):
            # Whichever runs out first drives the schedule, so a time budget still ends annealed.
            by_epochs = (len(earlier) + step / len(batches)) / config.epochs
            done = max(by_epochs, (time.perf_counter() - started) / budget)
            optimiser.param_groups[0]["lr"] = config.learning_rate * rate(done, config.warmup)
            with self._arithmetic():
                with torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16"):
                    loss = task.loss(batch)
                optimiser.zero_grad()
                loss.backward()
            optimiser.step()
            losses.append(loss.detach())
            show(done)
            if done >= 1:
                break
        mean = torch.stack(losses).mean().item()
        if not math.isfinite(mean):
            raise ConfigError(f"The {phase} loss became {mean}. Lower its learning_rate.")
        seconds = time.perf_counter() - started
        return {"epoch": len(earlier) + 1, "loss": mean, "seconds": seconds, "done": done}

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        before = torch.get_float32_matmul_precision()
        if self.precision == "tf32":
            torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def _log(
        self, phase: str, record: dict[str, Any], config: Optimisation, board: SummaryWriter
    ) -> None:
        line = f"{phase}: epoch {record['epoch']}/{config.epochs}, loss {record['loss']:.3f}"
        board.add_scalar(f"{phase}/loss", record["loss"], record["epoch"])
        if "ndcg@10" in record:
            line += f", validation NDCG@10 {record['ndcg@10']:.4f}"
            board.add_scalar(f"{phase}/ndcg_at_10", record["ndcg@10"], record["epoch"])
        board.flush()
        self.progress.say(f"{line}, {record['seconds']:.0f} s")


def rate(done: float, warmup: float) -> float:
    """The share of the learning rate: a linear rise, then a linear fall."""
    if done < warmup:
        return done / warmup
    return max((1 - done) / (1 - warmup), _FINAL_RATE)


def _best(epochs: list[dict[str, Any]]) -> dict[str, Any] | None:
    # The later of equals, since a small validation set ties often.
    validated = [epoch for epoch in reversed(epochs) if "ndcg@10" in epoch]
    return max(validated, key=lambda epoch: epoch["ndcg@10"], default=None)


def best_score(epochs: list[dict[str, Any]]) -> float | None:
    best = _best(epochs)
    return None if best is None else best["ndcg@10"]


def _finished(epochs: list[dict[str, Any]], config: Optimisation) -> bool:
    if epochs and epochs[-1]["done"] >= 1:
        return True
    best = _best(epochs)
    if best is None or config.patience is None:
        return False
    return sum("ndcg@10" in epoch for epoch in epochs[best["epoch"] :]) >= config.patience
