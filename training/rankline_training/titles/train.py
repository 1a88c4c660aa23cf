"""From labelled titles to a finished run."""

from __future__ import annotations

import time

import numpy as np
import torch

from ..config.base import Optimisation
from ..fit.distributed import ranks
from ..fit.distributed.samplers import strided
from ..reading.report import skipped_notes
from ..runs.life_cycle import TrainingJob, new_run
from ..runs.record import TITLES, DataFacts
from ..text.cache import default_folder
from ..text.encoder import TextEncoder
from ..text.hub import ModelFiles
from .config import TitleRecipe
from .evaluation import LIKELIHOOD, TEST_PASSES, evaluate, likelihood
from .examples import read_examples
from .run import STAGE, TitleRun, build, precision_on
from .task import TitleTask, UserTask
from .writer import Writer

_USER_SHARE, _FIT_SHARE = 0.2, 0.95
_USER_RATE = 1e-2
_TIMED_ROWS = 32


def train(job: TrainingJob, asked: TitleRecipe) -> None:
    with new_run(job, asked) as run:
        data, report = read_examples(job.source, job.columns, asked.max_length)
        parts = data.split(asked.seed)
        skipped = skipped_notes(report.skipped)
        rows = {name: len(part) for name, part in parts.items()}
        facts = DataFacts(rows=rows, skipped=report.skipped, notes=[*skipped, *report.notes])
        for line in (f"Read {len(data.items):,} labelled titles", *facts.notes):
            job.progress.say(line)

        language_model = ModelFiles.find(asked.language_model, asked.revision)
        encoder_files = ModelFiles.find(asked.encoder, asked.encoder_revision)
        device = ranks.choose_device(asked.device)
        revisions = {
            "revision": language_model.revision,
            "encoder_revision": encoder_files.revision,
        }
        recipe = asked.model_copy(update=revisions | {"device": device})
        run.settle(recipe=recipe.model_dump(mode="json"), dataset=data.fingerprint)
        trainer = run.trainer(recipe, precision_on(device, recipe))

        encoder = TextEncoder(encoder_files, recipe.title_tokens).to(device)
        trainer.random(STAGE)
        writer = Writer(language_model, recipe, data.prompt, trainer.precision)
        model = build(recipe, writer, encoder).move_to(trainer.device)
        texts = ranks.on_leader(
            lambda: encoder.vectors(data.texts, default_folder(), job.progress.say)
        )
        with torch.no_grad():
            # They are personal, so they stay out of the cache.
            profiles = strided(
                lambda own: encoder(encoder.tokens(own)).cpu().numpy(), data.profiles
            )
        vectors = texts.to(device), torch.from_numpy(np.stack(profiles)).to(device)
        material = model, data, parts["train"], *vectors, recipe
        task = TitleTask(*material)

        if job.budget.is_limited:
            job.budget.reserve += _seconds_a_row(task) * (
                rows["validation"] + TEST_PASSES * rows["test"]
            )
        if recipe.user_epochs:
            first = Optimisation(epochs=recipe.user_epochs, learning_rate=_USER_RATE)
            trainer.fit("user-model", UserTask(*material), first, share=_USER_SHARE)
        curve = trainer.fit(
            STAGE,
            task,
            recipe,
            lambda: likelihood(task, parts["validation"]),
            metric=LIKELIHOOD,
            share=_FIT_SHARE,
        )
        job.progress.say(f"Testing on {rows['test']:,} rows of held-out users")
        run.finish(
            TitleRun,
            lambda stored: stored.save(model, language_model, encoder_files),
            {STAGE: curve},
            kind=TITLES,
            data=facts,
            evaluation=evaluate(task, parts["test"], trainer.random("test")) | {"notes": []},
            settings={"prompt": data.prompt},
            models={STAGE: {"model": recipe.model, "arguments": {}}},
        )


def _seconds_a_row(task: TitleTask) -> float:
    rows, started = task.rows[:_TIMED_ROWS], time.monotonic()
    likelihood(task, rows)
    return ranks.decide(time.monotonic() - started) / len(rows)
