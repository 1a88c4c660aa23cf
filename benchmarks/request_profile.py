"""Where a request's time goes, each step timed in process, and the floor of its arithmetic."""

from __future__ import annotations

import json
import math
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from pydantic_core import from_json
from threadpoolctl import threadpool_limits

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import drive, flattened
from rankline_contract.manifest.release import CLICK, Release
from rankline_server.engines.engine import LocalEngine
from rankline_server.http.lists import query_of
from rankline_server.http.schemas import ListRequest
from rankline_server.loading.release import LoadedRelease

_SIDE = 512


def profile(repository: Path, bodies: list[Any], route: str, batch: int) -> dict[str, int]:
    """Mean microseconds a request of each step, in the quickest of five passes."""
    release = Release.live(repository)
    engine = LocalEngine(release)
    loaded, texts = LoadedRelease(release, engine), list(map(json.dumps, bodies))
    operation = getattr(release.scorer if release.kind == CLICK else release.pipeline, route)
    passes: list[Counter[str]] = []
    calls: list[tuple[str, Arrays]] = []

    def timed(step: str, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        passes[-1][step] += time.perf_counter() - started
        return result

    def read(text: str) -> Any:
        if release.kind == CLICK:
            return release.scorer.encode_rows(from_json(text, cache_strings="keys")["columns"])
        return query_of(loaded, ListRequest.model_validate_json(text))

    def model(stage: str, inputs: Arrays) -> Arrays:
        if len(passes) == 1:
            calls.append((stage, inputs))
        return timed(f"{stage} model", engine.call, stage, inputs)

    with threadpool_limits(1):
        for _ in range(5):
            passes.append(spent := Counter())
            for start in range(0, len(texts), batch):
                jobs = [timed("parse", read, text) for text in texts[start : start + batch]]
                timed("pipeline", drive, operation(jobs), model)
            spent["pipeline"] -= sum(s for step, s in spent.items() if step.endswith("model"))
    best = dict(min(passes, key=Counter.total))
    operations = sum(_operations(release, stage, calls) for stage in release.manifest.inputs)
    best["products at the peak rate"] = operations / _peak_rate()
    return {step: round(seconds / len(texts) * 1e6) for step, seconds in best.items()}


def _session(model: Path | bytes, profile_in: str = "") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling, options.profile_file_prefix = bool(profile_in), f"{profile_in}/"
    return onnxruntime.InferenceSession(model, options)


def _operations(release: Release, stage: str, calls: list[tuple[str, Arrays]]) -> int:
    """The multiplications and additions of the model's matrix products."""
    with tempfile.TemporaryDirectory() as folder:
        session = _session(release.model_file(stage), folder)
        for called, inputs in calls:
            if called == stage:
                session.run(None, flattened(inputs))
        events = json.loads(Path(session.end_profiling()).read_text())
    total = 0
    for node in (event["args"] for event in events if event["cat"] == "Node"):
        if node["op_name"].endswith(("MatMul", "Gemm")):
            (left,), (result,) = (node[f"{end}put_type_shape"][0].values() for end in ("in", "out"))
            total += 2 * math.prod(result) * left[-1]
    return total


def _peak_rate() -> float:
    """Operations a second, of one core on a large product."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> square (float[{_SIDE}, {_SIDE}] x) => '
        f"(float[{_SIDE}, {_SIDE}] y) {{ y = MatMul(x, x) }}"
    )
    session, x = _session(model.SerializeToString()), np.ones((_SIDE, _SIDE), np.float32)
    return (
        2 * _SIDE**3 / min(timeit.repeat(lambda: session.run(None, {"x": x}), number=1, repeat=50))
    )
