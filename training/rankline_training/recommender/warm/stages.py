"""The order of a warm start: learn the earlier new events, test on the rest, then learn those."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rankline_contract.base.arrays import map_arrays
from rankline_contract.base.files import read_json
from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.catalogue.counts import stored_counts
from rankline_contract.catalogue.items import ARRAYS_FILE, IDS_FILE
from rankline_contract.recommender.settings import Settings
from rankline_training.fit.trainer import Trainer

from ..config import Recipe
from ..counting import Counting
from ..data import sizes
from ..data.dataset import Dataset
from ..data.pair_counts import PairCounts, PairRows
from ..data.part import Part
from ..data.split import HeldOutEvents
from ..defaults import uses_baskets
from ..evaluation.choice import Choice
from ..evaluation.lists import RETRIEVAL
from ..models.graphs import EagerEngine
from ..new_items import grow
from ..run import Run
from ..stages import Stages

# Of the recipe's learning rate.
_RATE = 0.25
_COMPARED_CASES = 1_000
_PLAYED_FOR_EACH_NEW = 4


class WarmStages(Stages):
    """`validation` is the ranker's training set, since no epoch is chosen."""

    def __init__(
        self,
        parent: Run,
        recipe: Recipe,
        data: Dataset,
        validation: HeldOutEvents,
        test: HeldOutEvents,
        trainer: Trainer,
    ) -> None:
        self.parent = parent
        super().__init__(recipe, data, validation, test, trainer)

    def run(self) -> tuple[EagerEngine, dict[str, Any]]:
        validation = self.validation.returning(self.data)
        self._prepare(validation)
        standing = Choice(self.parent.settings.baseline)
        self._choose(self._choice_cases(validation, _COMPARED_CASES), standing)
        self._learn(RETRIEVAL, "ranker", self.before_test, validation)
        report = self._test()
        if not report["users"]:
            self.notes.append(
                "There are too few new events from known users, so nothing was tested."
            )
        if self.recipe.refit:
            held_out = replace(self.whole, fresh=~self.before_test.kept)
            self._learn("with-test", "ranker-with-test", held_out, self.test.returning(self.data))
        return self._finished(report)

    def _learn(self, phase: str, ranker_phase: str, data: Part, holdout: HeldOutEvents) -> None:
        """The ranker goes first: it must learn from proposals made without knowing the answer."""
        if data.fresh is None or not (data.fresh & data.kept).any():
            return
        if RANK in self.models:
            self._refit_ranker(ranker_phase, data, holdout)
        config = self.recipe.retrieval
        gentle = config.model_copy(update={"learning_rate": config.learning_rate * _RATE})
        self._continue(phase, "first refit" if phase == RETRIEVAL else "last refit", data, gentle)

    def _refit_ranker(self, phase: str, data: Part, holdout: HeldOutEvents) -> None:
        config = self.recipe.ranker
        assert config is not None
        earlier_steps = min(len(holdout.users), config.max_users)
        lists = self._ranker_lists(data, data.learned(), holdout, config.max_users, earlier_steps)
        if lists:
            once = {"epochs": 1, "learning_rate": config.learning_rate * _RATE}
            self._fit(phase, "ranker", self._ranking_task(lists), config.model_copy(update=once))

    def _count_pairs(self) -> PairCounts | None:
        """The ranker has learned the earlier run's blend."""
        arrays, size = map_arrays(self.parent.folder / ARRAYS_FILE), len(self.data.item_ids)
        if (pairs := PairRows.stored(arrays, size)) is None:
            return super()._count_pairs()
        pairs = replace(pairs, baskets=uses_baskets(self.recipe))
        if self.data.dropped is not None:
            pairs = pairs.updated(self.learned, self.data.dropped)
        self.counting.begin(self.learned, pairs)
        return None

    def _played(self) -> int:
        new = len(self.data.items) - self.learned.size
        return min(max(sizes.SAMPLE, _PLAYED_FOR_EACH_NEW * new), max(super()._played(), new))

    def _settings(self) -> Settings:
        """The ranker goes on reading what it was trained with."""
        earlier = self.parent.settings
        own = super()._settings()
        trending = own.trending if earlier.trending else 0
        return replace(own, features=earlier.features, trending=trending)

    def _counting(self) -> Counting:
        if self.data.times is None or self.parent.settings.gaps is None:
            return super()._counting()
        arrays = map_arrays(self.parent.folder / ARRAYS_FILE)
        half_lives = np.array(stored_counts(arrays, timed=True)["half_lives"])
        start = self.data.time_of_last(self._played())
        return Counting(half_lives, "transition_half_lives" in arrays, start)

    def _start_models(self) -> None:
        data, parent = self.data, self.parent
        self.trainer.random(RETRIEVE)
        for stage, config in self.configs.items():
            if config is not None and stage in parent.record.models:
                model = config.model_class.build(
                    parent.record.model_of(stage)[1] | config.arguments()
                )
                model.load_weights(parent.weights_file(stage))
                if data.event_types:
                    model.add_event_types(len(data.event_types.names), config.width)
                    model.grew_to(event_types=len(data.event_types.names))
                self.models[stage] = model
        if self.recipe.ranker is not None and RANK not in self.models:
            self.notes.append("The earlier run kept no ranker, so this one has none either.")
        self.models[RETRIEVE].reopen(self.recipe.retrieval, parent.folder)
        self.models[RETRIEVE].refresh(data, self.trainer)
        codes = torch.from_numpy(data.item_attributes.codes).long()
        if new := data.item_ids[len(read_json(parent.folder / IDS_FILE)) :]:
            # They are about to be learned from their events, so a poor start needs no warning.
            grow(self.models, new, codes[-len(new) :], data.item_table, lambda _: None)
        if RANK in self.models:
            self.models[RANK].describe(codes)
        for model in self.models.values():
            model.to(self.trainer.device)
