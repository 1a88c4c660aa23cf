"""Logs, runs and servers that tests of several packages share. Imports are lazy, because the
kernel tests also run on machines that have only torch."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BUNDLED = ROOT / "rankline" / "data" / "online-retail"
TOOLS = ROOT / "build" / "tools"
DAY = 86_400
# A cloud client with no keys would ask the machine's metadata service for some.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "FSSPEC_GCS_TOKEN": "anon"}


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that skips, unless it names the GPU"
    )


def refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"{reason} (--no-skips)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    """A test that starts Triton in this process needs no mark: its refusal to start is the skip."""
    error = call.excinfo
    if error and error.typename == "ServingError" and str(error.value) == triton_obstacle():
        call.excinfo = pytest.CallInfo.from_call(skip_without_triton, call.when).excinfo
    return refuse_skip((yield), item.config)


def triton_obstacle():
    from rankline_server.supervisor.triton import install

    return install.obstacle()


def skip_without_triton():
    if reason := triton_obstacle():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def needs_triton():
    skip_without_triton()


@pytest.fixture(scope="session")
def needs_torchrec():
    if importlib.util.find_spec("torchrec") is None:
        pytest.skip("TorchRec is not installed. It has builds for Linux only.")


@pytest.fixture(scope="session")
def eventually():
    """Polls until a condition gives something true, and returns that."""

    def wait_until(condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.03)
        return result

    return wait_until


@pytest.fixture(scope="session")
def program():
    """Finds an outside program, or skips the test."""

    def find(name):
        places = os.pathsep.join(map(str, (TOOLS / "sbin", TOOLS / "bin", os.environ["PATH"])))
        if (found := shutil.which(name, path=places)) is None:
            pytest.skip(f"{name} is neither in build/tools nor on PATH.")
        return found

    return find


@pytest.fixture(scope="session")
def with_items():
    """The run that `export --items` would publish."""
    from rankline_contract.catalogue.items import Catalogue
    from rankline_training.export import new_items

    def grown(run, file, folder, say):
        catalogue = Catalogue.open(run.folder)
        table = new_items.read_item_file(run, catalogue, file, say)
        return new_items.with_items(run, catalogue, table, folder, say)

    return grown


@pytest.fixture(scope="session")
def retail_log():
    """A sixth of the real customers."""
    import polars as pl

    from rankline_training.reading import read_events

    frame = read_events(BUNDLED / "events.csv.xz").frame
    return frame.filter(pl.col("user").cast(pl.Int64) % 6 == 0)


@pytest.fixture(scope="session")
def retail_run(retail_log, tmp_path_factory):
    import rankline

    return rankline.train(
        retail_log,
        tmp_path_factory.mktemp("retail") / "run",
        items=BUNDLED / "items.csv.xz",
        users=BUNDLED / "users.csv.xz",
        settings={
            "refit": False,
            "retrieval": {"epochs": 1, "max_length": 32, "width": 32},
            "ranker": {"epochs": 3, "keep": "always"},
        },
        quiet=True,
    )


@pytest.fixture(scope="session")
def repositories(retail_run, tmp_path_factory):
    """The same run in each format. Tests must not change these."""
    import rankline

    root = tmp_path_factory.mktemp("repositories")
    for model_format in ("onnx", "torchscript"):
        rankline.export(retail_run, root / model_format, format=model_format)
    return {path.name: path for path in root.iterdir()}


@pytest.fixture
def repository(repositories, tmp_path):
    """A copy to change or damage."""
    return shutil.copytree(repositories["onnx"], tmp_path / "repository")


@pytest.fixture(scope="session")
def ring_log():
    """Each user walks a ring of items, a step or two a day, so order alone predicts the next."""
    import numpy as np
    import polars as pl

    def make(users=200, items=60, seed=0):
        random, rows = np.random.default_rng(seed), []
        for user in range(users):
            steps = random.choice([1, 2], random.integers(6, 20), p=[0.8, 0.2])
            start = 1_600_000_000 + int(random.integers(100)) * DAY
            for day, place in enumerate(random.integers(items) + steps.cumsum()):
                rows.append((f"u{user}", f"i{place % items}", start + day * DAY))
        return pl.DataFrame(rows, ["user", "item", "time"], orient="row")

    return make


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `rankline` in this process, and returns its exit code, output and errors."""
    from rankline.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rankline", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return run


