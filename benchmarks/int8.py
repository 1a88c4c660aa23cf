"""What `export --int8` does to a run's size, speed and quality: python -m benchmarks.int8 RUN"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from itertools import product
from pathlib import Path

from threadpoolctl import threadpool_limits

import rankline
from rankline_contract.manifest.release import MODEL_FILES, Release
from rankline_contract.recommender.query import Query
from rankline_server.engines.engine import LocalEngine
from rankline_training.export.recommender import MEASUREMENTS_FILE

_USERS = 1_000


def median_milliseconds(releases: list[Release]) -> list[float]:
    """Of `retrieve` on one thread. The releases take turns, so that they share any noise."""
    engines, snapshot = list(map(LocalEngine, releases)), releases[0].open_snapshot()
    seconds: list[list[float]] = [[] for _ in releases]
    for user in range(min(len(snapshot), _USERS)):
        turns = list(zip(releases, engines, seconds, strict=True))
        for release, engine, spent in turns[:: 1 if user % 2 else -1]:
            started = time.perf_counter()
            engine.run_now(release.pipeline.retrieve([Query(snapshot.at(user))]))
            spent.append(time.perf_counter() - started)
    return [1_000 * statistics.median(spent) for spent in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        releases = {}
        for model_format, weights in product(MODEL_FILES, ("float32", "int8")):
            repository = Path(scratch, f"{model_format}-{weights}")
            rankline.export(
                run, repository, format=model_format, int8=weights == "int8", quiet=True
            )
            releases[model_format, weights] = Release.live(repository)
        print("| Format | Weights | Retrieval model, MB | Retrieve, ms |\n|---|---|---|---|")
        for model_format in MODEL_FILES:
            pair = {name: each for (kind, name), each in releases.items() if kind == model_format}
            for weights, spent in zip(pair, median_milliseconds(list(pair.values())), strict=True):
                model = pair[weights].model_file(pair[weights].pipeline.settings.first_stage)
                size = model.stat().st_size / 1e6
                print(f"| {model_format} | {weights} | {size:.2f} | {spent:.3f} |")
        print(json.loads(next(repository.rglob(MEASUREMENTS_FILE)).read_text())["int8"])


if __name__ == "__main__":
    main()
