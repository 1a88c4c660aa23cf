"""What `rankline bench` does with its options."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

from rankline_contract.base.files import write_text
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import CLICK, ENTRY_MODELS, RECOMMENDER, Manifest
from rankline_contract.recommender.baselines import POPULAR

from ..protocol.urls import DEFAULT_GRPC_URL, DEFAULT_URL, split_http_url
from .gateway import HttpTarget
from .limits import Limits
from .method import Method
from .plotting import check_plot_path, plot
from .reports import level_table, to_csv, triton_table
from .results import Measurement
from .running import answers, check_levels, highest_rate, sweep
from .samples import in_batches, read_bodies, read_samples, score_columns
from .target import SOURCES, Outputs, Target
from .triton import GrpcTarget

FORMAT_VERSION = 1
MISSED, INTERRUPTED = 1, 130
_MOST_LEVELS = 1_000


def choose_target(
    data: Path,
    *,
    url: str | None,
    protocol: str | None,
    model: str | None,
    version: str,
    batch_size: int,
    headers: Sequence[str],
    triton_url: str | None,
) -> Target:
    if any(":" not in header for header in headers):
        raise ConfigError("Write each header as 'Name: value'.")
    named = {name.strip(): value.strip() for name, _, value in (h.partition(":") for h in headers)}
    over_grpc = _protocol(url, protocol, model) == "grpc"
    usual = ENTRY_MODELS[RECOMMENDER if score_columns(data) is None else CLICK]
    if over_grpc:
        if triton_url:
            raise ConfigError("--triton-url goes with the gateway. Over gRPC, -u is enough.")
        return GrpcTarget(
            url or DEFAULT_GRPC_URL,
            model or usual,
            read_samples(data),
            version=version,
            batch_size=batch_size,
            headers=named,
            sources=_sources(data),
        )
    base = split_http_url(url or DEFAULT_URL)
    address = base.geturl() + (f"/v1/{model or usual}" if model or not base.path else "")
    if version or (batch_size != 1 and not address.endswith(f"/{ENTRY_MODELS[CLICK]}")):
        raise ConfigError(
            "-b and -x go with a Triton model, and -b with /v1/score too. Give its gRPC address "
            "and -m."
        )
    bodies = read_bodies(data) if batch_size == 1 else in_batches(read_bodies(data), batch_size)
    return HttpTarget(
        address,
        bodies,
        headers=named,
        triton_url=triton_url,
        batch_size=batch_size,
        sources=_sources(data),
    )


def _sources(data: Path) -> tuple[str, ...]:
    """Popular items are no fallback where the release is meant to serve them."""
    if data.is_dir() and (live := read_live(data)):
        manifest = Manifest.read(data / live.entry_model / str(live.number))
        if manifest.kind == RECOMMENDER and manifest.settings.baseline == POPULAR:
            return (POPULAR,)
    return SOURCES


def _protocol(url: str | None, asked: str | None, model: str | None) -> str:
    if asked and asked.lower() not in ("http", "grpc"):
        raise ConfigError(f"The protocol must be http or grpc, not {asked!r}.")
    if asked:
        return asked.lower()
    if url and "://" in url:
        return "grpc" if url.startswith("grpc://") else "http"
    return "grpc" if model else "http"


def parse_levels(text: str, flag: str) -> list[float]:
    """Read `start[:end[:step]]`, or a list such as `1,4,16`."""
    numbers = _numbers(text, ":" if ":" in text else ",")
    if numbers and ":" not in text:
        return numbers
    if len(numbers) in (2, 3):
        start, end, step = [*numbers, 1.0][:3]
        if step > 0 and 0 <= (steps := (end - start) / step) < _MOST_LEVELS:
            return [round(start + n * step, 9) for n in range(int(steps + 1e-9) + 1)]
    raise ConfigError(
        f"{flag} cannot be {text!r}. Write start:end:step, rising by at most {_MOST_LEVELS:,} "
        "steps, or a list such as 1,4,16."
    )


def parse_bounds(text: str) -> tuple[float, float]:
    numbers = _numbers(text, ":")
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        raise ConfigError(f"For a search, write --request-rate-range as low:high, not {text!r}.")
    check_levels([], numbers)
    return numbers[0], numbers[1]


def _numbers(text: str, separator: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(separator)]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


@dataclass(kw_only=True)
class BenchCommand:
    """One use of the command: measures, shows and saves the results, and gives the exit code."""

    target: Target
    method: Method
    limits: Limits
    concurrency_range: str | None
    rate_range: str | None
    p99_budget: float | None
    expected: Sequence[Outputs] | None
    check_answers: bool
    as_json: bool
    csv_file: Path | None
    plot_file: Path | None
    results: list[Measurement] = field(default_factory=list)
    best: Measurement | None = None

    def execute(self) -> int:
        self._check_options()
        if not self.target.varied:
            _note("Warning: every request is the same, which flatters any cache.")
        try:
            missed = self._sweep() if self.p99_budget is None else self._search(self.p99_budget)
        except KeyboardInterrupt:
            self._report(["The run was interrupted."])
            return INTERRUPTED
        self._report(missed)
        return MISSED if missed else 0

    def _check_options(self) -> None:
        if self.concurrency_range and (self.rate_range or self.p99_budget is not None):
            raise ConfigError(
                "--concurrency-range goes with neither --request-rate-range nor --p99-budget. "
                "Choose one kind of load."
            )
        if self.plot_file:
            check_plot_path(self.plot_file)
        for file in filter(None, (self.csv_file, self.plot_file)):
            special = file.exists() and not file.is_file()
            if special or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
                raise ConfigError(f"Cannot write {file}. Name a file in a writable folder.")

    def _expected(self) -> Sequence[Outputs] | None:
        if self.expected is None and self.check_answers:
            _note(f"Recording {self.target.size:,} answers to check against, one at a time.")
            self.expected = answers(self.target, method=self.method)
        return self.expected

    def _sweep(self) -> list[str]:
        rates = parse_levels(self.rate_range, "--request-rate-range") if self.rate_range else []
        counts = [] if rates else parse_levels(self.concurrency_range or "1", "--concurrency-range")
        check_levels(counts, rates)
        sweep(
            self.target,
            concurrency=counts,
            rates=rates,
            method=self.method,
            expected=self._expected(),
            progress=self._show,
        )
        return self.limits.missed(self.results)

    def _search(self, budget: float) -> list[str]:
        # A server that sheds load must not pass for a fast one.
        limits = replace(
            self.limits,
            max_p99_ms=budget,
            max_error_rate=self.limits.max_error_rate or 0,
            max_fallback_rate=self.limits.max_fallback_rate or 0,
        )
        self.best = highest_rate(
            self.target,
            limits,
            bounds=parse_bounds(self.rate_range) if self.rate_range else None,
            method=self.method,
            expected=self._expected(),
            progress=self._show,
        )
        if self.best is None:
            lowest = self.results[-1]
            return [f"No rate met the budget of {budget:g} ms.", *limits.missed([lowest])]
        self._print(f"Highest rate with p99 within {budget:g} ms: {self.best.label}")
        wrong = [result for result in self.results if result.wrong]
        return self.limits.missed([self.best]) + Limits().missed(wrong)

    def _show(self, result: Measurement) -> None:
        if not self.results:
            self._print(f"{self.target.name}, {self.target.size:,} samples")
        self._print(level_table(result, with_head=not self.results), triton_table(result))
        self.results.append(result)
        for warning in result.warnings:
            _note(f"Warning at {result.label}: {warning}")

    def _print(self, *parts: str | Table) -> None:
        # So wide that no figure is cut to fit a narrow terminal.
        console = Console(stderr=self.as_json, width=10_000, markup=False, emoji=False)
        console.print(*parts, highlight=False)

    def _report(self, missed: list[str]) -> None:
        for miss in missed:
            _note(f"Failed: {miss}")
        if self.as_json:
            report = {
                "format_version": FORMAT_VERSION,
                "target": self.target.name,
                "samples": self.target.size,
                "answers_checked": self.expected is not None,
                "method": asdict(self.method),
                "results": [result.to_json() for result in self.results],
                "highest_rate": self.best.request_rate if self.best else None,
                "missed": missed,
            }
            print(json.dumps(report, indent=1, allow_nan=False))
        try:
            if self.csv_file and self.results:
                driven = self.target.model if isinstance(self.target, GrpcTarget) else None
                write_text(self.csv_file, to_csv(self.results, driven))
            if self.plot_file and any(result.p99_ms < math.inf for result in self.results):
                plot({self.target.name: self.results}, self.plot_file)
        except OSError as error:
            raise StorageError(f"Cannot save the results: {error}.") from error


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
