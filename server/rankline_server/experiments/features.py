"""What the impression log records of a list, for a ranker to learn from: all as it was then."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import orjson

from rankline_contract.clicks.second_stage import ClickPipeline, history_features
from rankline_contract.recommender.query import Answer, Query

from ..loading.release import LoadedRelease

_MOST_KEPT = 100_000
_NOTHING = orjson.Fragment("{}")
_written: WeakKeyDictionary[LoadedRelease, dict[int, orjson.Fragment]] = WeakKeyDictionary()


def features_as_shown(
    loaded: LoadedRelease, query: Query, answer: Answer, context: dict[str, Any] | None
) -> dict[str, Any]:
    items = loaded.catalogue.look_up(answer.item_ids)[0]
    # Unknown candidates come last.
    known = items[items >= 0]
    history = history_features(query.history, answer.user_vector, known, loaded.catalogue)
    features: dict[str, Any] = {
        "history": orjson.Fragment(orjson.dumps(history, option=orjson.OPT_SERIALIZE_NUMPY)),
        "attributes": _attributes(loaded, known),
    }
    if context:
        features["context"] = context
    if query.rules is not None and query.rules.offset:
        features["offset"] = query.rules.offset
    return features


def _attributes(loaded: LoadedRelease, items: np.ndarray) -> list[orjson.Fragment]:
    """Without free text, which no click model reads. Each item's are kept until one changes."""
    pipeline, attributes = loaded.pipeline, loaded.catalogue.attributes
    if (written := _written.get(loaded)) is None:
        written = _written[loaded] = (kept := dict[int, orjson.Fragment]())
        attributes.on_change.append(lambda item: kept.pop(item, None))
    if len(written) > _MOST_KEPT:
        written.clear()
    if new := [item for item in items.tolist() if item not in written]:
        rows = (
            pipeline.values_of(new)
            if isinstance(pipeline, ClickPipeline)
            else map(attributes.of, new)
        )
        for item, row in zip(new, rows, strict=True):
            plain = {
                n: v for n, v in row.items() if n not in (attributes.title_name, *attributes.prose)
            }
            written[item] = orjson.Fragment(orjson.dumps(plain)) if plain else _NOTHING
    return [written[item] for item in items.tolist()]
