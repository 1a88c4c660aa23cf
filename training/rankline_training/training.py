"""From files to a finished run."""

from __future__ import annotations

import time
from pathlib import Path

import torch

from rankline_contract.errors import DataError
from rankline_contract.files import write_text

from .allocator import keep_freed_memory
from .dataset import Dataset, build_dataset
from .defaults import adapt
from .distributed import ranks
from .progress import Progress
from .reading import Columns, Source, read_attributes, read_events
from .recipe import Recipe
from .report import render_report
from .retrieval import NOTHING_TO_LEARN
from .run import save_run, training_facts
from .run_record import REPORT_FILE
from .split import Holdout, split
from .stages import Stages
from .trainer import Trainer
from .workplace import CHECKPOINTS, settle, training_in


def read_dataset(
    source: Source,
    items: Source | None,
    users: Source | None,
    columns: Columns,
    recipe: Recipe,
    progress: Progress,
) -> tuple[Dataset, dict[str, object]]:
    """The dataset, and what a run records of how it was read."""
    log = read_events(source, columns)
    item_table = None if items is None else read_attributes(items, "item", log.columns.get("item"))
    user_table = None if users is None else read_attributes(users, "user", log.columns.get("user"))
    by_content = recipe.retrieval.by_content
    data = build_dataset(log.frame, item_table, user_table, recipe.events, by_content)
    counts = {"events": len(data.items), "users": len(data.user_ids), "items": len(data.item_ids)}
    progress.say("Read " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    notes = [f"Skipped {count:,} rows: {reason}." for reason, count in log.skipped.items()]
    notes += [note for table in (log, item_table, user_table) if table for note in table.notes]
    for note in notes:
        progress.say(note)
    return data, {**counts, "columns": log.columns, "skipped": log.skipped, "notes": notes}


def train(
    source: Source,
    out: Path,
    recipe: Recipe,
    *,
    items: Source | None = None,
    users: Source | None = None,
    columns: Columns | None = None,
    resume: bool = False,
    progress: Progress,
) -> None:
    started = time.perf_counter()
    with ranks.joined(recipe.device), training_in(out, resume), torch.random.fork_rng(devices=[]):
        data, reading = read_dataset(source, items, users, columns or Columns(), recipe, progress)
        validation, test, early = _split(data, recipe)
        recipe = adapt(recipe, early)
        settle(out, recipe=recipe.model_dump(), dataset=data.fingerprint())
        device, logs = torch.device(recipe.device or "cpu"), out / "tensorboard"
        keep_freed_memory()
        trainer = Trainer(out / CHECKPOINTS, logs, recipe.seed, device, recipe.precision, progress)
        stages = Stages(recipe, data, validation, test, trainer)
        eager, evaluation = stages.run()
        record = {
            "recipe": recipe.model_dump(),
            "data": reading,
            "training": training_facts(started, device, stages.curves),
            "evaluation": {"split": recipe.split.method, **evaluation, "notes": stages.notes},
        }

        def save() -> None:
            write_text(out / REPORT_FILE, render_report(record))
            files = stages.write_files(out)
            models, snapshot = stages.saved_models(), stages.served.snapshot()
            save_run(out, models, eager, snapshot, record, data.item_table, files)

        ranks.on_leader(save)


def _split(data: Dataset, recipe: Recipe) -> tuple[Holdout, Holdout, Dataset]:
    """The two held-out parts, and the events before both."""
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
    return validation, test, early
