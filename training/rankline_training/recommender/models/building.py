"""Builds the models of a recipe. A run stores each one's class and arguments, to build it again."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.recommender.features import FEATURES
from rankline_training.fit.checkpoint import read_tensors

from ..config import Recipe
from ..data.dataset import Dataset
from .dlrm import DlrmRanker
from .graphs import SequenceRankerGraph
from .hllm import Hllm
from .hstu import Hstu
from .hstu_ranker import HstuRanker
from .llm_id import LlmId
from .sasrec import SasRec
from .text.backbone import describe_backbone
from .two_tower import TwoTower

_HISTORY = ["events", "sizes"]
# By stage and name: the class, and the inputs of its graph.
_MODELS: dict[str, dict[str, tuple[type[nn.Module], list[str]]]] = {
    RETRIEVE: {
        "hstu": (Hstu, _HISTORY),
        "sasrec": (SasRec, _HISTORY),
        "two-tower": (TwoTower, [*_HISTORY, "user_attributes"]),
        "hllm": (Hllm, _HISTORY),
        "llm-id": (LlmId, _HISTORY),
    },
    RANK: {
        "dlrm": (DlrmRanker, ["features", "items", "user_attributes"]),
        "hstu": (HstuRanker, ["features", "items", *_HISTORY]),
    },
}


@dataclass(frozen=True)
class Blueprint:
    stage: str
    model: str
    arguments: dict[str, Any]

    @property
    def inputs(self) -> list[str]:
        return _MODELS[self.stage][self.model][1]

    def having(self, **changes: Any) -> Blueprint:
        """With those of the changes that are arguments of this model."""
        own = {name: value for name, value in changes.items() if name in self.arguments}
        return replace(self, arguments=self.arguments | own)

    def build(self) -> Any:
        model = _MODELS[self.stage][self.model][0](**self.arguments)
        return SequenceRankerGraph(model) if isinstance(model, HstuRanker) else model

    def restore(self, folder: Path) -> Any:
        """The model with the weights that the run in `folder` holds."""
        model = self.build()
        model.load_state_dict(read_tensors(folder / f"{self.stage}.safetensors")[0])
        return model


def blueprints(recipe: Recipe, data: Dataset, text_size: int = 0) -> dict[str, Blueprint]:
    """Each model takes from what is known those arguments that its constructor names."""
    known: dict[str, Any] = {
        "items": len(data.item_ids),
        "features": len(FEATURES),
        "max_length": recipe.retrieval.max_length,
        "vector_size": recipe.retrieval.width,
        "timed": recipe.retrieval.time_bias and data.times is not None,
        "event_types": len(data.event_types.names) if data.event_types else 0,
        "item_attributes": data.item_attributes.columns,
        "item_codes": data.item_attributes.size,
        "user_attributes": data.user_attributes.columns,
        "user_codes": data.user_attributes.size,
        "text_size": text_size,
        "id_dropout": recipe.retrieval.text.id_dropout,
        "backbone_rate": recipe.retrieval.backbone.rate,
    }
    if recipe.retrieval.model == "llm-id":
        known["backbone_config"] = describe_backbone(recipe.retrieval)
    found = {}
    for stage, config in ((RETRIEVE, recipe.retrieval), (RANK, recipe.ranker)):
        if config is not None:
            names = inspect.signature(_MODELS[stage][config.model][0]).parameters
            offered = known | config.model_dump()
            arguments = {name: offered[name] for name in names if name in offered}
            found[stage] = Blueprint(stage, config.model, arguments)
    return found