@dataclass
class Served:
    process: subprocess.Popen
    url: str
    grpc_url: str | None
    log: Path


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Starts the real `rankline serve` on free loopback ports."""

    @contextlib.contextmanager
    def started(repository, *options):
        if "triton" in options:
            skip_without_triton()
        log = tmp_path_factory.mktemp("serve") / "log"
        arguments = ["--repository", repository, "--port", "0", "--triton-grpc-port", "0"]
        # On a busy machine, a slow answer is no fault. A test's own options come later, and win.
        arguments += [
            "--workers",
            1,
            "--max-wait",
            60,
            "--deadline",
            60,
            "--triton-timeout",
            30,
            *options,
        ]
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "rankline", "serve", *map(str, arguments)],
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + 120
            while not (url := re.search(r"Serving release \d+ at (\S+)", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            grpc_url = re.search(r"gRPC is at (\S+),", log.read_text())
            yield Served(process, url[1], grpc_url and grpc_url[1], log)
        finally:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
                pytest.fail(f"The server did not stop. Its log:\n{log.read_text()}")

    return started


@pytest.fixture(scope="session")
def click_log():
    """A click needs the advert to suit the site, which no sum of single features can tell."""
    import numpy as np
    import polars as pl

    def make(rows=6_000, seed=0, first_user=0):
        random = np.random.default_rng(seed)
        site, advert = random.integers(12, size=(2, rows))
        price, user = random.lognormal(2, 1, rows), first_user + random.zipf(1.3, rows) % 300
        tags = [random.choice(list("abcdef"), random.integers(4), replace=False) for _ in site]
        logit = np.where((site + advert) % 2, 1.0, -2.0) - 0.6 * (np.log(price) - 2)
        logit += [0.8 * ("a" in own) for own in tags]
        return pl.DataFrame(
            {
                "impression": [f"x{seed}-{row}" for row in range(rows)],
                "click": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8),
                "site": [f"s{n}" for n in site],
                "advert": [f"a{n}" for n in advert],
                "visitor": [f"u{n}" for n in user],
                "tags": ["|".join(own) or None for own in tags],
                "price": pl.Series(price.round(2)).set(pl.Series(random.random(rows) < 0.1), None),
            }
        )

    return make


@pytest.fixture(scope="session")
def s3_server(program, eventually, tmp_path_factory):
    """SeaweedFS, with the bucket `shop`. Gives its process and the variables that lead to it."""
    import s3fs

    from rankline_server.common.ports import free_port

    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    keys = [{"accessKey": "reader", "secretKey": "hunter2"}]
    identities = [{"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write"]}]
    identities += [{"name": "anonymous", "actions": ["Read:public"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command = [program("weed"), "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-master.telemetry=false", "-master.raftHashicorp", "-s3", "-s3.config=s3.json"]
    command += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    command += ["-volume.max=32", "-master.volumeSizeLimitMB=64", "-master.electionTimeout=1s"]
    for part in ("master", "volume", "filer"):
        command += [f"-{part}.port={free_port()}", f"-{part}.port.grpc={free_port()}"]
    url = f"http://127.0.0.1:{port}"
    store = s3fs.S3FileSystem(key="reader", secret="hunter2", endpoint_url=url)

    def is_ready():
        with contextlib.suppress(Exception):
            for bucket in ("shop", "public"):
                store.makedirs(bucket, exist_ok=True)
                store.pipe(f"{bucket}/ready", b"yes")
            return True

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        eventually(is_ready)
        yield (
            process,
            {
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": "reader",
                "AWS_SECRET_ACCESS_KEY": "hunter2",
                "AWS_REGION": "us-east-1",
            },
        )
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in (s3_server[1] | {"AWS_ALLOW_HTTP": "true"}).items():
        monkeypatch.setenv(name, value)
    return s3_server[0]
