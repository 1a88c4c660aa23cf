"""From files to a finished run."""

from __future__ import annotations

import time
from pathlib import Path

import torch

from rankline_contract.base.files import checksum, write_text
from rankline_contract.recommender.history import Erased
from rankline_releases.files.runs import CHECKPOINTS, LOG_FILE, REPORT_FILE, RUN_FILE

from ..fit.allocator import keep_freed_memory
from ..fit.distributed import ranks
from ..fit.progress import Progress
from ..fit.trainer import Trainer
from ..reading import Columns, Source
from ..runs.folder import settle, training_in
from . import plans
from .config import Recipe
from .data.inputs import Inputs
from .evaluation.report import render_report
from .run import Run, save_run, training_facts, write_arrays
from .warm.reading import earlier_reading
from .warm.recipe import continued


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
    afresh: bool = False,
    erased: Erased | None = None,
    progress: Progress,
) -> None:
    """A warm start leaves out the `erased` users, besides those that its inputs name."""
    started = time.perf_counter()
    parent = None if warm_start is None else Run.open(warm_start)
    if parent is not None and not afresh:
        recipe = continued(recipe, parent)
    with ranks.joined(recipe.device), training_in(out, resume), torch.random.fork_rng(devices=[]):
        inputs = Inputs.read(source, items, users, columns or Columns(), earlier_reading(parent))
        if parent is None:
            plan = plans.from_scratch(inputs, recipe, progress)
        else:
            following = plans.afresh if afresh else plans.continuing
            plan = following(parent, inputs, recipe, erased or {}, progress)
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
