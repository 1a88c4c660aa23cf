import csv
import itertools
import json
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from rankline_client.bench import HttpTarget, plot, sweep
from rankline_client.bench.command import choose_target
from rankline_client.bench.results import TritonTimes
from rankline_contract.errors import ConfigError, DataError

PERF_ANALYZER_COLUMNS = (
    "Concurrency,Inferences/Second,Client Send,Network+Server Send/Recv,Server Queue,"
    "Server Compute Input,Server Compute Infer,Server Compute Output,Client Recv,"
    "p50 latency,p90 latency,p95 latency,p99 latency"
)


@pytest.fixture
def data(input_data):
    return input_data([{"history": ["a"]}, {"history": ["b", "c"]}])


def test_a_sweep_gives_json_csv_and_a_plot(server, run_bench, data, tmp_path):
    files = ["-f", tmp_path / "out.csv", "--plot", tmp_path / "out.png"]
    run = run_bench(
        server.url, "--repository", data.parent, "--concurrency-range", "1:3:2", "--json", *files
    )
    assert run.exit_code == 0
    report = json.loads(run.stdout)
    assert report["target"] == f"{server.url}/v1/recommend"
    assert [result["concurrency"] for result in report["results"]] == [1, 3]
    assert server.seen[0] == ("/v1/recommend", {"history": ["a"]})

    text = (tmp_path / "out.csv").read_text()
    assert text.startswith(PERF_ANALYZER_COLUMNS + ",")
    by_throughput = sorted(report["results"], key=lambda result: result["throughput"])
    for row, result in zip(csv.DictReader(text.splitlines()), by_throughput, strict=True):
        assert int(row["Concurrency"]) == result["concurrency"]
        assert int(row["p99 latency"]) == round(result["p99_ms"] * 1000)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("threshold", "miss"),
    [
        (["--max-error-rate", "1", "--max-fallback-rate", "1", "--max-p99", "1e6"], None),
        (["--max-error-rate", "0"], "requests failed, over"),
        (["--max-fallback-rate", "0.01"], "got a fallback"),
        (["--max-p99", "1"], "over 1 ms"),
        (["--min-throughput", "1e6"], "best throughput"),
    ],
)
def test_thresholds_set_the_exit_code(server, run_bench, data, threshold, miss):
    good, fallback = (200, server.listing(["a"])), (200, server.listing([], source="popular"))
    replies = itertools.cycle([good, (500, {}), fallback])
    server.answer = lambda *_: time.sleep(0.002) or next(replies)
    run = run_bench(server.url, "--input-data", data, "--concurrency-range", "3", *threshold)
    failures = [line for line in run.stderr.splitlines() if line.startswith("Failed:")]
    assert run.exit_code == len(failures) == bool(miss)
    assert all(miss in failure for failure in failures)


@pytest.mark.parametrize("mixes_up", [False, True])
def test_answers_that_change_under_load_fail_the_run(server, run_bench, data, mixes_up):
    def answer(path, body):
        loaded = len(server.seen) > 4
        return 200, server.listing(["mixed up"] if loaded and mixes_up else body["history"])

    server.answer = answer
    run = run_bench(server.url, "--input-data", data, "--check-answers")
    assert run.exit_code == mixes_up
    assert ("answers were wrong" in run.stderr) == mixes_up


def test_validation_data_is_checked_unasked(server, run_bench, input_data):
    file = input_data([{"history": ["x"]}], validation_data=[{"item_ids": {"content": ["a", "c"]}}])
    run = run_bench(server.url, "--input-data", file)
    assert run.exit_code == 1
    assert "item_ids is ['a', 'b'], not ['a', 'c']" in run.stderr
    assert "every request is the same" in run.stderr


def test_the_search_reports_a_rate_or_fails(server, run_bench, data):
    search = ["--input-data", data, "--json", "--request-rate-range", "2:4", "--p99-budget"]
    run = run_bench(server.url, *search, "1e6")
    report = json.loads(run.stdout)
    assert (run.exit_code, report["highest_rate"]) == (0, 4)
    assert [result["request_rate"] for result in report["results"]] == [2, 4]

    server.answer = lambda *_: time.sleep(0.01) or (200, server.listing(["a"]))
    run = run_bench(server.url, "--input-data", data, "--json", "--p99-budget", "5", "-p", "20")
    report = json.loads(run.stdout)
    assert (run.exit_code, report["highest_rate"]) == (1, None)
    assert report["missed"][0] == "No rate met the budget of 5 ms."


