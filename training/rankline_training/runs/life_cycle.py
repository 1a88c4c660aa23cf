"""A run of either kind, from an empty folder to a finished one. Rank 0 holds the folder."""

from __future__ import annotations

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import ValidationError

from rankline_contract.base.files import (
    make_private_folder,
    read_versioned_json,
    sync,
    write_json,
    write_text,
)
from rankline_contract.errors import ConfigError, StorageError
from rankline_kernels import implementation, take_choices
from rankline_releases.files.runs import (
    CHECKPOINTS,
    ENCODED_ROWS,
    LOCK_FILE,
    REPORT_FILE,
    RUN_FILE,
    UNFINISHED_FILE,
)

from ..fit.allocator import keep_freed_memory
from ..fit.budget import Budget
from ..fit.distributed import ranks
from ..fit.memory import fitting_in_memory
from ..fit.progress import Progress
from ..fit.trainer import Trainer
from ..reading import Columns, Source
from .artifacts import check_parity, write_artifact
from .record import FORMAT_VERSION, RunRecord, TrainingFacts
from .stored import StoredRun

_LOGS = "tensorboard"
# An erasure takes the lock of an unfinished run for a moment.
_LOCK_SECONDS = 1
# A network file system may take this long to show a new file.
_SHARING_SECONDS = 60


@dataclass(frozen=True)
class TrainingJob:
    """What the user asked of `train`, apart from the recipe and the earlier run."""

    source: Source
    out: Path
    items: Source | None
    users: Source | None
    columns: Columns
    resume: bool
    progress: Progress
    budget: Budget


@contextmanager
def new_run(job: TrainingJob, recipe: Any) -> Iterator[UnfinishedRun]:
    """Hold the folder for one training. A job that torchrun has restarted always resumes."""
    with (
        fitting_in_memory(recipe.memory_needs()),
        ranks.joined(recipe.device),
        ExitStack() as held,
        torch.random.fork_rng(devices=[]),
    ):
        run, resume = UnfinishedRun(job, recipe), ranks.restarted() or job.resume
        ranks.on_leader(lambda: _claim(job.out, resume, held))
        require_shared(job.out / UNFINISHED_FILE)
        yield run


