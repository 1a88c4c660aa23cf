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
from rankline_contract.catalogue.items import UNLEARNED
from rankline_contract.recommender.baselines import BASELINES, TRANSITIONS
from rankline_contract.recommender.features import FEATURES
from rankline_contract.recommender.history import Erased
from rankline_contract.recommender.settings import Settings
from rankline_releases.files.runs import LOG_FILE

from ..fit.checkpoint import write_arrays
from ..fit.schedule import Record
from ..fit.trainer import Task, Trainer, adamw
from .backtests import Backtests
from .config import Ranking, Recipe, Retrieval
from .counting import Counting
from .data import sizes
from .data.attributes import CODES_FILE, USER_CODES_FILE, write_fields
from .data.dataset import Dataset
from .data.pace import choose_half_lives
from .data.pair_counts import Blend, PairCounts
from .data.part import Part
from .data.run_events import RunLog
from .data.split import Case, HeldOutEvents
from .data.text_vectors import text_arrays
from .defaults import is_costly, pipeline_settings, source_events, uses_baskets
from .evaluation.backtest import Backtest
from .evaluation.blending import choose_blend
from .evaluation.choice import Choice, choose
from .evaluation.evaluate import evaluate
from .evaluation.lists import RANKER, RETRIEVAL, case_scores, last_stage
from .models.graphs import EagerEngine
from .tasks.ranker_lists import training_lists
from .tasks.ranking import CandidateLists, Proposal, RankingTask, proposals
from .tasks.retrieval import RetrievalTask
from .timetable import SHARES, Timetable

