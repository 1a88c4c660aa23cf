"""The order of a click model's training: fit, calibrate, test, then learn the held-out rows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from rankline_contract.base.tensor_calls import SCORE
from rankline_contract.clicks.rows import Vocabulary
from rankline_contract.clicks.scoring import dynamic_keys, widened

from ..fit.distributed import ranks
from ..fit.schedule import Record, best_score
from ..fit.trainer import Trainer
from . import building, metrics
from .config import ClickRecipe
from .data import LabelledData, RowSource, count_vocabulary
from .evaluation import testing
from .run import ClickRun
from .task import ClickTask

_REFIT_RATE = 0.25
# Shares of the time that is left. Calibration, the test and its baseline cannot be cut.
_FIT_TIME, _REFIT_TIME = 0.5, 0.4


class ClickStages:
    def __init__(
        self, recipe: ClickRecipe, data: LabelledData, parent: ClickRun | None, trainer: Trainer
    ) -> None:
        self.recipe, self.data, self.parent, self.trainer = recipe, data, parent, trainer
        self.curves: dict[str, list[Record]] = {}
        self.notes: list[str] = []
        self.name = recipe.model.rpartition(":")[2]
        trainer.random(self.name)
        self.model = building.new_model(recipe, data.schema).to(trainer.device)
        if parent is None:
            sample = torch.from_numpy(widened(building.sample_of(data.train)[0])).to(trainer.device)
            self.model.begin(sample)
        else:
            self.model.load_weights(parent.weights_file(SCORE))
        self.vocabulary: Vocabulary | None = None
        self.tables = self._static_table() if recipe.table == "static" else self._dynamic_tables()

    def run(self) -> dict[str, Any]:
        """Train everything, and return the test report."""
        recipe, data = self.recipe, self.data
        task = self._task(data.train)

        def validate() -> float:
            labels, outputs = task.predict(data.validation)
            return testing.mean_auc(data.schema.labels, labels, self._margins(outputs))

        self._fit(self.name, task, recipe, 1.0, _FIT_TIME, validate)
        self._note_threshold()
        self._calibrate(task)
        report = self._test(task)
        for name in ("validation", "test") if recipe.refit else ():
            self._refit(f"with-{name}", getattr(data, name))
        return report

    def table_rows(self) -> int:
        if self.vocabulary is not None:
            return self.vocabulary.size
        return self.tables.statistics(all_ranks=True)["rows"]

    def _static_table(self) -> Any:
        if self.parent is None:
            count = partial(count_vocabulary, self.data, self.recipe.features)
            self.vocabulary = Vocabulary(ranks.on_leader(lambda: count().arrays))
        else:
            self.vocabulary = self.parent.vocabulary
            if not self.recipe.features.hash_rows:
                self._note(
                    "A static table keeps its vocabulary, so new ids count as rare ones. "
                    "The recipe dlrm-dynamic gives them rows."
                )
        table = building.static_table(self.recipe, self.data.schema, self.vocabulary.size)
        if ranks.count() > 1:
            held = "is sharded by TorchRec" if self.recipe.shard else "is whole on every rank"
            self._note(f"The table {held} (shard={str(self.recipe.shard).lower()}).")
        if self.parent is not None:
            table.load(self.parent.tables)
        return table

    def _dynamic_tables(self) -> Any:
        tables = building.dynamic_tables(self.recipe, self.data.schema, self.trainer.cold_rows)
        for note in tables.config.notes:
            self._note(note)
        if self.parent is not None:
            counts = tables.warm_start(self.parent.tables)
            self._note(
                f"The shrink removed {counts['deleted']:,} rows and left {counts['rows']:,}."
            )
        return tables

    def _task(self, rows: RowSource, recipe: ClickRecipe | None = None) -> ClickTask:
        schema = self.data.schema
        ids = partial(dynamic_keys, schema) if self.vocabulary is None else self.vocabulary.rows
        return ClickTask(self.model, self.tables, ids, rows, recipe or self.recipe, schema)

    def _fit(
        self,
        phase: str,
        task: ClickTask,
        config: ClickRecipe,
        share: float,
        time: float,
        validate: Any = None,
    ) -> None:
        self.curves[phase] = self.trainer.fit(
            phase,
            task,
            config.model_copy(update={"learning_rate": config.learning_rate * share}),
            validate,
            metric=metrics.AUC,
            goal=config.auc_threshold,
            every_epoch=True,
            optimiser=building.paddle_optimiser(config, self.model, share),
            sparse=self.tables,
            share=time,
        )

    def _refit(self, phase: str, rows: RowSource) -> None:
        """One pass, with budgets in proportion to its rows."""
        recipe, share = self.recipe, len(rows) / len(self.data.train)
        budgets = {
            "minutes": recipe.minutes and recipe.minutes * share,
            "max_steps": recipe.max_steps and math.ceil(recipe.max_steps * share),
        }
        config = recipe.model_copy(update={"epochs": 1, "drop_last": False, **budgets})
        self._fit(phase, self._task(rows, config), config, _REFIT_RATE, _REFIT_TIME)

    def _calibrate(self, task: ClickTask) -> None:
        """A conditional head is judged on the rows that have its condition."""
        heads, (labels, outputs) = self.model.label_heads, task.predict(self.data.validation)
        for place, label in enumerate(heads.labels):
            rows = ~np.isnan(labels[:, place])
            if (condition := heads.conditions[place]) is not None:
                rows &= labels[:, condition] == 1
            real, own = labels[rows, place], outputs[rows, place]
            if label.is_number:
                found = metrics.linear_fit(heads.standardised(place, real), own)
            else:
                found = metrics.platt(real, own)
            scale, shift = ranks.decide(found)
            self.model.recalibrate(place, scale, shift)
            if (scale, shift) != (1, 0):
                which = f" {label.name}" * (len(heads.labels) > 1)
                self._note(
                    f"Calibrated{which} on validation rows: scale {scale:.2f}, shift {shift:+.2f}."
                )

    def _margins(self, outputs: np.ndarray) -> np.ndarray:
        return self.model.label_heads.margins(torch.from_numpy(outputs)).numpy()

    def _test(self, task: ClickTask) -> dict[str, Any]:
        self.trainer.progress.say("Testing, beside a logistic regression")
        labels, outputs = task.predict(self.data.test)
        judged = self.data, labels, self._margins(outputs), self.name, self.recipe.seed
        last = self.curves[self.name][-1]
        speed = {"samples_per_second": self._samples_seen(last) / last["seconds"]}
        return ranks.on_leader(lambda: testing.test_report(*judged)) | speed

    def _samples_seen(self, last: Record) -> int:
        size, rows = self.recipe.batch_size or 1, len(self.data.train)
        whole_epochs = last["epoch"] - ("paused_at" in last)
        an_epoch = rows - rows % size if self.recipe.drop_last else rows
        return whole_epochs * an_epoch + last.get("paused_at", 0) * size

    def _note_threshold(self) -> None:
        goal, best = self.recipe.auc_threshold, best_score(self.curves[self.name], metrics.AUC)
        if goal is not None and best is not None:
            verb = "reached" if best >= goal else "did not reach"
            steps = self.curves[self.name][-1]["steps"]
            self._note(f"Validation AUC {best:.4f} {verb} auc_threshold in {steps:,} steps.")

    def _note(self, text: str) -> None:
        self.notes.append(text)
        self.trainer.progress.say(text)