class UnfinishedRun:
    """Its steps come in order: `settle`, `trainer`, `finish`."""

    def __init__(self, job: TrainingJob, recipe: Any) -> None:
        self.folder, self.progress, self.recipe = job.out, job.progress, recipe
        self.budget = job.budget
        self.began, self.started = time.time(), time.perf_counter()

    def settle(self, **identity: Any) -> None:
        """Record what the run is of. A resumed run must give the same."""
        for key, value in identity.items():
            if any(other != value for other in ranks.gather(value)):
                raise ConfigError(
                    f"The ranks differ in their {key.replace('_', ' ')}. Give every machine the "
                    "same command and the same files."
                )
        ranks.on_leader(lambda: self._compare(json.loads(json.dumps(identity))))

    def trainer(self, recipe: Any, precision: str) -> Trainer:
        """`recipe` is the one to record, with nothing left to the data."""
        self.recipe, self.device, self.precision = recipe, torch.device(recipe.device), precision
        keep_freed_memory()
        take_choices()
        folders = self.folder / CHECKPOINTS, self.folder / _LOGS
        return Trainer(*folders, recipe.seed, self.device, precision, self.progress, self.budget)

    def finish(
        self,
        stored_as: type[StoredRun],
        write: Callable[[Any], list[str]],
        curves: dict[str, Any],
        **parts: Any,
    ) -> None:
        """`parts` are the record's. `write` saves the run's files, and names those to checksum."""
        training = TrainingFacts(
            began=self.began,
            seconds=time.perf_counter() - self.started,
            kernels=implementation(self.device),
            operations=take_choices(),
            precision=self.precision,
            ranks=ranks.count(),
            threads=torch.get_num_threads(),
            versions={"rankline": version("rankline"), "torch": torch.__version__},
            curves=curves,
        )
        if note := self.budget.note():
            parts["evaluation"]["notes"].append(note)
            self.progress.say(note)
        recipe = self.recipe.model_dump(mode="json")
        record = RunRecord(recipe=recipe, training=training, checksums={}, **parts)
        run = stored_as(self.folder, record, self.recipe.model_names())

        def save() -> None:
            files = [*write(run), *self._store_graphs(run)]
            write_text(self.folder / REPORT_FILE, run.report())
            run.seal(files)

        ranks.gather(None)
        ranks.on_leader(save)

    def _compare(self, given: dict[str, Any]) -> None:
        marker = self.folder / UNFINISHED_FILE
        stored = read_versioned_json(marker, FORMAT_VERSION)
        if _has_learned(self.folder):
            # Read again, it has today's keys, and says so if it needs a class that was not named.
            with suppress(KeyError, ValidationError):
                begun = self.recipe.of(stored["recipe"], self.recipe.model_names())
                stored["recipe"] = begun.model_dump(mode="json")
            if key := next((key for key in given if stored.get(key) != given[key]), None):
                raise ConfigError(
                    f"The run in {self.folder} began with a different {key.replace('_', ' ')}, so "
                    "it cannot continue. Repeat the first command with --resume, or choose another "
                    "--out."
                )
        write_json(marker, stored | given)

    def _store_graphs(self, run: StoredRun) -> list[str]:
        """Trace the user's own models, so that exporting them imports nothing."""
        files = []
        for stage, role, graph, calls in run.graphs() if run.own_models else ():
            if stage not in run.own_models:
                continue
            path = run.graph_file(stage)
            try:
                # Weights of over 2 GB go to further files, which stay behind and fail the check.
                with tempfile.TemporaryDirectory(dir=self.folder / CHECKPOINTS) as scratch:
                    write_artifact(graph, role, calls[0], Path(scratch, path.name))
                    Path(scratch, path.name).replace(path)
                check_parity(role, path, calls)
            except Exception as error:  # No fault of the exporter may cost a finished training.
                path.unlink(missing_ok=True)
                name, cause = (
                    run.own_models[stage],
                    " ".join(str(error).split()).split(". ")[0][:300],
                )
                note = (
                    f"Warning: {name} could not be stored as ONNX ({cause}). Exporting it takes "
                    f"--model {name}, and may work with --format torchscript."
                )
                run.record.evaluation["notes"].append(note)
                self.progress.say(note)
            else:
                sync(path)
                files.append(path.name)
        return files


def _claim(folder: Path, resume: bool, held: ExitStack) -> None:
    _check_destination(folder, resume)
    is_new = not folder.exists()
    try:
        make_private_folder(folder / CHECKPOINTS)
        held.enter_context(FileLock(folder / LOCK_FILE).acquire(timeout=_LOCK_SECONDS))
        if not (folder / UNFINISHED_FILE).exists():
            write_json(folder / UNFINISHED_FILE, {"format_version": FORMAT_VERSION})
    except Timeout:
        raise ConfigError(f"Another process is training in {folder}.") from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    held.callback(_tidy, folder, is_new)


def _check_destination(folder: Path, resume: bool) -> None:
    if (folder / RUN_FILE).exists():
        raise ConfigError(f"{folder} holds a finished run. Choose another --out, or remove it.")
    if (folder / UNFINISHED_FILE).exists():
        if not resume:
            raise ConfigError(
                f"{folder} holds an unfinished run. Continue it with --resume, or remove it."
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not an empty folder. Choose another --out.")


def require_shared(path: Path) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not (seen := path.exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    if not all(found := ranks.gather(seen)):
        raise ConfigError(
            f"Rank {found.index(False)} cannot see {path.parent}. Put --out on a file system that "
            "all the machines share."
        )


def _has_learned(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("*.safetensors"))


def _tidy(folder: Path, is_new: bool) -> None:
    finished = (folder / RUN_FILE).exists()
    if not finished and _has_learned(folder):
        return
    # If nothing was learned, the corrected command should find the place free.
    for name in (CHECKPOINTS, ENCODED_ROWS, *(() if finished else (_LOGS,))):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in (UNFINISHED_FILE, LOCK_FILE):
        (folder / name).unlink(missing_ok=True)
    if is_new and not any(folder.iterdir()):
        folder.rmdir()
