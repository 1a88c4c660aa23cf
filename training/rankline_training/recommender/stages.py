"""The order of training: retrieval, the ranker on a later period, the test, then everything."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.catalogue.items import OFFERED, UNLEARNED
from rankline_contract.recommender.baselines import BASELINES
from rankline_contract.recommender.features import FEATURES, IS_NEW
from rankline_contract.recommender.history import Erased
from rankline_contract.recommender.settings import Settings
from rankline_releases.files.runs import LOG_FILE

from ..fit.checkpoint import write_arrays
from ..fit.trainer import Trainer
from .config import Ranking, Recipe
from .counting import Counting
from .data.attributes import CODES_FILE, USER_CODES_FILE, write_fields
from .data.dataset import Dataset
from .data.pace import choose_half_lives
from .data.popularity import no_popularity
from .data.run_events import RunLog
from .data.split import Case, HeldOutEvents, steps_among
from .defaults import pipeline_settings, uses_baskets
from .evaluation.backtest import Backtest
from .evaluation.blending import choose_blend
from .evaluation.choice import Choice, choose
from .evaluation.evaluate import evaluate, new_item_cases, without_times
from .evaluation.lists import RANKER, RETRIEVAL, case_scores, last_stage
from .models.graphs import EagerEngine
from .tasks.ranking import CandidateLists, RankingTask, proposals
from .tasks.retrieval import RetrievalTask

_VALIDATION_CASES = 3_000
# The papers that leave the last item out test on every user.
_TEST_CASES, _BENCHMARK_CASES = 10_000, 50_000
# A refit on held-out events takes this share of the first fit's length, and of its rate.
_REFIT_LENGTH, _REFIT_RATE = 0.1, 0.25
# Validation steps of one user in so many are kept from the ranker. Of few steps, it is one in two.
_RANKER_FOLDS, _ENOUGH_KEPT_BACK = 5, 1_000
# In some of the ranker's lists, this share of the items poses as new.
_POSING_AS_NEW = 0.25
_MOMENTS_WITHOUT_RETRIEVAL = 4_000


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
        self.learned = self.early if data.fresh is None else data.learned()
        """What the models and the counts know of, when the validation requests are put."""
        self.before_test = data.until(test.ends)
        self.served = data if recipe.refit else self.before_test
        self.is_live = data.times is not None and (
            recipe.split.method == "time" or data.fresh is not None
        )
        """Whether the held-out events are later than all others, as posted ones are."""
        self.counting = self._counting()
        self.choice = Choice(recipe.serve if recipe.serve in BASELINES else None)
        self.configs: dict[str, Any] = {RETRIEVE: recipe.retrieval, RANK: recipe.ranker}
        self.curves: dict[str, list[dict[str, Any]]] = {}
        self.notes: list[str] = []
        self.models: dict[str, Any] = {}
        most = _TEST_CASES if uses_baskets(recipe) else _BENCHMARK_CASES
        self.tested, self.test_scores = test.sample(most), np.empty(0)
        self._start_models()
        self.encoder = self.models[RETRIEVE]
        self.sparse = self.encoder.sparse_tables(recipe.retrieval, data, trainer)
        self.notes += self.sparse.notes if self.sparse else []

    def run(self) -> tuple[EagerEngine, dict[str, Any]]:
        """Train everything. Returns the pipeline to serve and its test report."""
        validation = self.validation.returning(self.data)
        self._choose_blend(validation)
        if self.recipe.serve in BASELINES:
            self.encoder.head_start(self.recipe.retrieval, self._task(self.served).data)
            self._choose(validation.cases(self.data, _VALIDATION_CASES))
            return self._finished(self._test())
        self._fit_retrieval(validation)
        if self.recipe.ranker is None:
            self._choose(validation.cases(self.data, _VALIDATION_CASES))
        else:
            self._fit_ranker(self.recipe.ranker, validation)
        self._refit("with-validation", self.early, self.before_test)
        report = self._test()
        self._refit("with-test", self.before_test, self.served)
        return self._finished(report)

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

    def _counting(self) -> Counting:
        by_time = self.recipe.split.method == "time"
        return Counting(choose_half_lives(self.before_test), by_time, uses_baskets(self.recipe))

    def _choose_blend(self, validation: HeldOutEvents) -> None:
        cases = validation.cases(self.data, _VALIDATION_CASES, seed=3)
        pairs = self.counting.pairs(self.learned)
        self.counting.blend = choose_blend(pairs, cases, self._settings())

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
        if self.is_live:
            backtest = self._backtest(self.data, self.before_test)
        else:
            backtest = Backtest(self._eager(self.counting.arrays(self.before_test)))
        cases = self.tested.cases_in_order(self.data)
        with self.trainer.progress.lines(f"Testing on {len(cases):,} requests") as show:
            models = self._model_rows()
            report, self.test_scores = evaluate(backtest, models, self.before_test, cases, show)
        return report

    def _finished(self, report: dict[str, Any]) -> tuple[EagerEngine, dict[str, Any]]:
        self.encoder.finish()
        arrays = self.counting.arrays(self.served)
        if not self.recipe.refit and len(unlearned := self._unlearned(self.served)):
            arrays[UNLEARNED] = unlearned
        self.notes += filter(None, (self.choice.note, self.choice.warning))
        return self._eager(arrays), report | {"warning": self.choice.warning}

    def _model_rows(self) -> list[str]:
        if self.recipe.serve in BASELINES:
            return []
        return [RANKER, RETRIEVAL] if RANK in self.models else [RETRIEVAL]

    def _settings(self) -> Settings:
        inputs = {stage: list(model.inputs) for stage, model in self.models.items()}
        settings = pipeline_settings(self.recipe, self.early, inputs)
        return replace(settings, baseline=self.choice.baseline)

    def _eager(self, arrays: Arrays) -> EagerEngine:
        return EagerEngine(self.models, self._settings(), self.data.item_ids, arrays)

    def _unlearned(self, learned: Dataset) -> np.ndarray:
        """The items that a release trained on these events would lack."""
        is_new = np.full(len(self.data.item_ids), self.is_live)
        is_new[learned.items] = False
        if self.recipe.retrieval.BY_CONTENT and self.data.item_table is not None:
            listed = set(self.data.item_table.ids)
            is_new &= [item_id not in listed for item_id in self.data.item_ids]
        return is_new.nonzero()[0].astype(np.int32)

    def _backtest(
        self, data: Dataset | None, learned: Dataset, unlearned: np.ndarray | None = None
    ) -> Backtest:
        """A release of the `learned` events, with the popularity of `data` as of each request.

        Without times, popularity ends before validation.
        """
        size, counting = len(self.data.item_ids), self.counting
        arrays, timeline = no_popularity(size), counting.timeline(data) if data else None
        if timeline and self.data.times is None:
            arrays, timeline = counting.timeline(self.early).arrays(), None
        unlearned = self._unlearned(learned) if unlearned is None else unlearned
        if data:
            arrays |= counting.pairs(learned).without(unlearned).arrays(counting.blend)
        if len(unlearned):
            arrays[UNLEARNED] = unlearned
        if 0 < len(unlearned) < size:
            arrays[OFFERED] = np.setdiff1d(np.arange(size, dtype=np.int32), unlearned)
        eager = self._eager(arrays)
        eager.pipeline.catalogue.available[:] = True
        return Backtest(eager, timeline, self.is_live and timeline is not None)

    def _validating(self) -> Backtest:
        return self._backtest(self.before_test, self.learned)

    def _task(self, data: Dataset) -> RetrievalTask:
        config, device = self.recipe.retrieval, self.trainer.device
        return RetrievalTask(self.encoder, data.positive(), config, self._settings(), device)

    def _fit_retrieval(self, validation: HeldOutEvents) -> None:
        task = self._task(self.early)
        config = self.recipe.retrieval
        self.encoder.head_start(config, task.data)
        cases = validation.cases(self.data, _VALIDATION_CASES)

        def validate() -> float:
            scores = case_scores(self._backtest(None, self.early), cases, [RETRIEVAL])
            return float(scores[RETRIEVAL].mean())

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

    def _fit_ranker(self, config: Ranking, validation: HeldOutEvents) -> None:
        """And choose what to serve, on validation requests that it has not learned from."""
        ranker, backtest = self._build(RANK), self._validating()
        folds = int(np.clip(len(validation.users) // _ENOUGH_KEPT_BACK, 2, _RANKER_FOLDS))
        lots = np.random.default_rng(1).integers(folds, size=len(self.data.user_ids))
        is_kept = lots[validation.users] == 0
        kept_back = validation.only(is_kept).cases(self.data, _VALIDATION_CASES)
        proposed = proposals(backtest, kept_back)
        task = self._ranking_task(
            self.before_test, self.early, validation.only(~is_kept), 2 * config.max_users
        )
        if not proposed or task is None:
            self._drop_ranker("The log has too few validation users to train a ranker")
            self._choose(validation.cases(self.data, _VALIDATION_CASES))
            return
        lists = CandidateLists.of(proposed, self.trainer.device)
        self._train_ranker(RANKER, task, lambda: lists.ndcg(ranker))
        self._choose(kept_back)
        if folds == _RANKER_FOLDS or RANK not in self.models or self.choice.baseline:
            return
        # A small log cannot spare the users who were kept back.
        if whole := self._ranking_task(
            self.before_test, self.early, validation, 2 * config.max_users
        ):
            whole.model = self._build(RANK)
            self._train_ranker("ranker-with-validation", whole)

    def _train_ranker(
        self, phase: str, task: RankingTask, validate: Callable[[], float] | None = None
    ) -> None:
        codes = torch.from_numpy(self.data.item_attributes.codes).to(self.trainer.device)
        with torch.no_grad():
            self.models[RANK].prepare(task.feature_sample(), codes)
            self.models[RANK].take_vectors(self.encoder.item_vectors())
        self.curves[phase] = self.trainer.fit(phase, task, self.configs[RANK], validate)

    def _ranking_task(
        self, data: Dataset, learned: Dataset, steps: HeldOutEvents, earlier_steps: int
    ) -> RankingTask | None:
        """Retrieval has not met the `steps`. Each is also asked as it may come in production."""
        backtest = self._backtest(data, learned)
        config, settings = self.configs[RANK], backtest.eager.pipeline.settings
        cases = asked = steps.cases(self.data, config.max_users, seed=1)
        if not settings.exclude_seen:
            asked = asked + new_item_cases(cases, settings)
        if self.data.times is not None:
            asked = asked + [Case(without_times(c.query), c.targets) for c in asked[::3]]
        proposed = proposals(backtest, asked, only_hits=True)
        if proposed and settings.features > IS_NEW:
            size = len(self.data.item_ids)
            with_new = self._backtest(self.before_test, learned, self._posing_as_new())
            proposed += proposals(with_new, cases if self.is_live else cases[::4], only_hits=True)
            # Retrieval has learned the earlier steps, so there the ranker has to do without it.
            blind = self._backtest(self.before_test, learned, np.arange(size, dtype=np.int32))
            blind = replace(blind, is_live=False, moments=_MOMENTS_WITHOUT_RETRIEVAL)
            earlier = cases[1::4] if self.data.times is None else self._earlier_cases(earlier_steps)
            proposed += proposals(blind, earlier, only_hits=True)
        if not proposed:
            return None
        lists = CandidateLists.of(proposed, self.trainer.device)
        return RankingTask(self.models[RANK], lists, config.batch_lists)

    def _posing_as_new(self) -> np.ndarray:
        """By time, those that an older release would lack, since a release serves for long."""
        data = self.early
        if self.is_live:
            is_new = np.ones(len(data.item_ids), np.bool_)
            is_new[data.items[data.clock < np.quantile(data.clock, 1 - _POSING_AS_NEW)]] = False
        else:
            is_new = np.random.default_rng(2).random(len(data.item_ids)) < _POSING_AS_NEW
        return is_new.nonzero()[0].astype(np.int32)

    def _earlier_cases(self, count: int) -> list[Case]:
        data = self.early
        steps = steps_among(data, data.is_target, uses_baskets(self.recipe)).returning(data)
        return steps.cases(data, count, seed=2)

    def _choose(self, cases: list[Case], standing: Choice | None = None) -> None:
        """Keep the ranker only if it beats retrieval, and the models if they beat the baselines."""
        scores = case_scores(self._validating(), cases, [*self._model_rows(), *BASELINES])
        serve, config = self.recipe.serve, self.recipe.ranker
        if config and config.keep == "always" and serve == "best":
            serve = "models"
        if config and RANK in self.models and standing is None:
            ranked, retrieved = scores[RANKER].mean(), scores[RETRIEVAL].mean()
            figures = f"NDCG@10 {ranked:.4f} against {retrieved:.4f}, on {len(cases):,} requests"
            if ranked > retrieved:
                self.notes.append(f"The ranker beat retrieval on validation ({figures}).")
            elif config.keep == "always":
                self.notes.append(
                    f"The ranker is kept as asked, though it is no better ({figures})."
                )
            else:
                self._drop_ranker(f"The ranker did not beat retrieval on validation ({figures})")
        self.choice = choose(scores, last_stage(self._settings()), serve, standing)

    def _drop_ranker(self, reason: str) -> None:
        del self.models[RANK]
        self.notes.append(f"{reason}, so the release keeps retrieval's order.")