_VALIDATION_CASES, _BLEND_CASES = 3_000, 10_000
# The papers that leave the last item out test on every user.
_TEST_CASES, _BENCHMARK_CASES = 10_000, 50_000
# A refit on held-out events takes this share of the first fit's length, and of its rate.
_REFIT_LENGTH, _REFIT_RATE = 0.1, 0.25
# Validation steps of one user in so many are kept from the ranker. Of few steps, it is one in two.
_RANKER_FOLDS, _ENOUGH_KEPT_BACK = 5, 1_000
_LEAST_HIT_RATE = 0.25
# The ranker starts from a linear fit, so its epochs differ by less than validation can tell, and
# the highest score often falls on one that is barely trained. This is about two standard errors.
_RANKER_NOISE = 0.02
_TIMED_CASES = 200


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
        self.whole, self.early = Part.whole(data), Part.until(data, validation.ends)
        self.learned = self.early if data.fresh is None else self.whole.learned()
        """What the models and the counts know of, when the validation requests are put."""
        self.before_test = Part.until(data, test.ends)
        self.served = self.whole if recipe.refit else self.before_test
        self._plain_settings = pipeline_settings(recipe, self.early.sample)
        self.counting, self.timetable = self._counting(), Timetable(trainer.budget)
        by_time = recipe.split.method == "time" or data.fresh is not None
        is_live, by_content = by_time and data.times is not None, recipe.retrieval.BY_CONTENT
        self.backtests = Backtests(self.early, self.counting, self._eager, is_live, by_content)
        self.choice = Choice(recipe.serve if recipe.serve in BASELINES else None)
        self.configs: dict[str, Any] = {RETRIEVE: recipe.retrieval, RANK: recipe.ranker}
        self.curves: dict[str, list[dict[str, Any]]] = {}
        self.notes: list[str] = []
        self.models: dict[str, Any] = {}
        most = _TEST_CASES if uses_baskets(recipe) else _BENCHMARK_CASES
        self.tested, self.test_scores = test.sample(most), np.empty(0)
        trainer.random("text")
        self.text = text_arrays(data.item_table, data.item_ids) if recipe.ranker else {}
        self._start_models()
        self.encoder = self.models[RETRIEVE]
        self.sparse = self.encoder.sparse_tables(recipe.retrieval, data, trainer)
        self.notes += self.sparse.notes if self.sparse else []

    def run(self) -> tuple[EagerEngine, dict[str, Any]]:
        """Train everything. Returns the pipeline to serve and its test report."""
        validation = self.validation.returning(self.data)
        self._prepare(validation)
        if self.recipe.serve in BASELINES:
            self.encoder.head_start(self.recipe.retrieval, self.served.positive().sample)
            self._choose(self._choice_cases(validation))
            return self._finished(self._test())
        self._fit_retrieval(validation)
        if self.recipe.ranker is None:
            self._choose(self._choice_cases(validation))
        else:
            self._fit_ranker(self.recipe.ranker, validation)
        self._refit("with-validation", "first refit", self.early, self.before_test)
        report = self._test()
        self._refit("with-test", "last refit", self.before_test, self.served)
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
        by_time, start = self.recipe.split.method == "time", self.data.time_of_last(self._played())
        return Counting(choose_half_lives(self.before_test), by_time, start)

    def _played(self) -> int:
        """How many of the latest events a backtest plays."""
        return sizes.SHARD if self.data.is_large else len(self.data.items)

    def _prepare(self, validation: HeldOutEvents) -> None:
        """Count, and time what the later phases will do many times over."""
        timetable, ranker = self.timetable, self.recipe.ranker
        with timetable.timing_counts(not self.data.is_large):
            counts = self._count_pairs()
        if self.trainer.budget.is_limited or is_costly(self.data):
            cases = validation.cases(self.data, _TIMED_CASES)
            self.counting.timeline(self.before_test)
            names = [RETRIEVAL, TRANSITIONS]
            timetable.time_requests(
                lambda some: case_scores(self._validating(), some, names), cases
            )
        timetable.ranked = min(len(validation.users), ranker.max_users) if ranker else 0
        timetable.tested = len(self.tested.users)
        if counts is not None:
            count = timetable.requests("blend", min(len(validation.users), _BLEND_CASES))
            cases = validation.cases(self.data, count, seed=3)
            blend = choose_blend(counts, cases, self._settings())
            self.counting.begin(self.learned, counts.blended(blend))

    def _count_pairs(self) -> PairCounts | None:
        """Returns the counts, if their blend is still to be chosen."""
        sources = source_events(self.recipe, self.early.sample)
        counts = PairCounts.of(self.learned, uses_baskets(self.recipe), sources)
        self.counting.begin(self.learned, counts.blended(Blend()))
        return counts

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
        if self.backtests.is_live:
            backtest = self.backtests.of(self.whole, self.before_test)
        else:
            backtest = Backtest(self._eager(self.counting.arrays(self.before_test)))
        count = self.timetable.requests("test", len(self.tested.users))
        self.tested = self.tested.only(np.arange(count))
        cases = self.tested.cases_in_order(self.data)
        doing = f"Testing on {len(cases):,} requests" if len(cases) else "Nothing to test on"
        with self.trainer.progress.lines(doing) as show:
            models = self._model_rows()
            report, self.test_scores = evaluate(backtest, models, self.before_test, cases, show)
        return report

    def _finished(self, report: dict[str, Any]) -> tuple[EagerEngine, dict[str, Any]]:
        self.encoder.finish()
        arrays = self.counting.arrays(self.served)
        if not self.recipe.refit and len(unlearned := self.backtests.unlearned(self.served)):
            arrays[UNLEARNED] = unlearned
        self.notes += filter(None, (self.choice.note, self.choice.warning))
        return self._eager(arrays), report | {"warning": self.choice.warning}

    def _model_rows(self) -> list[str]:
        if self.recipe.serve in BASELINES:
            return []
        return [RANKER, RETRIEVAL] if RANK in self.models else [RETRIEVAL]

    def _settings(self) -> Settings:
        inputs = {stage: list(model.inputs) for stage, model in self.models.items()}
        return replace(self._plain_settings, inputs=inputs, baseline=self.choice.baseline)

    def _eager(self, arrays: Arrays) -> EagerEngine:
        arrays = arrays | self.text if RANK in self.models else arrays
        return EagerEngine(self.models, self._settings(), self.data.item_ids, arrays)

    def _validating(self) -> Backtest:
        return self.backtests.of(self.before_test, self.learned)

    def _task(self, data: Part) -> RetrievalTask:
        config, device = self.recipe.retrieval, self.trainer.device
        return RetrievalTask(self.encoder, data.positive(), config, self._settings(), device)

    def _fit_retrieval(self, validation: HeldOutEvents) -> None:
        task = self._task(self.early)
        config = self.recipe.retrieval
        self.encoder.head_start(config, task.part.sample)
        count = self.timetable.requests("validation", min(len(validation.users), _VALIDATION_CASES))
        cases = validation.cases(self.data, count)

        def validate() -> float:
            scores = case_scores(self.backtests.of(None, self.early), cases, [RETRIEVAL])
            return float(scores[RETRIEVAL].mean())

        rival = 0.0 if config.stop_early else None
        if not cases:
            self.notes.append(
                "No history is long enough for validation, so the last epoch is kept."
            )
        elif config.stop_early and self.recipe.ranker:
            rival = float(case_scores(self._validating(), cases, [TRANSITIONS])[TRANSITIONS].mean())
        share = "retrieval" if self.recipe.ranker else "retrieval alone"
        fit = partial(self._fit, part=share, task=task, config=config, rival=rival)
        curve = fit(RETRIEVAL, validate=validate if cases else None)
        if self.encoder.second_round():
            fit("second-round", validate=validate if cases else None)
        for record in curve:
            if reason := record.get("stopping"):
                self.notes.append(f"Retrieval stopped after {curve[-1]['epoch']} epochs: {reason}.")

    def _fit(
        self, phase: str, part: str, task: Task, config: Any, validate: Any = None, **more: Any
    ) -> list[Record]:
        """`part` is its place in the timetable."""
        self.curves[phase] = self.trainer.fit(
            phase,
            task,
            config,
            validate,
            sparse=self.sparse if task.model is self.encoder else None,
            share=SHARES[part],
            afterwards=partial(self.timetable.after, part),
            **more,
        )
        return self.curves[phase]

    def _refit(self, phase: str, part: str, known: Part, data: Part) -> None:
        config = self.recipe.retrieval
        if data.size == known.size:
            return
        shorter = {
            "epochs": max(round(self.curves[RETRIEVAL][-1]["epoch"] * _REFIT_LENGTH), 1),
            "learning_rate": config.learning_rate * _REFIT_RATE,
            "minutes": config.minutes and config.minutes * _REFIT_LENGTH,
            "max_steps": config.max_steps and max(round(config.max_steps * _REFIT_LENGTH), 1),
        }
        if self.data.is_large:
            # A pass over all of it would hardly ever meet the few new events.
            data = replace(data, fresh=~known.kept)
        self._continue(phase, part, data, config.model_copy(update=shorter))

    def _continue(self, phase: str, part: str, data: Part, config: Retrieval) -> None:
        task, optimiser = self._task(data), adamw(self.encoder, config)
        if data.fresh is not None:
            # A new Adam gives the faintest gradient a full step, so each short fit would push away
            # every item that it does not meet. This floor is about one target's gradient.
            optimiser.param_groups[0]["eps"] = 1 / (config.batch_events or 1)
        self._fit(phase, part, task, config, optimiser=optimiser)

    def _fit_ranker(self, config: Ranking, validation: HeldOutEvents) -> None:
        """And choose what to serve, on validation requests that it has not learned from."""
        ranker = self._build(RANK)
        folds = int(np.clip(len(validation.users) // _ENOUGH_KEPT_BACK, 2, _RANKER_FOLDS))
        lots = np.random.default_rng(1).integers(folds, size=len(self.data.user_ids))
        is_kept = lots[validation.users] == 0
        kept_back = self._choice_cases(validation.only(is_kept))
        judged = proposals(self._validating(), kept_back)
        # Only a list with a hit teaches anything, and a sparse log has few.
        hits = sum(np.isin(each.targets, each.items).any() for each in judged)
        wanted = int(config.max_users / max(hits / max(len(judged), 1), _LEAST_HIT_RATE))
        lists = partial(self._ranker_lists, self.before_test, self.early)
        proposed = lists(validation.only(~is_kept), wanted, 2 * config.max_users)
        if not judged or not proposed:
            self._drop_ranker("The log has too few validation users to train a ranker")
            self._choose(self._choice_cases(validation))
            return
        held_out = CandidateLists.of(judged, self.trainer.device)
        self._train_ranker(RANKER, proposed, lambda: held_out.ndcg(ranker))
        self._choose(kept_back)
        if folds == _RANKER_FOLDS or RANK not in self.models or self.choice.baseline:
            return
        # A small log cannot spare the users who were kept back.
        if not self.trainer.budget.has_cut:
            self._build(RANK)
            proposed += lists(validation.only(is_kept), wanted, 0)
            self._train_ranker("ranker-with-validation", proposed)

    def _ranker_lists(
        self, data: Part, learned: Part, steps: HeldOutEvents, most: int, earlier_steps: int
    ) -> list[Proposal]:
        count = self.timetable.requests("ranker's lists", min(most, len(steps.users)))
        earlier_steps = self.timetable.requests("earlier lists", earlier_steps)
        cases = steps.cases(self.data, count, seed=1)
        release = partial(self.backtests.of, data, learned)
        return training_lists(release, cases, self.early, earlier_steps, self.counting.start)

    def _ranking_task(self, proposed: list[Proposal]) -> RankingTask:
        lists = CandidateLists.of(proposed, self.trainer.device)
        return RankingTask(self.models[RANK], lists, self.configs[RANK].batch_lists)

    def _train_ranker(
        self, phase: str, proposed: list[Proposal], validate: Callable[[], float] | None = None
    ) -> None:
        ranker, task = self.models[RANK], self._ranking_task(proposed)
        codes = torch.from_numpy(self.data.item_attributes.codes).to(self.trainer.device)
        with torch.no_grad():
            ranker.prepare(task.feature_sample(), codes)
            ranker.head_start(task.linear_weights)
            ranker.take_vectors(self.encoder.item_vectors())
        self._fit(phase, "ranker", task, self.configs[RANK], validate, noise=_RANKER_NOISE)

    def _choice_cases(self, steps: HeldOutEvents, most: int = _VALIDATION_CASES) -> list[Case]:
        return steps.cases(
            self.data, self.timetable.requests("choice", min(most, len(steps.users)))
        )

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
