"""The one training loop. A model joins it by way of a `Task`.

It works in rounds. A round ends with its epoch or after `eval_steps` steps, and is then validated
and saved.
"""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from tensorboardX import SummaryWriter
from torch import Tensor, nn
from torch.optim import Optimizer

from rankline_contract.errors import ConfigError

from ..config.base import Optimisation
from .budget import Budget
from .checkpoint import Checkpoint, Stored
from .distributed import ranks
from .distributed.parallel import data_parallel
from .progress import Progress, time_left
from .schedule import NDCG, Record, finished, hurried, position, rate, reason_to_stop, share_left

_MOST_VALIDATED_EPOCHS = 20


class Batches(Protocol):
    """As many on every rank. With `starting_at(step)`, a resumed epoch skips ahead unread."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Task(Protocol):
    """One that has an `epoch` is told which is under way."""

    @property
    def model(self) -> nn.Module: ...

    def batches(self, random: np.random.Generator) -> Batches:
        """`random` is the same on every rank, and each takes its own share of every batch."""

    def loss(self, batch: Any) -> Tensor:
        """This rank's part of the mean loss: the parts of all ranks add up to it."""


class Sparse(Stored, Protocol):
    """Tables that are neither in the model nor in its optimiser, and so are not replicated."""

    def train(self, mode: bool) -> Any: ...

    def update(self, batch: Any) -> None:
        """Learn from the backward pass."""


@dataclass(frozen=True)
class Trainer:
    checkpoints: Path
    logs: Path
    seed: int
    device: torch.device
    precision: str
    progress: Progress
    budget: Budget = field(default_factory=Budget)

    @property
    def cold_rows(self) -> Path:
        """Where this rank's dynamic tables keep their disk tier."""
        return self.checkpoints / f"cold-rows-{ranks.rank()}"

    def random(self, phase: str, epoch: int = 0) -> np.random.Generator:
        """Seed NumPy and torch afresh and alike on all ranks, so no generator need be saved."""
        random = np.random.default_rng((self.seed, zlib.crc32(phase.encode()), epoch))
        torch.manual_seed(int(random.integers(2**62)))
        return random

    def fit(
        self,
        phase: str,
        task: Task,
        config: Optimisation,
        validate: Callable[[], float] | None = None,
        *,
        metric: str = NDCG,
        goal: float | None = None,
        every_epoch: bool = False,
        noise: float = 0.0,
        optimiser: Optimizer | None = None,
        sparse: Sparse | None = None,
        share: float = 1.0,
        rival: float | None = None,
        afterwards: Callable[[float], float] = lambda _: 0.0,
    ) -> list[Record]:
        """Train, keep the best round by `validate`, and return a record of each round.

        Of many epochs only some are validated, unless `every_epoch`. The fit takes at most `share`
        of the budget. Given a `rival` score, even 0, it may stop early. `afterwards` estimates the
        seconds of the later phases from those of this one. An earlier round is kept only if it
        leads by more than the share `noise` of the score.
        """
        assert config.epochs is not None
        optimiser = optimiser or adamw(task.model, config)
        fit = _Fit(self, phase, task, config, optimiser, sparse, self.budget.seconds(share))
        state = Checkpoint(self.checkpoints / phase, task.model, optimiser, sparse, metric)
        every = 1 if every_epoch else math.ceil(config.epochs / _MOST_VALIDATED_EPOCHS)
        if state.restore():
            epoch, step = position(state.records)
            where = f"step {step} of epoch {epoch}" if step else f"epoch {epoch - 1}"
            self.progress.say(f"{_in_words(phase)}: continuing after {where}")
        fit.begin(state.records)
        with self.progress.bar(_in_words(phase)) as show, self._board() as board:
            while not finished(state.records, config, metric, goal):
                record = fit.round(state.records, show)
                due = "paused_at" in record or record["epoch"] % every == 0 or record["done"] >= 1
                if validate and due:
                    record[metric] = ranks.decide(validate())
                    if noise:
                        record["noise"] = noise * record[metric]
                    so_far = [*state.records, record]
                    if rival is not None and (reason := reason_to_stop(so_far, metric, rival)):
                        record["stopping"] = reason
                state.add(record)
                own, whole = fit.seconds_left(state.records)
                left = min(own + afterwards(whole), self.budget.left())
                self._log(phase, record, config, metric, board, left)
        state.return_to_best()
        fit.set_training(False)
        return state.records

    def _board(self) -> SummaryWriter:
        return SummaryWriter(str(self.logs), write_to_disk=ranks.leads())

    def _log(
        self,
        phase: str,
        record: Record,
        config: Optimisation,
        metric: str,
        board: SummaryWriter,
        left: float,
    ) -> None:
        line = f"{_in_words(phase)}: epoch {record['epoch']}/{config.epochs}"
        line += f", step {record['paused_at']:,}" if "paused_at" in record else ""
        line += f", loss {record['loss']:.3f}"
        board.add_scalar(f"{phase}/loss", record["loss"], record["steps"])
        if metric in record:
            line += f", validation {metric.upper()} {record[metric]:.4f}"
            tag = metric.replace("@", "_at_")
            board.add_scalar(f"{phase}/{tag}", record[metric], record["steps"])
        board.flush()
        self.progress.say(f"{line}, {record['seconds']:.0f} s, {time_left(left)}")
        if "stopping" in record:
            self.progress.say(f"{_in_words(phase)}: stopping early, since {record['stopping']}")


