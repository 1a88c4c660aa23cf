"""Test the kernels on a GPU, time them against eager PyTorch and torch.compile, and write a CSV.

    python benchmarks/kernels.py

`make gpu-check` runs it too, and on a machine where Rankline is not installed.
"""

from __future__ import annotations

import argparse
import csv
import gc
import io
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / folder) for folder in ("contract", "kernels", "releases", "training")]
sys.path[1:1] = SOURCES

import torch  # noqa: E402
import torch._inductor.config  # noqa: E402
import triton  # noqa: E402
from kernels_cases import CASES as OPERATIONS  # noqa: E402
from kernels_cases import FORCED, OURS, Case  # noqa: E402
from step_cases import STEPS  # noqa: E402

from rankline_contract.base.files import write_text  # noqa: E402

CASES = [*OPERATIONS, *STEPS]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--confcutdir", "tests/kernels"]
# bfloat16 baselines round their intermediates. A different formula would be off by far more.
LARGEST_DIFFERENCE = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/kernels-<GPU>.csv")
    parser.add_argument("--only", default="", help="time only the cases whose name holds this")
    for step in ("tests", "compiling", "timing"):
        parser.add_argument(f"--skip-{step}", action="store_true")
    parser.add_argument("--compile-case", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = [number for number, case in enumerate(CASES) if options.only in case.name]
    if not chosen:
        parser.error(f"No case matches. Choose from: {'; '.join(case.name for case in CASES)}")
    if not torch.cuda.is_available() or triton.knobs.runtime.interpret:
        parser.error(
            "This needs a GPU, and TRITON_INTERPRET unset. Otherwise run: pytest tests/kernels"
        )

    # Compiled code is shared with the warm-up processes. Their timings, on a busy GPU, are not.
    torch._inductor.config.autotune_local_cache = False
    if options.compile_case is not None:
        case = CASES[options.compile_case]
        for variant in case.variants:
            if variant in (OURS, FORCED) or "compiled" in variant:
                case.build(variant)()
        return 0

    started = time.monotonic()
    gpu = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower())
    out = options.out or ROOT / "benchmarks" / "results" / f"kernels-{gpu}.csv"
    out.parent.mkdir(parents=True, exist_ok=True)
    passed = prepare([] if options.skip_compiling else chosen, run_tests=not options.skip_tests)
    print(f"Tested and compiled in {time.monotonic() - started:.0f} s.", flush=True)
    if not passed:
        print("The tests failed, so nothing was timed.", file=sys.stderr)
        return 1
    if options.skip_timing:
        return 0
    rows = [row for number in chosen for row in measure(CASES[number])]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(out, text.getvalue())
    print(f"Wrote {out} after {time.monotonic() - started:.0f} s.")
    wrong = [row for row in rows if not float(row["difference"] or 0) <= LARGEST_DIFFERENCE]
    for row in wrong:
        print(f"{row['case']}: {row['variant']} disagrees with the kernel.", file=sys.stderr)
    return 1 if wrong else 0


def python(arguments: list[str]) -> subprocess.CompletedProcess[str]:
    paths = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
    single = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment = {**os.environ, "PYTHONPATH": paths, **single}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def prepare(cases: list[int], run_tests: bool) -> bool:
    """Run the tests and fill the compilers' caches. Both are bound by the CPU, so use all of it."""
    workers = min(os.cpu_count() or 1, 16)
    shards = range(workers) if run_tests else []
    with ThreadPoolExecutor(workers + workers // 2) as pool:
        tests = [
            pool.submit(python, [*PYTEST, "tests/kernels", f"--shard={shard}/{workers}"])
            for shard in shards
        ]
        # A case that fails here fails again, in plain sight, when it is timed.
        for number in cases:
            pool.submit(python, [__file__, f"--compile-case={number}"])
    results = [test.result() for test in tests]
    for result in results:
        report = result.stdout + result.stderr
        print(report if result.returncode else result.stdout.splitlines()[-1])
    return not any(result.returncode for result in results)


def measure(case: Case) -> list[dict[str, Any]]:
    rows, expected = [], None
    for variant in case.variants:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        figures = dict.fromkeys(("median_ms", "p20_ms", "p80_ms", "peak_mib", "difference"), "")
        try:
            result, measured = measure_step(case, variant)
        except torch.OutOfMemoryError:
            figures["median_ms"] = "out of memory"
        else:
            figures |= measured
            if variant == OURS:
                expected = result
            elif case.repeatable and expected is not None:
                figures["difference"] = f"{(result - expected).norm() / expected.norm():.1e}"
        print(f"{case.name:66} {variant:17}", *(f"{x:>8}" for x in figures.values()), flush=True)
        rows.append({"case": case.name, "variant": variant, **figures, **machine()})
    return rows


def measure_step(case: Case, variant: str) -> tuple[torch.Tensor, dict[str, str]]:
    step = case.build(variant)
    result = step().flatten()[: 1 << 20].to("cpu", torch.float64)
    quantiles = triton.testing.do_bench(step, warmup=100, rep=400, quantiles=(0.5, 0.2, 0.8))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    times = zip(("median_ms", "p20_ms", "p80_ms"), quantiles, strict=True)
    return result, {**{name: f"{value:.3f}" for name, value in times}, "peak_mib": f"{peak:.0f}"}


def machine() -> dict[str, str]:
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": str(torch.version.cuda),
        "date": datetime.now(timezone.utc).date().isoformat(),
    }


if __name__ == "__main__":
    sys.exit(main())
