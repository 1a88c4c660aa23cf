"""`rankline bench`: the load tester."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from rankline_contract.errors import ConfigError


def _panel(title: str) -> Any:
    def option(*flags: str, metavar: str | None = None, text: str) -> Any:
        return typer.Option(*flags, metavar=metavar, help=text, rich_help_panel=title)

    return option


_target, _requests, _load = _panel("Target"), _panel("Requests"), _panel("Load")
_method, _limit, _output = _panel("Method"), _panel("Thresholds (exit code 1)"), _panel("Output")


def bench(
    url: Annotated[
        str | None,
        _target(
            "--url",
            "-u",
            metavar="URL",
            text="The gateway (http://127.0.0.1:8080), or with -m Triton's gRPC port "
            "(127.0.0.1:8001).",
        ),
    ] = None,
    model: Annotated[
        str | None,
        _target(
            "--model-name",
            "-m",
            metavar="NAME",
            text="A Triton model, or with an http:// address a route such as retrieve.",
        ),
    ] = None,
    protocol: Annotated[
        str | None,
        _target("--protocol", "-i", metavar="NAME", text="http for the gateway, grpc for Triton."),
    ] = None,
    version: Annotated[
        str, _target("--model-version", "-x", metavar="N", text="The Triton model's version.")
    ] = "",
    headers: Annotated[
        list[str] | None, _target("--header", "-H", metavar="NAME:VALUE", text="Repeatable.")
    ] = None,
    triton_url: Annotated[
        str | None,
        _target(metavar="HOST:PORT", text="The Triton behind the gateway, for its timings."),
    ] = None,
    repository: Annotated[
        Path | None, _requests(metavar="DIR", text="Send the real requests that export saved.")
    ] = None,
    input_data: Annotated[
        Path | None,
        _requests(metavar="FILE", text="perf_analyzer's JSON, or .jsonl with a body a line."),
    ] = None,
    batch_size: Annotated[
        int,
        _requests(
            "--batch-size", "-b", metavar="N", text="Samples in a gRPC or /v1/score request."
        ),
    ] = 1,
    concurrency_range: Annotated[
        str | None, _load(metavar="RANGE", text="Requests in flight: 1,4,16 or a range, 1:9:2.")
    ] = None,
    request_rate_range: Annotated[
        str | None, _load(metavar="RANGE", text="Requests a second, written the same way.")
    ] = None,
    request_distribution: Annotated[
        str, _load(metavar="NAME", text="constant or poisson arrivals.")
    ] = "constant",
    p99_budget: Annotated[
        float | None, _load(metavar="MS", text="Search for the highest rate with this p99.")
    ] = None,
    max_in_flight: Annotated[
        int, _load(metavar="N", text="At a rate, further requests wait their turn.")
    ] = 256,
    seed: Annotated[int, _load(metavar="N", text="For Poisson arrivals.")] = 0,
    warmup: Annotated[float, _method(metavar="MS", text="Untimed load before each level.")] = 1000,
    measurement_interval: Annotated[
        float, _method("--measurement-interval", "-p", metavar="MS", text="A window's length.")
    ] = 1000,
    stability_percentage: Annotated[
        float,
        _method("--stability-percentage", "-s", metavar="N", text="How far windows may differ."),
    ] = 10,
    max_trials: Annotated[
        int, _method("--max-trials", "-r", metavar="N", text="The most windows for a level.")
    ] = 10,
    percentile: Annotated[
        float | None, _method(metavar="N", text="Compare windows by this latency, not the mean.")
    ] = None,
    timeout: Annotated[float, _method(metavar="MS", text="A later reply is an error.")] = 10_000,
    max_p99: Annotated[float | None, _limit(metavar="MS", text="At every level.")] = None,
    min_throughput: Annotated[float | None, _limit(metavar="N", text="At the best level.")] = None,
    max_error_rate: Annotated[float | None, _limit(metavar="SHARE", text="From 0 to 1.")] = None,
    max_fallback_rate: Annotated[float | None, _limit(metavar="SHARE", text="From 0 to 1.")] = None,
    check_answers: Annotated[
        bool, _limit("--check-answers", text="Answers under load must equal those given at rest.")
    ] = False,
    csv_file: Annotated[
        Path | None,
        _output("--latency-report-file", "-f", metavar="FILE", text="perf_analyzer's CSV."),
    ] = None,
    plot_file: Annotated[
        Path | None, _output("--plot", metavar="FILE", text="A .png, .svg or .pdf plot.")
    ] = None,
    as_json: Annotated[bool, _output("--json", text="Print JSON only.")] = False,
) -> None:
    """Measure the throughput and latency of the gateway, or of any Triton model."""
    from rankline_client.bench.command import BenchCommand, choose_target
    from rankline_client.bench.limits import Limits
    from rankline_client.bench.method import Method
    from rankline_client.bench.samples import read_expected

    data = input_data or repository
    if data is None or (input_data and repository):
        raise ConfigError("Say what to send, with either --repository DIR or --input-data FILE.")
    run = BenchCommand(
        target=choose_target(
            data,
            url=url,
            protocol=protocol,
            model=model,
            version=version,
            batch_size=batch_size,
            headers=headers or [],
            triton_url=triton_url,
        ),
        method=Method(
            warmup_ms=warmup,
            measurement_interval_ms=measurement_interval,
            max_trials=max_trials,
            stability_percentage=stability_percentage,
            percentile=percentile,
            request_distribution=request_distribution,
            timeout_ms=timeout,
            max_in_flight=max_in_flight,
            seed=seed,
        ),
        limits=Limits(
            max_p99_ms=max_p99,
            min_throughput=min_throughput,
            max_error_rate=max_error_rate,
            max_fallback_rate=max_fallback_rate,
        ),
        concurrency_range=concurrency_range,
        rate_range=request_rate_range,
        p99_budget=p99_budget,
        expected=read_expected(data),
        check_answers=check_answers,
        as_json=as_json,
        csv_file=csv_file,
        plot_file=plot_file,
    )
    raise typer.Exit(run.execute())
