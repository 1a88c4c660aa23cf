"""The order of training: retrieval, the ranker on a later period, the test, then everything."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.recommender.history import Erased
from rankline_contract.recommender.settings import Settings

from ..fit.schedule import best_score
from ..fit.trainer import Sparse, Trainer
from .config import Ranker, Recipe
from .data.attributes import CODES_FILE, USER_CODES_FILE, write_fields
from .data.dataset import Dataset
from .data.popularity import popularity_table
from .data.run_events import RunLog
from .data.split import Case, Holdout
from .defaults import pipeline_settings
from .evaluation.evaluate import RETRIEVAL, case_scores, evaluate, new_item_cases, without_times
from .models.building import Blueprint, blueprints
from .models.encoder import SequenceEncoder
from .models.graphs import Eager, SequenceRankerGraph
from .models.llm_id import LlmId
from .models.starting_vectors import svd_vectors
from .models.text.items import ItemText
from .tasks.ranking import Lists, RankingTask
from .tasks.retrieval import RetrievalTask

_VALIDATION_USERS = 3_000
_TEST_USERS = 50_000
# One validation user in this many judges the ranker instead of teaching it.
_JUDGES = 5
# Catching up on held-out events takes this share of the first fit's length, and of its rate.
_CATCH_UP_LENGTH, _CATCH_UP_RATE = 0.1, 0.25


class Stages:
    encoder: Any

    def __init__(
        self, recipe: Recipe, data: Dataset, validation: Holdout, test: Holdout, trainer: Trainer
    ) -> None:
        self.recipe, self.data, self.trainer = recipe, data, trainer
        self.validation, self.test = validation, test
        self.early = data.until(validation.ends)
        self.before_test = data.until(test.ends)
        self.served = data if recipe.refit else self.before_test
        self.early_popularity = popularity_table(self.early)
        self.test_popularity = popularity_table(self.before_test)
        self.text: ItemText | None = None
        self.curves: dict[str, list[dict[str, Any]]] = {}
        self.notes: list[str] = []
        self.models: dict[str, nn.Module] = {}
        self.tested, self.test_scores = test.sample(_TEST_USERS), np.empty(0)
        self._start_models()

    def run(self) -> tuple[Eager, dict[str, Any]]:
        """Train everything. Returns the pipeline to serve and its test report."""
        self._fit_retrieval()
        if self.recipe.ranker is not None:
            self._fit_ranker(self.recipe.ranker)
        self._catch_up("with-validation", self.early, self.before_test)
        report = self._test()
        self._catch_up("with-test", self.before_test, self.served)
        return self._finished(), report

    def log(self, erased: Erased) -> RunLog:
        learned_ends = self.data.offsets[1:] if self.recipe.refit else self.test.ends
        return RunLog(self.data, learned_ends, self.tested, self.test_scores, erased)

    def saved_models(self) -> dict[str, tuple[Blueprint, nn.Module]]:
        return {stage: (self.blueprints[stage], model) for stage, model in self.models.items()}

    def write_files(self, folder: Path) -> list[str]:
        """Write what is needed to describe new items and users, and return the files' names."""
        write_fields(folder / CODES_FILE, self.data.item_attributes.fields)
        written = self.text.save(folder) if self.text else []
        if fields := self.data.user_attributes.fields:
            written.append(folder / USER_CODES_FILE)
            write_fields(written[-1], fields)
        return [CODES_FILE, *(path.relative_to(folder).as_posix() for path in written)]

    def _start_models(self) -> None:
        recipe, data, trainer = self.recipe, self.data, self.trainer
        if recipe.retrieval.model == "hllm":
            say = trainer.progress.say
            self.text = ItemText.for_training(recipe.retrieval.text, trainer.device, say)
        self.blueprints = blueprints(recipe, data, self.text.encoder.size if self.text else 0)
        self.encoder = self._build(RETRIEVE)
        self.dynamic_ids = self._dynamic_ids()
        if self.text is not None:
            self.text.describe(self.encoder, data)
        elif isinstance(self.encoder, LlmId):
            described = self.blueprints[RETRIEVE].arguments["backbone_config"]
            self.encoder.backbone.load_pretrained(recipe.retrieval.backbone, described)

    def _test(self) -> dict[str, Any]:
        self.trainer.progress.say("Testing")
        eager, cases = self._eager(self.test_popularity), self.tested.cases_in_order(self.data)
        report, self.test_scores = evaluate(eager, self.before_test, cases)
        return report

    def _finished(self) -> Eager:
        if self.text is not None:
            self.encoder.fine_tune(None)
        popularity = popularity_table(self.served) if self.recipe.refit else self.test_popularity
        return self._eager(popularity)

    def _build(self, stage: str) -> Any:
        self.trainer.random(stage)
        self.models[stage] = self.blueprints[stage].build().to(self.trainer.device)
        return self.models[stage]

    def _dynamic_ids(self, keep_rows: bool = False) -> Sparse | None:
        if self.recipe.retrieval.tables is None:
            return None
        # Only dynamic tables need Numba, which is slow to import.
        from .tasks.dynamic_ids import DynamicIds

        settings, trainer = self.recipe.retrieval.tables, self.trainer
        ids = DynamicIds(
            self.encoder, self.data.item_ids, settings, trainer.seed, trainer.cold_rows, keep_rows
        )
        self.notes += ids.notes
        return ids

    def _settings(self) -> Settings:
        inputs = {stage: self.blueprints[stage].inputs for stage in self.models}
        return pipeline_settings(self.recipe, self.early, inputs)

    def _eager(self, popularity: Arrays) -> Eager:
        ranker = self.models.get(RANK)
        return Eager(self.encoder, ranker, self._settings(), self.data.item_ids, popularity)

    def _task(self, data: Dataset) -> RetrievalTask:
        config, device = self.recipe.retrieval, self.trainer.device
        return RetrievalTask(self.encoder, data.positive(), config, self._settings(), device)

    def _fit_retrieval(self) -> None:
        task = self._task(self.early)
        config = self.recipe.retrieval
        if config.start == "svd" and isinstance(self.encoder, SequenceEncoder):
            self.encoder.start_from(svd_vectors(self.early.positive(), config.width))
        cases = self.validation.cases(self.data, _VALIDATION_USERS)

        def validate() -> float:
            return float(case_scores(self._eager(self.early_popularity), cases, RETRIEVAL).mean())

        if not cases:
            self.notes.append(
                "No history is long enough for validation, so the last epoch is kept."
            )
        self.curves[RETRIEVAL] = self.trainer.fit(
            RETRIEVAL, task, config, validate if cases else None, sparse=self.dynamic_ids
        )

    def _catch_up(self, phase: str, known: Dataset, data: Dataset) -> None:
        config = self.recipe.retrieval
        if len(data.items) == len(known.items):
            return
        shorter = {
            "epochs": max(round(self.curves[RETRIEVAL][-1]["epoch"] * _CATCH_UP_LENGTH), 1),
            "learning_rate": config.learning_rate * _CATCH_UP_RATE,
            "minutes": config.minutes and config.minutes * _CATCH_UP_LENGTH,
            "max_steps": config.max_steps and max(round(config.max_steps * _CATCH_UP_LENGTH), 1),
        }
        task = self._task(data)
        self.curves[phase] = self.trainer.fit(
            phase, task, config.model_copy(update=shorter), sparse=self.dynamic_ids
        )

    def _fit_ranker(self, config: Ranker) -> None:
        ranker = self._build(RANK)
        # With times, popularity is as of each request, and cannot hold the basket being predicted.
        untimed = self.data.times is None
        eager = self._eager(self.early_popularity if untimed else self.test_popularity)
        cases = self.validation.cases(self.data, config.max_users, seed=1)
        cut = len(cases) // _JUDGES
        judges, teachers = cases[:cut], cases[cut:]
        judged = Lists.propose(eager, judges)
        lessons = Lists.propose(eager, self._variants(teachers, eager))
        if judged is None or lessons is None or not lessons.labels.any():
            self._drop_ranker("The log has too few validation users to train a ranker")
            return

        task = RankingTask(ranker, lessons, config.batch_lists)
        if isinstance(ranker, SequenceRankerGraph):
            ranker.ranker.prepare(task.feature_sample(), self.encoder.item_vectors().detach())
        else:
            ranker.prepare(task.feature_sample(), torch.from_numpy(self.data.item_attributes.codes))
        self.curves["ranker"] = self.trainer.fit(
            "ranker", task, config, lambda: judged.ndcg(ranker)
        )
        ranked = best_score(self.curves["ranker"]) or 0.0
        retrieved = case_scores(eager, judges, RETRIEVAL).mean()
        figures = f"NDCG@10 {ranked:.4f} against {retrieved:.4f}, on {len(judges):,} users"
        if ranked > retrieved:
            self.notes.append(f"The ranker beat retrieval on validation ({figures}).")
        elif config.keep == "always":
            self.notes.append(f"The ranker is kept as asked, though it is no better ({figures}).")
        else:
            self._drop_ranker(f"The ranker did not beat retrieval on validation ({figures})")

    def _variants(self, cases: list[Case], eager: Eager) -> list[Case]:
        """Each request also as it may come in production: for new items only, or with no times."""
        new = [] if eager.pipeline.settings.exclude_seen else new_item_cases(cases, eager)
        timed = cases + new
        if self.data.times is None:
            return timed
        return timed + [without_times(case) for case in timed[::2]]

    def _drop_ranker(self, reason: str) -> None:
        del self.models[RANK]
        self.notes.append(f"{reason}, so the release keeps retrieval's order.")