def _in_words(phase: str) -> str:
    """A phase's own name is stored, in checkpoints and curves."""
    model, refit, events = phase.partition("with-")
    return f"{model.rstrip('-') or 'retrieval'} refit with {events} events" if refit else phase


def adamw(model: nn.Module, config: Optimisation) -> Optimizer:
    """A model with `parameter_groups` gives each group its own multiple of the rate."""
    grouped: Any = getattr(model, "parameter_groups", lambda: [(model.parameters(), 1.0)])
    groups = [{"params": part, "lr": config.learning_rate * times} for part, times in grouped()]
    return torch.optim.AdamW(
        groups, betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
    )


class _Fit:
    """The steps of one phase."""

    def __init__(
        self,
        trainer: Trainer,
        phase: str,
        task: Task,
        config: Optimisation,
        optimiser: Optimizer,
        sparse: Sparse | None,
        allowed_seconds: float,
    ) -> None:
        self.trainer, self.phase, self.task, self.config = trainer, phase, task, config
        self.optimiser, self.sparse = optimiser, sparse
        self.peak_rates = [group["lr"] for group in optimiser.param_groups]
        self.loss = data_parallel(task.model, task.loss)
        self._epoch: tuple[int, int, Iterator[Any]] | None = None
        self._allowed, self._began, self._done_before = allowed_seconds, time.monotonic(), 0.0

    def begin(self, earlier: list[Record]) -> None:
        self._done_before = earlier[-1]["done"] if earlier else 0.0

    def seconds_left(self, records: list[Record]) -> tuple[float, float]:
        """Of this fit, and its whole length."""
        done, taken = records[-1]["done"], time.monotonic() - self._began
        pace = taken / max(done - self._done_before, 1e-9)
        left = pace * share_left(records)
        return left, taken + pace * self._done_before + left

    def set_training(self, mode: bool) -> None:
        self.task.model.train(mode)
        if self.sparse is not None:
            self.sparse.train(mode)

    def round(self, earlier: list[Record], show: Callable[[float], None]) -> Record:
        config, (epoch, step) = self.config, position(earlier)
        assert config.epochs is not None
        last = earlier[-1] if earlier else {}
        started, steps = time.perf_counter() - last.get("seconds", 0), last.get("steps", 0)
        length, batches = self._batches(epoch, step)
        self._seed(epoch, step)
        self.set_training(True)
        losses, done = [], 0.0
        for batch in islice(batches, min(config.eval_steps, length - step)):
            step, steps = step + 1, steps + 1
            # Whichever runs out first drives the schedule, so a budget still ends annealed.
            done = max((epoch - 1 + step / length) / config.epochs, self._spent(started, steps))
            done = hurried(done, earlier)
            losses.append(self._step(batch, rate(done, config)))
            show(done)
            if done >= 1:
                break
        self.set_training(False)
        mean = sum(ranks.gather(torch.stack(losses).mean().item()))
        if not math.isfinite(mean):
            raise ConfigError(f"The {self.phase} loss became {mean}. Lower its learning_rate.")
        seconds = ranks.decide(time.perf_counter() - started)
        record = {"epoch": epoch, "steps": steps, "loss": mean, "seconds": seconds, "done": done}
        return record | ({"paused_at": step} if step < length else {})

    def _batches(self, epoch: int, step: int) -> tuple[int, Iterator[Any]]:
        if self._epoch is None or self._epoch[0] != epoch:
            if hasattr(self.task, "epoch"):
                self.task.epoch = epoch
            batches: Any = self.task.batches(self.trainer.random(self.phase, epoch))
            seeks = hasattr(batches, "starting_at")
            rest = batches.starting_at(step) if seeks else islice(batches, step, None)
            self._epoch = epoch, len(batches), iter(rest)
        return self._epoch[1:]

    def _seed(self, epoch: int, step: int) -> None:
        """Dropout differs by rank, and a round draws the same whether or not it was resumed."""
        if step or ranks.rank():
            key = self.trainer.seed, zlib.crc32(self.phase.encode()), epoch, step, ranks.rank(), 1
            torch.manual_seed(int(np.random.default_rng(key).integers(2**62)))

    def _spent(self, started: float, steps: int) -> float:
        config = self.config
        spent = steps / config.max_steps if config.max_steps else 0.0
        if config.minutes:
            spent = max(spent, ranks.decide(time.perf_counter() - started) / 60 / config.minutes)
        if self._allowed < math.inf:
            used = ranks.decide(time.monotonic() - self._began) / max(self._allowed, 1e-9)
            spent = max(spent, self._done_before + (1 - self._done_before) * min(used, 1))
            self.trainer.budget.has_cut |= used >= 1
        return spent

    def _step(self, batch: Any, share: float) -> Tensor:
        for group, peak in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * share
        trainer = self.trainer
        with self._arithmetic():
            with torch.autocast(trainer.device.type, torch.bfloat16, trainer.precision == "bf16"):
                loss = self.loss(batch)
            self.optimiser.zero_grad()
            loss.backward()
        self.optimiser.step()
        if self.sparse is not None:
            self.sparse.update(batch)
        return loss.detach()

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        before = torch.get_float32_matmul_precision()
        if self.trainer.precision == "tf32":
            torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
