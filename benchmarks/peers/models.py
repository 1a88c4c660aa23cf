"""A release's ONNX files, with the contract's own features, so that every answer is the same.

A peer keeps posted events in its worker's memory, and has no store, key, limit or metric.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import TENSOR_OUTPUTS, drive, flattened
from rankline_contract.manifest.release import CLICK, Release
from rankline_contract.recommender.history import History
from rankline_contract.recommender.query import Query

REPOSITORY_VARIABLE = "PEER_REPOSITORY"


class Models:
    def __init__(self) -> None:
        self.release = release = Release.live(Path(os.environ[REPOSITORY_VARIABLE]))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._sessions = {
            stage: onnxruntime.InferenceSession(release.model_file(stage), options)
            for stage in release.manifest.inputs
        }
        self._posted: dict[str, list[int]] = defaultdict(list)
        if release.kind != CLICK:
            self._snapshot = release.open_snapshot()

    def call(self, stage: str, inputs: Arrays) -> Arrays:
        outputs = self._sessions[stage].run(None, flattened(inputs))
        return dict(zip(TENSOR_OUTPUTS[stage], outputs, strict=True))

    def post(self, events: list[dict[str, str]]) -> None:
        index = self.release.pipeline.catalogue.index
        for event in events:
            self._posted[event["user_id"]].append(index[event["item_id"]])

    def recommend(self, users: list[str]) -> list[list[dict[str, Any]]]:
        queries = [Query(self.history(user), time=int(time.time())) for user in users]
        return [
            [{"id": id_, "score": score} for id_, score in zip(a.item_ids, a.scores, strict=True)]
            for a in drive(self.release.pipeline.recommend(queries), self.call)
        ]

    def score(self, columns: dict[str, list[Any]]) -> list[float]:
        scorer = self.release.scorer
        return drive(scorer.score([scorer.encode_rows(columns)]), self.call)[0][:, 0].tolist()

    def history(self, user: str) -> History:
        past, posted = self._snapshot.find(user), self._posted.get(user)
        return History(np.append(past.items, np.array(posted, np.int32))) if posted else past
