"""From labelled rows to a finished run."""

from __future__ import annotations

import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import torch

from rankline_contract.base.files import write_json, write_text
from rankline_contract.clicks.scoring import VOCABULARY_FILE
from rankline_contract.manifest.release import CLICK
from rankline_releases.files.runs import REPORT_FILE, SAMPLE_FILE

from ..fit.allocator import keep_freed_memory
from ..fit.checkpoint import copy_weights, write_tensors
from ..fit.distributed import ranks
from ..fit.progress import Progress
from ..fit.trainer import Trainer
from ..reading import Columns, Source
from ..reading.logs.remembered import Earlier
from ..recommender.run import finish_run, training_facts, write_arrays
from ..runs.folder import CHECKPOINTS, ENCODED_ROWS, settle, training_in
from . import warm_start as continuing
from .config import ClickRecipe
from .data import LabelledData, open_rows, reopen_rows
from .evaluation.report import render_click_report
from .models.building import adapt, table_config
from .run import MODEL_FILE, TABLES_FOLDER, ClickRun
from .stages import ClickStages

# A delta can build on a release of any of this many earlier runs.
_ANCESTORS = 30


def train(
    source: Source,
    out: Path,
    asked: ClickRecipe,
    *,
    columns: Columns,
    warm_start: Path | None,
    resume: bool,
    progress: Progress,
) -> None:
    started = time.perf_counter()
    parent = None if warm_start is None else ClickRun.open(warm_start)
    if asked.table == "dynamic":
        table_config(asked)  # A mistake there should not wait for the file to be read.
    if parent is not None:
        continuing.check(parent, asked)
        columns = continuing.columns(parent, columns)
    with ranks.joined(asked.device), training_in(out, resume), torch.random.fork_rng(devices=[]):
        settle(out, recipe=asked.model_dump(), warm_start=parent and parent.id)
        data = _open(source, columns, asked, parent, out / ENCODED_ROWS, progress)
        recipe = adapt(asked, data.train)
        # The automatic size depends on the device, and a checkpoint's position counts batches.
        settle(out, dataset=data.fingerprint, batch_size=recipe.batch_size)
        if parent is not None:
            features = continuing.features(parent, recipe.features)
            recipe = recipe.model_copy(update={"features": features})
        device, logs = torch.device(recipe.device or "cpu"), out / "tensorboard"
        keep_freed_memory()
        trainer = Trainer(out / CHECKPOINTS, logs, recipe.seed, device, recipe.precision, progress)
        stages = ClickStages(recipe, data, parent, trainer)
        evaluation = stages.run()
        ranks.on_leader(lambda: shutil.rmtree(out / TABLES_FOLDER, ignore_errors=True))
        stages.tables.save(out / TABLES_FOLDER)
        tails = [tail for tail in (data.tail, *_tails(parent)) if tail is not None][:_ANCESTORS]
        record = {
            "kind": CLICK,
            "id": uuid.uuid4().hex,
            "ancestors": [parent.id, *parent.record["ancestors"]][:_ANCESTORS] if parent else [],
            "recipe": recipe.model_dump(mode="json"),
            "asked": asked.model_dump(mode="json", exclude_unset=True),
            "data": _describe(data) | {"table_rows": stages.table_rows(), "tails": tails},
            "training": training_facts(started, device, stages.curves),
            "evaluation": evaluation | {"notes": stages.notes},
            "settings": {"schema": data.schema.to_json()},
            "models": {"score": stages.arguments},
        }
        ranks.gather(None)
        ranks.on_leader(lambda: _save(out, stages, record))


def _tails(run: ClickRun | None) -> list[int]:
    return run.record["data"].get("tails", []) if run else []


def _open(
    source: Source,
    columns: Columns,
    recipe: ClickRecipe,
    parent: ClickRun | None,
    folder: Path,
    progress: Progress,
) -> LabelledData:
    def encode() -> None:
        choices = recipe.features, recipe.holdout, recipe.seed
        schema = continuing.schema(parent, recipe.features) if parent else None
        earlier = Earlier((parent and parent.record["data"].get("reading")) or {})
        open_rows(source, columns, *choices, folder, schema, progress, earlier, _tails(parent))

    ranks.on_leader(encode)
    data = reopen_rows(folder)
    facts = _describe(data)
    progress.say(
        f"Read {sum(facts['rows'].values()):,} labelled rows with {len(data.schema.numeric)} "
        f"numeric and {len(data.schema.categorical)} categorical features"
    )
    for note in facts["notes"]:
        progress.say(note)
    return data


def _describe(data: LabelledData) -> dict[str, Any]:
    skipped = [f"Skipped {count:,} rows: {reason}." for reason, count in data.skipped.items()]
    return {
        "rows": {part: len(getattr(data, part)) for part in ("train", "validation", "test")},
        "columns": data.columns,
        "reading": data.reading,
        "skipped": data.skipped,
        "notes": [*skipped, *data.notes],
    }


def _save(out: Path, stages: ClickStages, record: dict[str, Any]) -> None:
    write_tensors(out / MODEL_FILE, copy_weights(stages.model))
    # The sample has no checksum, so that personal data in it can be erased.
    write_json(out / SAMPLE_FILE, stages.data.sample, private=True)
    write_text(out / REPORT_FILE, render_click_report(record))
    tables = sorted(path for path in (out / TABLES_FOLDER).rglob("*") if path.is_file())
    fixed = [MODEL_FILE, *(path.relative_to(out).as_posix() for path in tables)]
    if stages.vocabulary is not None:
        write_arrays(out / VOCABULARY_FILE, stages.vocabulary.arrays)
        fixed.append(VOCABULARY_FILE)
    finish_run(out, record, fixed)
