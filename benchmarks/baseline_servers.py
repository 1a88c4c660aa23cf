"""What a team would write by hand around the same model: plain FastAPI routes with no extras.

They leave out what Rankline does besides: excluding seen items, unknown ids, limits and batching.
"""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RETRIEVE, flattened
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.encoding import EVENT_FIELDS

SETTINGS_VARIABLE = "BASELINE"

Model = Callable[[Arrays], Awaitable[Any]]


class Request(BaseModel):
    history: list[str]
    k: int = 10


class Item(BaseModel):
    id: str
    score: float


class Reply(BaseModel):
    items: list[Item]


def _eager(release: Release, settings: dict[str, Any]) -> Model:
    import torch

    from rankline_training.recommender.run import Run

    torch.set_num_threads(settings["threads"])
    graph = Run.open(Path(settings["run"])).eager().graphs[RETRIEVE]

    async def call(inputs: Arrays) -> Any:
        with torch.inference_mode():
            return graph(*map(torch.from_numpy, flattened(inputs).values()))

    return call


def _onnx(release: Release, settings: dict[str, Any]) -> Model:
    from rankline_server.engines.runners import load_onnx

    session = load_onnx(release.model_file(RETRIEVE), settings["threads"])

    async def call(inputs: Arrays) -> Any:
        return session.run(["items", "scores"], flattened(inputs))

    return call


def _grpc(release: Release, settings: dict[str, Any]) -> Model:
    # Rankline's own client, which takes about a quarter of the CPU of tritonclient's.
    from rankline_server.engines.triton.client import TensorClient

    client, name = TensorClient(settings["triton_url"]), release.manifest.tensor_models[RETRIEVE]

    async def call(inputs: Arrays) -> Any:
        outputs = await client.infer(name, inputs)
        return outputs["items"], outputs["scores"]

    return call


def create() -> FastAPI:
    """For `uvicorn --factory`. Its workers take their settings from the environment."""
    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    release = Release.live(Path(settings["repository"]))
    model = {"eager": _eager, "onnx": _onnx, "grpc": _grpc}[settings["kind"]](release, settings)
    catalogue, longest = release.pipeline.catalogue, release.manifest.settings.max_length
    app = FastAPI()

    @app.post("/v1/retrieve", response_model=Reply)
    async def retrieve(request: Request) -> Any:
        history = request.history[-longest:]
        events = np.zeros((1, len(history), EVENT_FIELDS), np.int64)
        events[0, :, 0] = [catalogue.index[item_id] for item_id in history]
        outputs = await model({"events": events, "sizes": np.array([[len(history), request.k]])})
        # In Triton, a batch mate such as the supervisor's trial request may want a longer list.
        pairs = zip(*(output[0][: request.k].tolist() for output in outputs[:2]), strict=True)
        return {"items": [{"id": catalogue.ids[item], "score": score} for item, score in pairs]}

    @app.get("/pid")
    async def pid() -> int:
        return os.getpid()

    return app
