"""The order of training: retrieval, the ranker on a later period, the test, then everything."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.recommender.features import FEATURES
from rankline_contract.recommender.history import Erased
from rankline_contract.recommender.settings import Settings
from rankline_releases.files.runs import LOG_FILE

from ..fit.checkpoint import write_arrays
from ..fit.schedule import best_score
from ..fit.trainer import Trainer
from .config import Ranking, Recipe
from .data.attributes import CODES_FILE, USER_CODES_FILE, write_fields
from .data.dataset import Dataset
from .data.popularity import popularity_table
from .data.run_events import RunLog
from .data.split import Case, HeldOutEvents
from .defaults import pipeline_settings
from .evaluation.evaluate import RETRIEVAL, case_scores, evaluate, new_item_cases, without_times
from .models.graphs import EagerEngine
from .tasks.ranking import CandidateLists, RankingTask
from .tasks.retrieval import RetrievalTask

_VALIDATION_USERS = 3_000
_TEST_USERS = 50_000
# One validation user in this many is kept from the ranker's training set, to validate it.
_RANKER_FOLDS = 5
# A refit on held-out events takes this share of the first fit's length, and of its rate.
_REFIT_LENGTH, _REFIT_RATE = 0.1, 0.25


class Stages:
    def __init__(
        self,
        recipe: Recipe,
        data: Dataset,
        validation: HeldOutEvents,
        test: HeldOutEvents,
        trainer: Trainer,
    ) -> None:
        self.recipe, self.data, self.trainer = recipe, data, trainer
        self.validation, self.test = validation, test
        self.early = data.until(validation.ends)
        self.before_test = data.until(test.ends)
        self.served = data if recipe.refit else self.before_test
        self.early_popularity = popularity_table(self.early)
        self.test_popularity = popularity_table(self.before_test)
        self.configs: dict[str, Any] = {RETRIEVE: recipe.retrieval, RANK: recipe.ranker}
        self.curves: dict[str, list[dict[str, Any]]] = {}
        self.notes: list[str] = []
        self.models: dict[str, Any] = {}
        self.tested, self.test_scores = test.sample(_TEST_USERS), np.empty(0)
        self._start_models()
        self.encoder = self.models[RETRIEVE]
        self.sparse = self.encoder.sparse_tables(recipe.retrieval, data, trainer)
        self.notes += self.sparse.notes if self.sparse else []

    def run(self) -> tuple[EagerEngine, dict[str, Any]]:
        """Train everything. Returns the pipeline to serve and its test report."""
        self._fit_retrieval()
        if self.recipe.ranker is not None:
            self._fit_ranker(self.recipe.ranker)
        self._refit("with-validation", self.early, self.before_test)
        report = self._test()
        self._refit("with-test", self.before_test, self.served)
        return self._finished(), report

    def write_files(self, folder: Path, erased: Erased) -> list[str]:
        """Write what warm starts, the gate and new items need, and return the files' names."""
        learned_ends = self.data.offsets[1:] if self.recipe.refit else self.test.ends
        log = RunLog(self.data, learned_ends, self.tested, self.test_scores, erased)
        write_arrays(folder / LOG_FILE, log.to_arrays())
        write_fields(folder / CODES_FILE, self.data.item_attributes.fields)
        own = self.encoder.write_files(folder)
        files = [LOG_FILE, CODES_FILE, *(path.relative_to(folder).as_posix() for path in own)]
        if fields := self.data.user_attributes.fields:
            write_fields(folder / USER_CODES_FILE, fields)
            files.append(USER_CODES_FILE)
        return files

    def _start_models(self) -> None:
        config, build = self.recipe.retrieval, partial(self._build, RETRIEVE)
        if self.recipe.ranker is not None:
            # A mistake in its constructor should not wait for retrieval to be trained.
            self.recipe.ranker.model_class.taken_from(self._offered(RANK))
        config.model_class.untrained(config, self.data, self.trainer, build)

    def _build(self, stage: str, **more: Any) -> Any:
        self.trainer.random(stage)
        model = self.configs[stage].model_class.build(self._offered(stage) | more)
        self.models[stage] = model.to(self.trainer.device)
        return model

    def _offered(self, stage: str) -> dict[str, Any]:
        """What a model's constructor may name."""
        data, retrieval = self.data, self.recipe.retrieval
        return {
            "items": len(data.item_ids),
            "features": len(FEATURES),
            "max_length": retrieval.max_length,
            "vector_size": retrieval.width,
            "timed": retrieval.time_bias and data.times is not None,
            "event_types": len(data.event_types.names) if data.event_types else 0,
            "item_attributes": data.item_attributes.columns,
            "item_codes": data.item_attributes.size,
            "user_attributes": data.user_attributes.columns,
            "user_codes": data.user_attributes.size,
        } | self.configs[stage].arguments()

    def _test(self) -> dict[str, Any]:
        self.trainer.progress.say("Testing")
        eager, cases = self._eager(self.test_popularity), self.tested.cases_in_order(self.data)
        report, self.test_scores = evaluate(eager, self.before_test, cases)
        return report

    def _finished(self) -> EagerEngine:
        self.encoder.finish()
        popularity = popularity_table(self.served) if self.recipe.refit else self.test_popularity
        return self._eager(popularity)

    def _settings(self) -> Settings:
        inputs = {stage: list(model.inputs) for stage, model in self.models.items()}
        return pipeline_settings(self.recipe, self.early, inputs)

    def _eager(self, popularity: Arrays) -> EagerEngine:
        return EagerEngine(self.models, self._settings(), self.data.item_ids, popularity)

    def _task(self, data: Dataset) -> RetrievalTask:
        config, device = self.recipe.retrieval, self.trainer.device
        return RetrievalTask(self.encoder, data.positive(), config, self._settings(), device)

    def _fit_retrieval(self) -> None:
        task = self._task(self.early)
        config = self.recipe.retrieval
        self.encoder.head_start(config, task.data)
        cases = self.validation.cases(self.data, _VALIDATION_USERS)

        def validate() -> float:
            return float(case_scores(self._eager(self.early_popularity), cases, RETRIEVAL).mean())

        if not cases:
            self.notes.append(
                "No history is long enough for validation, so the last epoch is kept."
            )
        self.curves[RETRIEVAL] = self.trainer.fit(
            RETRIEVAL, task, config, validate if cases else None, sparse=self.sparse
        )

    def _refit(self, phase: str, known: Dataset, data: Dataset) -> None:
        config = self.recipe.retrieval
        if len(data.items) == len(known.items):
            return
        shorter = {
            "epochs": max(round(self.curves[RETRIEVAL][-1]["epoch"] * _REFIT_LENGTH), 1),
            "learning_rate": config.learning_rate * _REFIT_RATE,
            "minutes": config.minutes and config.minutes * _REFIT_LENGTH,
            "max_steps": config.max_steps and max(round(config.max_steps * _REFIT_LENGTH), 1),
        }
        task = self._task(data)
        self.curves[phase] = self.trainer.fit(
            phase, task, config.model_copy(update=shorter), sparse=self.sparse
        )

    def _fit_ranker(self, config: Ranking) -> None:
        ranker = self._build(RANK)
        # With times, popularity is as of each request, and cannot hold the basket being predicted.
        untimed = self.data.times is None
        eager = self._eager(self.early_popularity if untimed else self.test_popularity)
        cases = self.validation.cases(self.data, config.max_users, seed=1)
        cut = len(cases) // _RANKER_FOLDS
        kept_back = cases[:cut]
        validation = CandidateLists.propose(eager, kept_back)
        task = self._ranking_task(eager, cases[cut:])
        if validation is None or task is None:
            self._drop_ranker("The log has too few validation users to train a ranker")
            return

        codes = torch.from_numpy(self.data.item_attributes.codes).to(self.trainer.device)
        with torch.no_grad():
            ranker.prepare(task.feature_sample(), codes)
            ranker.take_vectors(self.encoder.item_vectors())
        self.curves["ranker"] = self.trainer.fit(
            "ranker", task, config, lambda: validation.ndcg(ranker)
        )
        ranked = best_score(self.curves["ranker"]) or 0.0
        retrieved = case_scores(eager, kept_back, RETRIEVAL).mean()
        figures = f"NDCG@10 {ranked:.4f} against {retrieved:.4f}, on {cut:,} users"
        if ranked > retrieved:
            self.notes.append(f"The ranker beat retrieval on validation ({figures}).")
        elif config.keep == "always":
            self.notes.append(f"The ranker is kept as asked, though it is no better ({figures}).")
        else:
            self._drop_ranker(f"The ranker did not beat retrieval on validation ({figures})")

    def _ranking_task(self, eager: EagerEngine, cases: list[Case]) -> RankingTask | None:
        """Each request also as it may come in production: for new items only, or with no times."""
        if not eager.pipeline.settings.exclude_seen:
            cases = cases + new_item_cases(cases, eager)
        if self.data.times is not None:
            cases = cases + [without_times(case) for case in cases[::2]]
        lists = CandidateLists.propose(eager, cases)
        if lists is None or not lists.labels.any():
            return None
        return RankingTask(self.models[RANK], lists, self.configs[RANK].batch_lists)

    def _drop_ranker(self, reason: str) -> None:
        del self.models[RANK]
        self.notes.append(f"{reason}, so the release keeps retrieval's order.")
