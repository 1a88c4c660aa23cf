"""`make gpu-check`: every test and benchmark that needs a GPU, into one file of results."""

from __future__ import annotations

import argparse
import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from rankline_contract.base.files import write_json

from . import gpu_serving

_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/training/gpu"]


def speed_ups(table: Path) -> dict[str, float]:
    """Of each case as it is dispatched, over the quickest baseline that had the memory to run."""
    times: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(table.read_text().splitlines()):
        if row["variant"] != "triton" and row["median_ms"] != "out of memory":
            times.setdefault(row["case"], {})[row["variant"]] = float(row["median_ms"])
    ours = {case: own.pop("rankline", float("inf")) for case, own in times.items()}
    return {case: round(min(own.values()) / ours[case], 2) for case, own in times.items() if own}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="a folder")
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses it"
    )
    options, started = parser.parse_args(), time.monotonic()
    device, has_gpu = options.device, options.device == "cuda"
    if has_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. `make test` checks the GPU path without one.")
    machine = torch.cuda.get_device_name() if has_gpu else "CPU"
    slug = re.sub(r"\W+", "-", machine.lower())
    results: dict[str, Any] = {
        "gpu": machine,
        "date": str(date.today()),
        "cuda": torch.version.cuda,
    }
    results |= {name: version(name) for name in ("torch", "triton", "numpy")}
    options.out.mkdir(parents=True, exist_ok=True)

    def note(name: str, value: Any) -> Any:
        """At once, so that a run that is cut short leaves what it had."""
        results.update({name: value, "seconds": round(time.monotonic() - started)})
        write_json(options.out / f"gpu-{slug}.json", results)
        print(f"{name}: {value}", flush=True)
        return value

    with tempfile.TemporaryDirectory() as scratch:
        folder, table = Path(scratch), options.out.absolute() / f"kernels-{slug}.csv"
        # Compiling is bound by the CPU, and shares the time of the tests and the training.
        kernels = [sys.executable, "benchmarks/kernels.py", "--out", str(table)]
        single = os.environ | {"OMP_NUM_THREADS": "1"}
        jobs = {"recipes": subprocess.Popen(_PYTEST, env=single)}
        if has_gpu:
            jobs["kernels"] = subprocess.Popen([*kernels, "--skip-timing"])
        gpu_serving.prepare(folder, device, options.items)
        found = note("differences from the CPU", gpu_serving.differences(folder, device))
        passed = [not d > gpu_serving.TOLERANCE for d in found.values() if isinstance(d, float)]
        passed += [note(f"the {name}' tests pass", not job.wait()) for name, job in jobs.items()]
        for each in dict.fromkeys(("cpu", device)):
            name = f"{options.items:,} items on {each}, requests a second"
            note(name, gpu_serving.capacity(folder / "large", each))
        if has_gpu:
            timing = subprocess.run([*kernels, "--skip-tests", "--skip-compiling"], check=False)
            passed.append(note("the baselines agree", not timing.returncode))
            note("speed-ups", speed_ups(table))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
