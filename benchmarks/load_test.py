"""`make load-test`: fails on an error, a wrong answer or a gross slowdown, never on a time.

A quickly trained release is loaded on both engines. Answers under load must equal those given one
at a time, and throughput is compared with bare FastAPI handlers measured in the same run.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import rankline
from rankline.commands.demo import DATA
from rankline_client.bench import HttpTarget, Measurement, Method, answers, read_bodies, sweep
from rankline_training.reading import read_events

from .servers import HEADERS, baseline_server, rankline_server

# The least share of the bare retrieval handler's throughput. Ranking is a second model call.
_LEAST_SHARE = {"retrieve": 0.4, "recommend": 0.15}
_METHOD = Method(warmup_ms=300, measurement_interval_ms=700, max_trials=3)
_QUICK = {"retrieval.epochs": 1, "ranker.epochs": 1, "ranker.keep": "always", "refit": False}


def _load(target: HttpTarget) -> Measurement:
    return sweep(target, concurrency=[16], method=_METHOD, expected=answers(target))[0]


def _problems(result: Measurement, share: float, least: float) -> list[str]:
    counts = {"errors": result.errors, "fallbacks": result.fallbacks, "wrong answers": result.wrong}
    found = [f"{count} {name}" for name, count in counts.items() if count]
    return found + ([f"below {least:.2f} of the bare handler"] if share < least else [])


def main() -> None:
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch, "repository")
        log = read_events(DATA / "events.csv.xz").frame.head(80_000)
        rankline.export(
            rankline.train(log, Path(scratch, "run"), settings=_QUICK, quiet=True), repository
        )
        bodies = read_bodies(repository)[:300]
        for engine, kind in (("local", "onnx"), ("triton", "grpc")):
            with (
                rankline_server(repository, engine) as ours,
                baseline_server(
                    kind=kind, repository=repository, triton_url=ours.triton_url
                ) as bare,
            ):
                plain = [
                    {"history": [event["item_id"] for event in body["history"]]} for body in bodies
                ]
                baseline = _load(HttpTarget(f"{bare.url}/v1/retrieve", plain, headers=HEADERS))
                for route, least in _LEAST_SHARE.items():
                    result = _load(HttpTarget(f"{ours.url}/v1/{route}", bodies, headers=HEADERS))
                    share = result.throughput / baseline.throughput
                    problems = _problems(result, share, least) + _problems(baseline, 1, 0)
                    failed |= bool(problems)
                    print(
                        f"/v1/{route}, {engine}: {result.throughput:,.0f} a second, {share:.2f} "
                        f"of the bare handler: {', '.join(problems) or 'ok'}"
                    )
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
