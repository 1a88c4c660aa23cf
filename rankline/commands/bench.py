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
            text="The server to measure. By default it is the gateway at http://127.0.0.1:8080, "
            "or with -m, Triton's gRPC port at 127.0.0.1:8001.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        _target(
            "--model-name",
            "-m",
            metavar="NAME",
            text="The Triton model to call. With an http:// address, it is a route such as "
            "retrieve.",
        ),
    ] = None,
    protocol: Annotated[
        str | None,
        _target(
            "--protocol",
            "-i",
            metavar="NAME",
            text="The protocol of a bare HOST:PORT: http for the gateway, or grpc for Triton.",
        ),
    ] = None,
    version: Annotated[
        str, _target("--model-version", "-x", metavar="N", text="The Triton model's version.")
    ] = "",
    headers: Annotated[
        list[str] | None,
        _target(
            "--header",
            "-H",
            metavar="NAME:VALUE",
            text="A header to send with each request. Repeatable.",
        ),
    ] = None,
    triton_url: Annotated[
        str | None,
        _target(
            metavar="HOST:PORT",
            text="The Triton behind the gateway, to report its queue and compute times.",
        ),
    ] = None,
    repository: Annotated[
        Path | None,
        _requests(
            metavar="DIR", text="Send the real requests that export saved in this repository."
        ),
    ] = None,
    input_data: Annotated[
        Path | None,
        _requests(
            metavar="FILE",
            text="Send these requests: JSON in perf_analyzer's format, or a .jsonl file with one "
            "HTTP body on each line.",
        ),
    ] = None,
    batch_size: Annotated[
        int,
        _requests(
            "--batch-size", "-b", metavar="N", text="The samples in each gRPC or /v1/score request."
        ),
    ] = 1,
    concurrency_range: Annotated[
        str | None,
        _load(
            metavar="RANGE",
            text="How many requests to keep in flight, as a list such as 1,4,16 or as "
            "START:END:STEP. The default is 1.",
        ),
    ] = None,
    request_rate_range: Annotated[
        str | None,
        _load(
            metavar="RANGE",
            text="How many requests to send a second, however slow the replies are, as a list or "
            "as START:END:STEP. With --p99-budget, LOW:HIGH bounds the search.",
        ),
    ] = None,
    request_distribution: Annotated[
        str,
        _load(metavar="NAME", text="How requests are spaced at a given rate: constant or poisson."),
    ] = "constant",
    p99_budget: Annotated[
        float | None,
        _load(
            metavar="MS",
            text="Search for the highest rate whose p99 latency is within this budget.",
        ),
    ] = None,
    max_in_flight: Annotated[
        int,
        _load(
            metavar="N",
            text="At a given rate, the most requests in flight. Others wait, and the wait counts "
            "as latency.",
        ),
    ] = 256,
    seed: Annotated[int, _load(metavar="N", text="The random seed for Poisson arrivals.")] = 0,
    warmup: Annotated[
        float, _method(metavar="MS", text="How long each level of load runs before it is timed.")
    ] = 1000,
    measurement_interval: Annotated[
        float,
        _method(
            "--measurement-interval",
            "-p",
            metavar="MS",
            text="The length of each measurement window.",
        ),
    ] = 1000,
    stability_percentage: Annotated[
        float,
        _method(
            "--stability-percentage",
            "-s",
            metavar="N",
            text="A level is stable when three windows in a row agree within this percentage.",
        ),
    ] = 10,
    max_trials: Annotated[
        int,
        _method(
            "--max-trials", "-r", metavar="N", text="The most windows to measure at each level."
        ),
    ] = 10,
    percentile: Annotated[
        float | None,
        _method(
            metavar="N", text="Judge stability by this percentile of latency instead of the mean."
        ),
    ] = None,
    timeout: Annotated[
        float,
        _method(metavar="MS", text="A request with no reply in this time counts as an error."),
    ] = 10_000,
    max_p99: Annotated[
        float | None, _limit(metavar="MS", text="Fail if the p99 latency of any level is higher.")
    ] = None,
    min_throughput: Annotated[
        float | None,
        _limit(metavar="N", text="Fail if even the best level has a lower throughput."),
    ] = None,
    max_error_rate: Annotated[
        float | None,
        _limit(
            metavar="SHARE",
            text="Fail if a larger share of requests, from 0 to 1, ends in an error.",
        ),
    ] = None,
    max_fallback_rate: Annotated[
        float | None,
        _limit(
            metavar="SHARE",
            text="Fail if a larger share of replies, from 0 to 1, comes from a fallback.",
        ),
    ] = None,
    check_answers: Annotated[
        bool,
        _limit(
            "--check-answers",
            text="Fail if an answer under load differs from the one given at rest.",
        ),
    ] = False,
    csv_file: Annotated[
        Path | None,
        _output(
            "--latency-report-file",
            "-f",
            metavar="FILE",
            text="Write the results as CSV, in perf_analyzer's format.",
        ),
    ] = None,
    plot_file: Annotated[
        Path | None,
        _output("--plot", metavar="FILE", text="Plot the results in a .png, .svg or .pdf file."),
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
