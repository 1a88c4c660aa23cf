"""From labelled rows to a finished run."""

from __future__ import annotations

import shutil
import uuid
from functools import partial

from rankline_contract.base.files import write_json
from rankline_contract.base.tensor_calls import SCORE
from rankline_contract.clicks.items import ITEMS_FOLDER
from rankline_contract.clicks.scoring import VOCABULARY_FILE
from rankline_contract.clicks.users import read_users
from rankline_contract.manifest.release import CLICK
from rankline_releases.files.runs import ENCODED_ROWS, SAMPLE_FILE, USERS_FILE

from ..fit.checkpoint import copy_weights, write_arrays, write_tensors
from ..fit.distributed import ranks
from ..reading.logs.remembered import Earlier
from ..reading.report import skipped_notes
from ..runs.life_cycle import TrainingJob, new_run
from ..runs.record import DataFacts, WarmStart
from . import warm_start
from .building import adapt, table_config
from .config import ClickRecipe
from .data import LabelledData, open_rows, reopen_rows
from .data.side_files import SideSources
from .run import TABLES_FOLDER, ClickRun
from .stages import ClickStages

# A delta can build on a release of any of this many earlier runs.
_ANCESTORS = 30


def train(job: TrainingJob, asked: ClickRecipe, parent: ClickRun | None) -> None:
    if asked.table == "dynamic":
        table_config(asked)  # A mistake there should not wait for the file to be read.
    if parent is not None:
        warm_start.check(parent, asked)
    ancestors = [parent.record.id, *parent.record.ancestors][:_ANCESTORS] if parent else []
    with new_run(job, asked) as run:
        run.settle(recipe=asked.model_dump(mode="json"), warm_start=parent and parent.record.id)
        data, facts = _read(job, asked, parent)
        recipe = adapt(asked, data.train)
        # The automatic size depends on the device, and a checkpoint's position counts batches.
        run.settle(dataset=data.fingerprint, batch_size=recipe.batch_size)
        if parent is not None:
            features = warm_start.features(parent, recipe.features)
            recipe = recipe.model_copy(update={"features": features})
        stages = ClickStages(recipe, data, parent, run.trainer(recipe, recipe.precision))
        evaluation = stages.run()
        ranks.on_leader(lambda: shutil.rmtree(job.out / TABLES_FOLDER, ignore_errors=True))
        stages.tables.save(job.out / TABLES_FOLDER)
        facts.table_rows = stages.table_rows()
        run.finish(
            ClickRun,
            partial(_write, stages),
            stages.curves,
            kind=CLICK,
            id=uuid.uuid4().hex,
            ancestors=ancestors,
            asked=asked.model_dump(mode="json", exclude_unset=True),
            data=facts,
            evaluation=evaluation | {"notes": stages.notes},
            settings={"schema": data.schema.to_json()},
            models={SCORE: stages.model.arguments},
        )


def _read(
    job: TrainingJob, recipe: ClickRecipe, parent: ClickRun | None
) -> tuple[LabelledData, DataFacts]:
    folder, before = job.out / ENCODED_ROWS, parent.record.data if parent else DataFacts()

    def encode() -> None:
        choices = recipe.features, recipe.holdout, recipe.seed
        columns = warm_start.columns(parent, job.columns) if parent else job.columns
        schema = warm_start.schema(parent, recipe.features) if parent else None
        earlier = Earlier(before.reading or {})
        sides = SideSources(job.users, job.items, parent.folder if parent else None)
        open_rows(
            job.source,
            columns,
            *choices,
            folder,
            schema,
            job.progress,
            earlier,
            before.tails,
            recipe.labels,
            sides,
        )

    ranks.on_leader(encode)
    data = reopen_rows(folder)
    skipped = skipped_notes(data.skipped)
    facts = DataFacts(
        rows={part: len(getattr(data, part)) for part in ("train", "validation", "test")},
        columns=data.columns,
        reading=data.reading,
        skipped=data.skipped,
        notes=[*skipped, *data.notes],
        tails=[tail for tail in (data.tail, *before.tails) if tail is not None][:_ANCESTORS],
    )
    if parent is not None:
        rows = sum(facts.rows.values())
        facts.warm_start = WarmStart(run=str(parent.folder.resolve()), events=rows, new=rows)
    job.progress.say(
        f"Read {sum(facts.rows.values()):,} labelled rows with {len(data.schema.numeric)} "
        f"numeric and {len(data.schema.categorical)} categorical features"
    )
    for note in facts.notes:
        job.progress.say(note)
    return data, facts


def _write(stages: ClickStages, run: ClickRun) -> list[str]:
    write_tensors(run.weights_file(SCORE), copy_weights(stages.model))
    # The sample and the user rows have no checksum, so that an erasure can rewrite them.
    write_json(run.folder / SAMPLE_FILE, stages.data.sample, private=True)
    files = [run.weights_file(SCORE), *sorted(p for p in run.tables.rglob("*") if p.is_file())]
    encoded = run.folder / ENCODED_ROWS
    if (encoded / USERS_FILE).exists():
        write_arrays(run.folder / USERS_FILE, read_users(encoded / USERS_FILE))
    if (encoded / ITEMS_FOLDER).exists():
        shutil.copytree(encoded / ITEMS_FOLDER, run.folder / ITEMS_FOLDER, dirs_exist_ok=True)
        files += sorted((run.folder / ITEMS_FOLDER).iterdir())
    if stages.vocabulary is not None:
        files.append(run.folder / VOCABULARY_FILE)
        write_arrays(files[-1], stages.vocabulary.arrays)
    return [path.relative_to(run.folder).as_posix() for path in files]
