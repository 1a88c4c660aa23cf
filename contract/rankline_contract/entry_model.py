"""The Triton model `recommend` or `score`: raw values in, answers out.

It needs NumPy and nothing else, as in NVIDIA's stock container, and FAISS for a release's index.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .base.arrays import Arrays
from .base.tensor_calls import TENSOR_OUTPUTS, drive
from .catalogue.changed_attributes import ChangedAttributes
from .catalogue.offer import Offer
from .clicks.second_stage import read_goals
from .errors import RequestError, ScoreError, ServingError
from .manifest.release import CLICK, Release
from .recommender.raw_tensors import read_queries, write_answers


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(arguments["model_repository"])
        self.release = Release(folder.parent, folder.name, int(arguments["model_version"]))
        self._answer = self._score if self.release.kind == CLICK else self._recommend
        self._followed: list[Offer | ChangedAttributes] = []
        if self.release.kind != CLICK:
            self._followed.append(self.release.follow_offer())
        if self.release.manifest.scoring:
            apply = self.release.items.apply_changes
            self._followed.append(ChangedAttributes(self.release.repository, apply))

    def execute(self, requests: list[Any]) -> list[Any]:
        """All requests share each tensor call. One that is malformed or scores NaN fails alone."""
        for file in self._followed:
            file.refresh()
        responses: list[Any] = [None] * len(requests)
        accepted = {}
        for place, request in enumerate(requests):
            try:
                accepted[place] = self._read({t.name(): t.as_numpy() for t in request.inputs()})
            except RequestError as error:
                responses[place] = _failure(error, triton.TritonError.INVALID_ARG)
        for place, response in zip(accepted, self._responses(list(accepted.values())), strict=True):
            responses[place] = response
        return responses

    def _responses(self, requests: list[Any]) -> list[Any]:
        try:
            answers = self._answer(requests) if requests else []
        except ServingError as error:
            if isinstance(error, ScoreError) and len(requests) > 1:
                return [self._responses([request])[0] for request in requests]
            return [_failure(error, triton.TritonError.UNAVAILABLE) for _ in requests]
        return [triton.InferenceResponse(_tensors(outputs)) for outputs in answers]

    def _read(self, inputs: Arrays) -> Any:
        if self.release.kind == CLICK:
            return self.release.scorer.encode_tensors(inputs)
        queries = read_queries(inputs, self.release.pipeline)
        read_goals(inputs, queries, self.release.pipeline)
        return queries

    def _recommend(self, requests: list[Any]) -> list[Arrays]:
        queries = [query for rows in requests for query in rows]
        answers = iter(drive(self.release.pipeline.recommend(queries), self._call))
        name = self.release.name
        return [write_answers(rows, [next(answers) for _ in rows], name) for rows in requests]

    def _score(self, requests: list[Any]) -> list[Arrays]:
        name, scorer = self.release.name.encode(), self.release.scorer
        label_names = np.array([[label.encode() for label in scorer.schema.label_names]], object)
        return [
            {
                "scores": np.ascontiguousarray(scores[:, :1]),
                "labels": scores,
                "label_names": label_names,
                "release": np.full((len(scores), 1), name, object),
            }
            for scores in drive(scorer.score(requests), self._call)
        ]

    def _call(self, stage: str, inputs: Arrays) -> Arrays:
        response = triton.InferenceRequest(
            model_name=self.release.manifest.tensor_models[stage],
            inputs=_tensors(inputs),
            requested_output_names=list(TENSOR_OUTPUTS[stage]),
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise ServingError(response.error().message())
        # Copies, since the response's shared memory is released with it.
        return {tensor.name(): np.array(tensor.as_numpy()) for tensor in response.output_tensors()}


def _tensors(arrays: Arrays) -> list[Any]:
    return [triton.Tensor(name, array) for name, array in arrays.items()]


def _failure(error: Exception, code: Any) -> Any:
    return triton.InferenceResponse([], triton.TritonError(str(error), code))
