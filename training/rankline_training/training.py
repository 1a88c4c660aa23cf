"""From files to a finished run."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rankline_contract.errors import DataError
from rankline_contract.files import checksum, write_text
from rankline_contract.history import Erased

from .allocator import keep_freed_memory
from .dataset import Dataset, build_dataset
from .defaults import adapt
from .distributed import ranks
from .inputs import Inputs
from .progress import Progress
from .reading import Columns, Source
from .recipe import Recipe
from .report import render_report
from .retrieval import NOTHING_TO_LEARN
from .run import Run, save_run, training_facts, write_arrays
from .run_log import LOG_FILE
from .run_record import REPORT_FILE, RUN_FILE
from .split import split, split_fresh
from .stages import Stages
from .trainer import Trainer
from .warm.dataset import continue_dataset
from .warm.events import joined
from .warm.recipe import adapt_warm, continued
from .warm.stages import WarmStages
from .workplace import CHECKPOINTS, settle, training_in


@dataclass(frozen=True)
class _Plan:
    recipe: Recipe
    data: Dataset
    reading: dict[str, Any]
    split: str
    erased: Erased
    stages: Callable[[Trainer], Stages]


def train(
    source: Source,
    out: Path,
    recipe: Recipe,
    *,
    items: Source | None = None,
    users: Source | None = None,
    columns: Columns | None = None,
    resume: bool = False,
    warm_start: Path | None = None,
    erased: Erased | None = None,
    progress: Progress,
) -> None:
    """A warm start leaves out the `erased` users, besides those that its inputs name."""
    started = time.perf_counter()
    parent = None if warm_start is None else Run.open(warm_start)
    if parent is not None:
        recipe = continued(recipe, parent)
    with ranks.joined(recipe.device), training_in(out, resume), torch.random.fork_rng(devices=[]):
        inputs = Inputs.read(source, items, users, columns or Columns())
        if parent is None:
            plan = _from_scratch(inputs, recipe, progress)
        else:
            plan = _continuing(parent, inputs, recipe, erased or {}, progress)
        del inputs  # The log is in the plan now, and would take its memory twice.
        recipe, origin = plan.recipe, parent and checksum(parent.folder / RUN_FILE)
        settle(out, warm_start=origin, recipe=recipe.model_dump(), dataset=plan.data.fingerprint())
        device, logs = torch.device(recipe.device or "cpu"), out / "tensorboard"
        keep_freed_memory()
        trainer = Trainer(out / CHECKPOINTS, logs, recipe.seed, device, recipe.precision, progress)
        stages = plan.stages(trainer)
        eager, evaluation = stages.run()
        record = {
            "recipe": recipe.model_dump(),
            "data": plan.reading,
            "training": training_facts(started, device, stages.curves),
            "evaluation": {"split": plan.split, **evaluation, "notes": stages.notes},
        }

        def save() -> None:
            write_text(out / REPORT_FILE, render_report(record))
            write_arrays(out / LOG_FILE, stages.log(plan.erased).to_arrays())
            files = [LOG_FILE, *stages.write_files(out)]
            models, snapshot = stages.saved_models(), stages.served.snapshot()
            save_run(out, models, eager, snapshot, record, plan.data.item_table, files)

        ranks.on_leader(save)


def _from_scratch(inputs: Inputs, recipe: Recipe, progress: Progress) -> _Plan:
    by_content = recipe.retrieval.by_content
    data = build_dataset(inputs.log.frame, inputs.items, inputs.users, recipe.events, by_content)
    reading = inputs.describe(data, progress)
    validation, test = split(data, recipe.split)
    if not len(test.users):
        raise DataError(
            "No user has events at two different times, so there is nothing to predict or to test. "
            "Check the columns with `rankline inspect`. If the times are too coarse to order "
            "events, use --set split.method=last-item."
        )
    early = data.until(validation.ends)
    if not early.is_target.any():
        raise DataError(NOTHING_TO_LEARN)
    recipe = adapt(recipe, early)
    stages = partial(Stages, recipe, data, validation, test)
    return _Plan(recipe, data, reading, recipe.split.method, inputs.log.erased, stages)


def _continuing(
    parent: Run, inputs: Inputs, recipe: Recipe, also_erased: Erased, progress: Progress
) -> _Plan:
    earlier, erased = parent.log(), dict(also_erased)
    for user, until in (*earlier.erased.items(), *inputs.log.erased.items()):
        erased[user] = max(until, erased.get(user, until))
    frame, known = joined(earlier, inputs.log, erased)
    given, new = inputs.log.frame.height, int(frame["fresh"].sum())
    if not new:
        left_out = f" ({given - known:,} are of erased users)" if known < given else ""
        raise DataError(
            f"None of the {given:,} events is new to {parent.folder}{left_out}, so there is "
            "nothing to continue with. Check that the file is the latest, and complete."
        )
    progress.say(f"Read {given:,} events, of which {parent.folder} already has {known:,}")
    tables = inputs.items, inputs.users
    data = continue_dataset(
        parent, earlier.data, frame, *tables, erased, recipe.retrieval.by_content
    )
    reading = inputs.describe(data, progress, f"Continuing with {new:,} new of")
    reading["warm_start"] = {"run": str(parent.folder.resolve()), "events": given, "new": new}
    lessons, test = split_fresh(data, recipe.split)
    if not data.until(lessons.ends).is_target.any():
        raise DataError(NOTHING_TO_LEARN)
    recipe = adapt_warm(recipe, data)
    stages = partial(WarmStages, parent, recipe, data, lessons, test)
    return _Plan(recipe, data, reading, "newest events", erased, stages)
