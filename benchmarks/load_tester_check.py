"""Compares `rankline bench` with perf_analyzer (gRPC) and wrk (HTTP) on one running release.

    apt-get install wrk
    python benchmarks/load_tester_check.py --repository model_repository

The tools take turns with the same requests, at a concurrency that saturates the server. The exit
code is 1 if the medians of throughput or of p50 are more than 15% apart.
"""

from __future__ import annotations

import argparse
import csv
import importlib.metadata
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rankline_client import Client
from rankline_client.bench import read_bodies
from rankline_contract.errors import RanklineError
from rankline_contract.manifest.release import REQUESTS_FILE, Release
from rankline_server.common.ports import free_port

TOLERANCE = 0.15
SECONDS = 3
RANKLINE = [sys.executable, "-m", "rankline"]
TOOLS = Path(__file__).resolve().parent.parent / "build" / "perf_analyzer"
# This wheel's perf_analyzer runs on an older glibc than the perf-analyzer package needs.
PERF_ANALYZER_WHEEL = "tritonclient==2.50.0"

WRK_SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Figures(NamedTuple):
    throughput: float
    p50_ms: float
    p99_ms: float


def run(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env={**os.environ, **variables}, capture_output=True, text=True, timeout=300
    )
    if done.returncode:
        raise RanklineError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def fetch_perf_analyzer() -> Path:
    """Take the binary from NVIDIA's wheel, and two libraries from the Triton that is installed."""
    binary = TOOLS / "perf_analyzer"
    if not binary.exists():
        pip = [sys.executable, "-m", "pip"]
        run(*pip, "download", "--no-deps", "--only-binary=:all:", "-d", TOOLS, PERF_ANALYZER_WHEEL)
        with zipfile.ZipFile(next(TOOLS.glob("tritonclient-*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if name.endswith("/bin/perf_analyzer")]
            if not names:
                raise RanklineError("NVIDIA has no perf_analyzer here. Give --perf-analyzer PATH.")
            binary.write_bytes(wheel.read(names[0]))
        binary.chmod(0o755)
    for file in importlib.metadata.files("nvidia-pytriton") or ():
        for library in ("libb64.so.0d", "libcudart.so.12"):
            if file.name.startswith(library.partition(".")[0] + "-"):
                (TOOLS / library).unlink(missing_ok=True)
                (TOOLS / library).symlink_to(file.locate())
    return binary


def ours(options: list[object], data: Path, concurrency: int) -> Figures:
    load = ["--input-data", data, "--concurrency-range", concurrency, "--max-error-rate", 0]
    windows = ["--warmup", 300, "-p", SECONDS * 1000 / 3, "-r", 3]
    report = run(*RANKLINE, "bench", *options, *load, *windows, "--json")
    (result,) = json.loads(report)["results"]
    return Figures(*(result[name] for name in Figures._fields))


def perf_analyzer(
    binary: Path, options: list[object], data: Path, concurrency: int, scratch: Path
) -> Figures:
    report = scratch / "perf_analyzer.csv"
    load = ["--input-data", data, "--concurrency-range", concurrency, "--async"]
    # Its windows last 1.2 times the interval, and any three are to pass as stable.
    windows = ["-p", round(SECONDS * 1000 / 3 / 1.2), "-s", 999]
    libraries = os.pathsep.join(filter(None, [str(TOOLS), os.environ.get("LD_LIBRARY_PATH")]))
    run(binary, *options, *load, *windows, "-f", report, LD_LIBRARY_PATH=libraries)
    (row,) = csv.DictReader(report.read_text().splitlines())
    latencies = (float(row[f"{name} latency"]) / 1000 for name in ("p50", "p99"))
    return Figures(float(row["Inferences/Second"]), *latencies)


def wrk(url: str, data: Path, concurrency: int, scratch: Path) -> Figures:
    script, bodies = scratch / "bodies.lua", scratch / "bodies.jsonl"
    script.write_text(WRK_SCRIPT)
    lines = (json.dumps(body, separators=(",", ":")) for body in read_bodies(data))
    bodies.write_text("\n".join(lines))
    output = run("wrk", "-t1", f"-c{concurrency}", f"-d{SECONDS}s", "-s", script, url, "--", bodies)
    throughput, p50, p99, errors = map(float, output.splitlines()[-1].split())
    if errors:
        raise RanklineError(f"wrk met errors:\n{output}")
    return Figures(throughput, p50 / 1000, p99 / 1000)


def compare(protocol: str, tools: dict[str, Callable[[], Figures]], rounds: int) -> bool:
    """Print a table row for each tool, ours first, and one for their ratio."""
    runs: dict[str, list[Figures]] = {name: [] for name in tools}
    for number in range(rounds):
        # Turning the order round cancels a steady drift in the machine's speed.
        for name in list(tools)[:: -1 if number % 2 else 1]:
            runs[name].append(tools[name]())
    medians = []
    for name, figures in runs.items():
        median = Figures(*map(statistics.median, zip(*figures, strict=True)))
        medians.append(median)
        print(
            f"| {protocol} | {name} | {median.throughput:,.0f} ({min(figures).throughput:,.0f} to "
            f"{max(figures).throughput:,.0f}) | {median.p50_ms:.2f} | {median.p99_ms:.2f} |"
        )
    ratio = Figures(*(mine / theirs for mine, theirs in zip(*medians, strict=True)))
    print(f"| {protocol} | ratio | " + " | ".join(f"{r:.2f}" for r in ratio) + " |", flush=True)
    return max(abs(ratio.throughput - 1), abs(ratio.p50_ms - 1)) <= TOLERANCE


@contextmanager
def serving(repository: Path, log: Path) -> Iterator[tuple[str, str]]:
    """Start the gateway and Triton, and yield their addresses."""
    port, grpc_port = free_port(), free_port()
    options = ["--engine", "triton", "--port", str(port), "--triton-grpc-port", str(grpc_port)]
    options += ["--workers", "1", "--user-cache", "0"]
    command = [*RANKLINE, "serve", "--repository", str(repository), *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            with Client(f"http://127.0.0.1:{port}") as client:
                while not client.ready():
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RanklineError(f"The server did not start:\n{log.read_text()}")
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        finally:
            server.terminate()


def check(repository: Path, binary: Path | None, concurrency: int, rounds: int) -> bool:
    if not shutil.which("wrk"):
        raise RanklineError("wrk is not installed. On Debian or Ubuntu: apt-get install wrk")
    model = Release.live(repository).manifest.entry_model
    binary = binary or fetch_perf_analyzer()
    load = (repository / REQUESTS_FILE, concurrency)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with serving(repository, scratch / "server.log") as (gateway, triton):
            grpc: list[object] = ["-i", "grpc", "-u", triton, "-m", model]
            route = f"{gateway}/v1/recommend"
            pairs = {
                "gRPC": {
                    "`rankline bench`": partial(ours, grpc, *load),
                    "perf_analyzer": partial(perf_analyzer, binary, grpc, *load, scratch),
                },
                "HTTP": {
                    "`rankline bench`": partial(ours, ["-u", route], *load),
                    "wrk": partial(wrk, route, *load, scratch),
                },
            }
            print("| Protocol | Tool | Requests/s (range) | p50 ms | p99 ms |\n" + "|---" * 5 + "|")
            agreed = [compare(protocol, tools, rounds) for protocol, tools in pairs.items()]
    return all(agreed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repository", type=Path, required=True, help="made by `rankline export`")
    parser.add_argument("--perf-analyzer", type=Path, help="default: download one into build/")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=4, choices=range(1, 101), metavar="N")
    options = parser.parse_args()
    try:
        agreed = check(
            options.repository, options.perf_analyzer, options.concurrency, options.rounds
        )
    except RanklineError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"\nThe tools {'agree within' if agreed else 'differ by more than'} {TOLERANCE:.0%}.")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
