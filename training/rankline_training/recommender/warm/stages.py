"""The order of a warm start: learn the earlier new events, test on the rest, then learn those."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_training.fit.trainer import Trainer, adamw

from ..config import Recipe
from ..data.dataset import Dataset
from ..data.split import Holdout
from ..evaluation.evaluate import RETRIEVAL
from ..models.building import Blueprint
from ..models.encoder import NewItems, appended
from ..models.graphs import Eager
from ..models.hllm import Hllm
from ..models.text.encoder import ItemReader
from ..models.text.items import ItemText, item_texts
from ..new_items.embeddings import grow
from ..new_items.regression import Estimator
from ..run import Run
from ..stages import Stages
from ..tasks.ranking import Lists, RankingTask

# Of the recipe's learning rate.
_RATE = 0.25


class WarmStages(Stages):
    """`validation` holds the ranker's lessons, since no epoch is chosen."""

    def __init__(
        self,
        parent: Run,
        recipe: Recipe,
        data: Dataset,
        validation: Holdout,
        test: Holdout,
        trainer: Trainer,
    ) -> None:
        self.parent = parent
        super().__init__(recipe, data, validation, test, trainer)

    def run(self) -> tuple[Eager, dict[str, Any]]:
        self._learn(RETRIEVAL, "ranker", self.before_test, self.validation)
        report = self._test()
        if not report["users"]:
            self.notes.append("No new event follows another of its user's, so nothing was tested.")
        if self.recipe.refit:
            held_out = np.arange(len(self.data.items)) >= self.test.ends[self.data.users]
            self._learn(
                "with-test", "ranker-with-test", replace(self.data, fresh=held_out), self.test
            )
        return self._finished(), report

    def _learn(self, phase: str, ranker_phase: str, data: Dataset, lessons: Holdout) -> None:
        """The ranker goes first: it must judge proposals made without knowing the answer."""
        if data.fresh is None or not data.fresh.any():
            return
        if RANK in self.models:
            self._teach_ranker(ranker_phase, lessons)
        config = self.recipe.retrieval
        gentle = config.model_copy(update={"learning_rate": config.learning_rate * _RATE})
        task, optimiser = self._task(data), adamw(self.encoder, gentle)
        # A new Adam gives the faintest gradient a full step, so each short fit would push away
        # every item that it does not meet. This floor is about one target's gradient.
        optimiser.param_groups[0]["eps"] = 1 / (config.batch_events or 1)
        self.curves[phase] = self.trainer.fit(
            phase, task, gentle, optimiser=optimiser, sparse=self.dynamic_ids
        )

    def _teach_ranker(self, phase: str, holdout: Holdout) -> None:
        config = self.recipe.ranker
        assert config is not None
        # Without times, popularity is not as of each request, and must not hold its answer.
        before = self.data.times is None and holdout is self.validation
        eager = self._eager(self.early_popularity if before else self.test_popularity)
        cases = holdout.cases(self.data, config.max_users, seed=1)
        lessons = Lists.propose(eager, self._variants(cases, eager))
        if lessons is not None and lessons.labels.any():
            task = RankingTask(self.models[RANK], lessons, config.batch_lists)
            once = {"epochs": 1, "learning_rate": config.learning_rate * _RATE}
            self.curves[phase] = self.trainer.fit(phase, task, config.model_copy(update=once))

    def _start_models(self) -> None:
        recipe, data, device = self.recipe, self.data, self.trainer.device
        self.trainer.random(RETRIEVE)
        self.blueprints = {}
        types = len(data.event_types.names) if data.event_types else 0
        for stage, config in ((RETRIEVE, recipe.retrieval), (RANK, recipe.ranker)):
            if config is not None and stage in self.parent.record["models"]:
                blueprint = Blueprint(**self.parent.record["models"][stage]).having(
                    dropout=config.dropout,
                    id_dropout=recipe.retrieval.text.id_dropout,
                    backbone_rate=recipe.retrieval.backbone.rate,
                )
                self.models[stage] = blueprint.restore(self.parent.folder)
                _add_types(self.models[stage], types, config.width)
                self.blueprints[stage] = blueprint.having(
                    items=len(data.item_ids), event_types=types
                )
        if recipe.ranker is not None and RANK not in self.models:
            self.notes.append("The earlier run kept no ranker, so this one has none either.")
        self.encoder = self.models[RETRIEVE]
        known = self.parent.record["models"][RETRIEVE]["arguments"]["items"]
        text = self._read_text()
        codes = torch.from_numpy(data.item_attributes.codes).long()
        if known < len(data.item_ids):
            new_text = None if text is None else text[known:]
            grow(self.models, NewItems(len(codes) - known, codes[known:], new_text, self._estimate))
        if isinstance(self.encoder, Hllm) and text is not None:
            self.encoder.table.text.copy_(text)
        if describe := getattr(self.models.get(RANK), "describe", None):
            describe(codes)
        for model in self.models.values():
            model.to(device)
        self.dynamic_ids = self._dynamic_ids(keep_rows=True)

    def _read_text(self) -> Tensor | None:
        """Every item's vector, by the earlier run's own encoder. Changed text counts too."""
        if not isinstance(self.encoder, Hllm):
            return None
        assert self.data.item_table is not None
        config, trainer = self.recipe.retrieval.text, self.trainer
        self.text = ItemText.of_run(config, self.parent.folder, trainer.progress.say)
        self.text.encoder.to(trainer.device)
        texts = item_texts(self.data.item_table, self.data.item_ids, config)
        vectors = self.text.vectors(texts).cpu()
        if config.fine_tune:
            self.encoder.fine_tune(ItemReader(self.text.encoder, texts), config.rate)
        else:
            self.text.encoder.cpu()
        return vectors

    def _estimate(self, rows: Tensor) -> Tensor:
        """A start for new items, from their attributes or else the average."""
        if (table := self.data.item_table) is not None:
            estimator = Estimator(table, len(rows))
            if estimator.teachers.any():
                return estimator(rows)
        return rows.mean(0).expand(len(self.data.item_ids) - len(rows), -1)


def _add_types(model: nn.Module, count: int, width: int) -> None:
    """A model that had no types gets rows of zeros, which leave its scores as they were."""
    for module in list(model.modules()):
        if not count or not hasattr(module, "types"):
            continue
        if (table := module.types) is None:
            module.types = nn.Embedding.from_pretrained(torch.zeros(count, width), freeze=False)
        elif isinstance(table, nn.Embedding) and table.num_embeddings < count:
            rows = table.weight.detach().mean(0).expand(count - table.num_embeddings, -1)
            module.types = appended(table, rows)
