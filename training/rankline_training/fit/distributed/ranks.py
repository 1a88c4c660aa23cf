"""This process's place among the ranks. Alone, it is rank 0 of 1 and nothing is sent."""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from rankline_contract.errors import ConfigError, RanklineError

from . import liveness

Value = TypeVar("Value")

_WHILE_ALIVE = timedelta(days=20)
# Holds the process id of `--nproc`, in the ranks that it starts.
LAUNCHER_VARIABLE = "RANKLINE_LAUNCHER"

# The group for long waits, within `joined`. It is gloo's, since NCCL would keep the GPUs spinning.
_waiting_room: list[Any] = []


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def leads() -> bool:
    return rank() == 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    _wait_for_all()
    distributed.all_gather_object(values, value)
    return values


def decide(value: Value) -> Value:
    """Rank 0's value, so that all take the same turn."""
    values = [value]
    if count() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def on_leader(work: Callable[[], Value]) -> Value:
    """Do `work` on rank 0 while the others wait. All get its result, or all raise its error."""
    if count() == 1:
        return work()
    outcome: Any = None
    if leads():
        try:
            outcome = work()
        except RanklineError as error:
            outcome = error
    _wait_for_all()
    outcome = decide(outcome)
    if isinstance(outcome, RanklineError):
        raise outcome
    return outcome


def restarted() -> bool:
    """Whether torchrun has started this job again. Only the agent that saw the failure knows."""
    return any(gather(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"))


def choose_device(asked: str | None, precision: str = "fp32") -> str:
    device = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"PyTorch finds no GPU for device={device}. Use --set device=cpu.")
    if precision == "tf32" and device == "cpu":
        raise ConfigError("precision=tf32 needs a GPU. Use fp32 or bf16 on a CPU.")
    return device


@contextmanager
def joined(asked_device: str | None) -> Iterator[None]:
    """Join the job that torchrun started, if it started this process."""
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ or distributed.is_initialized():
        yield
        return
    if launcher := os.environ.get(LAUNCHER_VARIABLE):
        threading.Thread(target=_end_with, args=(int(launcher),), daemon=True).start()
    device = choose_device(asked_device)
    if device != "cpu":
        _take_gpu(device)
    limit = liveness.timeout()
    with liveness.explaining_losses():
        store, place, size = next(distributed.rendezvous("env://", timeout=limit))
        # The agent's store outlives a restart, and would hand out the dead ranks' addresses.
        store = distributed.PrefixStore(f"rankline/{_attempt(store, place, size)}", store)
        backend = "gloo" if device == "cpu" else "nccl"
        distributed.init_process_group(
            backend, store=store, rank=place, world_size=size, timeout=limit
        )
    try:
        with liveness.heartbeat(store, place, size), liveness.explaining_losses():
            _waiting_room.append(distributed.new_group(backend="gloo", timeout=limit))
            yield
    finally:
        _waiting_room.clear()
        distributed.destroy_process_group()


def _wait_for_all() -> None:
    """Ranks may work alone for hours. The heartbeat ends this wait if one of them is lost."""
    for group in _waiting_room:
        options = distributed.BarrierOptions()
        options.timeout = _WHILE_ALIVE
        group.barrier(options).wait()


def _end_with(launcher: int) -> None:
    """Ranks have sessions of their own, and would go on holding the run after a SIGKILL."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def _attempt(store: Any, place: int, size: int) -> str:
    """A name that the ranks of this start agree on. Agents count their restarts separately."""
    name = uuid.uuid4().hex
    if place:
        store.set(f"rankline/hello/{place}", name)
        name = store.get(f"rankline/welcome/{name}").decode()
        store.add(f"rankline/joined/{name}", 1)
    while not place and store.add(f"rankline/joined/{name}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"rankline/welcome/{store.get(f'rankline/hello/{other}').decode()}", name)
        time.sleep(0.01)
    return name


def _take_gpu(device: str) -> None:
    local = int(os.environ.get("LOCAL_RANK", "0"))
    if device != "cuda" or local >= torch.cuda.device_count():
        raise ConfigError(
            f"Each rank needs a GPU of its own, and this machine has {torch.cuda.device_count()}. "
            "Use device=cuda with no more ranks than that, or --set device=cpu."
        )
    torch.cuda.set_device(local)