def test_an_interrupted_run_keeps_its_finished_levels(server, data, tmp_path):
    program = (
        "import signal, typer; from rankline.commands.bench import bench; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); typer.run(bench)"
    )
    options = ["-u", server.url, "--input-data", data, "-f", tmp_path / "out.csv"]
    options += ["--request-rate-range", "20:220", "--warmup", "0", "-p", "50", "-r", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, *options], **pipes) as process:
        assert "2 samples" in process.stdout.readline()
        process.stdout.readline()
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    with (tmp_path / "out.csv").open() as file:
        assert "20" in [row["Request Rate"] for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--concurrency-range", "1", "--request-rate-range", "5"], "one kind of load"),
        (["--p99-budget", "5", "--request-rate-range", "1:9:2"], "low:high"),
        (["--check-answers", "--concurrency-range", "0"], "concurrency must be"),
        (["--max-error-rate", "5"], "0 to 1"),
        (["-b", "2"], "Triton model"),
        (["-i", "smtp"], "http or grpc"),
        (["-i", "grpc"], "not a gRPC address"),
        (["-H", "no colon"], "Name: value"),
        (["--plot", "plot.txt"], ".png"),
        (["-f", "no such folder/out.csv"], "Cannot write"),
        (["--repository", "."], "either"),
    ],
)
def test_mistakes_are_refused_before_any_request(server, run_bench, data, arguments, message):
    with pytest.raises(ConfigError, match=message):
        run_bench(server.url, "--input-data", data, *arguments)
    assert server.seen == []


@pytest.mark.parametrize(
    ("url", "protocol", "model", "name"),
    [
        ("{}", None, None, "http://{}/v1/recommend"),
        ("http://{}/", None, "retrieve", "http://{}/v1/retrieve"),
        ("http://{}/shop", None, "rank", "http://{}/shop/v1/rank"),
        ("{}/predict", None, None, "http://{}/predict"),
        ("{}", "HTTP", "retrieve", "http://{}/v1/retrieve"),
        ("{}", None, "r1_rank", "grpc://{}/r1_rank"),
        ("grpc://{}", None, None, "grpc://{}/recommend"),
    ],
)
def test_the_address_and_the_model_choose_the_target(
    data, refusing_address, url, protocol, model, name
):
    others = {"version": "", "batch_size": 1, "headers": [], "triton_url": None}
    url = url.format(refusing_address)
    target = choose_target(data, url=url, protocol=protocol, model=model, **others)
    assert target.name == name.format(refusing_address)


def test_the_table_keeps_its_columns_and_names_stay_text(server, run_bench, data, monkeypatch):
    times = {"[bold]m[/x]:cat:\x1b[2J": TritonTimes(1, 2, 3, 4, 5, 6)}

    def sweep_with_times(target, progress, **options):
        for result in sweep(target, **options):
            progress(replace(result, throughput=1234.5, triton=times))

    monkeypatch.setattr("rankline_client.bench.command.sweep", sweep_with_times)
    monkeypatch.setenv("COLUMNS", "40")
    url = f"{server.url}/[red]:cat:"
    run = run_bench(url, "--input-data", data, "--concurrency-range", "1,2")
    title, head, first, breakdown, second, _ = run.stdout.splitlines()
    assert title == f"{url}, 2 samples"
    assert head.split()[:2] == ["Concurrency", "Answers/s"] and head.endswith("Wrong")
    assert [row.split()[:2] for row in (first, second)] == [["1", "1,234.5"], ["2", "1,234.5"]]
    assert len(head) == len(first) == len(second)
    assert breakdown.split()[:4] == ["[bold]m[/x]:cat:", "[2J", "queue", "3.00,"]


def test_plot_labels_stay_text(server, quick, tmp_path):
    results = sweep(HttpTarget(server.url, [{}]), concurrency=[1], method=quick())
    plot({"_costs $5 or $\\bad": results, "<b>": results}, tmp_path / "out.svg", title="$^^$")
    drawn = (tmp_path / "out.svg").read_text()
    assert "_costs $5 or $\\bad" in drawn and "<b>" not in drawn
    with pytest.raises(DataError, match="nothing to plot"):
        plot({"down": [replace(results[0], p99_ms=float("inf"))]}, tmp_path / "out.svg")
    assert (tmp_path / "out.svg").read_text() == drawn
