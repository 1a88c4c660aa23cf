"""Tiny releases with different vocabularies, and a server that is watched while they switch."""

import contextlib
import http.client
import json
import os
import re
import shutil
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_contract.base.files import checksum, write_json
from rankline_contract.manifest.live import Live
from rankline_releases import variants
from rankline_releases.repository import Repository

HISTORY = ["a3", "b7", "a4", "b8", "a5"]
SHORT_PAUSES = (
    "from rankline_server.common.background import Backoff\nBackoff.LONGEST_SECONDS = 0.2\n"
)


@pytest.fixture(scope="session")
def tiny_runs(ring_log, tmp_path_factory):
    """One with 60 items and a ranker, and one with 35 other items and none."""
    ranker = {"epochs": 1, "keep": "always", "max_users": 60}
    runs = []
    for letter, items, second_stage in (("a", 60, ranker), ("b", 35, None)):
        log = ring_log(60, items).with_columns(pl.col("item").str.replace("i", letter))
        settings = {
            "refit": False,
            "serve": "models",
            "candidates": 20,
            "retrieval": {"epochs": 1, "width": 8, "blocks": 1, "max_length": 8},
            "ranker": second_stage,
        }
        folder = tmp_path_factory.mktemp("tiny") / "run"
        runs.append(rankline.train(log, folder, settings=settings, quiet=True))
    return runs


@pytest.fixture(scope="session")
def two_releases(tiny_runs, tmp_path_factory):
    """Release 1 is live. Tests must not change it."""
    root = tmp_path_factory.mktemp("two") / "repository"
    rankline.export(tiny_runs[0], root)
    rankline.export(tiny_runs[1], root, promote=False)
    return root


@pytest.fixture(scope="session")
def answers(two_releases, tmp_path_factory):
    """What each release recommends for HISTORY, worked out with no server."""
    root = shutil.copytree(two_releases, tmp_path_factory.mktemp("answers") / "repository")
    found = {}
    for number in (1, 2):
        Repository.at(root).promote(number)
        found[str(number)] = rankline.load(root).recommend(history=HISTORY, k=5).ids
    assert {id_[0] for id_ in found["1"]} == {"a"} and {id_[0] for id_ in found["2"]} == {"b"}
    return found


class Site:
    """A repository and the `rankline serve` that runs on it."""

    def __init__(self, root, answers, eventually):
        self.root, self.answers, self._eventually = root, dict(answers), eventually
        self.server = self.grpc_url = None

    def promote(self, number):
        Repository.at(self.root).promote(number)

    def set_variant(self, name, number, share=None):
        """With none of the checks of the command."""

        def edit(live):
            live = variants.pointed(live, name, number)
            return live if share is None else variants.with_share(live, name, share)

        Repository.at(self.root).change(edit)

    def listing(self):
        return json.loads(self.call("/v1/releases")[1])

    def routes(self):
        return {row["variant"]: row["serving"] for row in self.listing()["variants"]}

    def point_at(self, number, entry_model="recommend"):
        """As a copy from another machine would, with none of the checks of `promote`."""
        write_json(self.root / "live.json", Live(entry_model, number, [1]).to_json())
        if entry_model == "recommend":
            Repository.at(self.root).follow_live()

    @contextlib.contextmanager
    def damaged(self, name, content, resealed=False):
        """`resealed` records the damaged file's checksum, so that only loading can tell."""
        path, manifest = self.root / name, self.root / "recommend/2/manifest.json"
        before = {file: file.read_bytes() for file in (path, manifest)}
        replace(path, content(before[path]))
        if resealed:
            recorded = json.loads(before[manifest])
            recorded["checksums"][name] = checksum(path)
            write_json(manifest, recorded)
        try:
            yield
        finally:
            for file, original in before.items():
                replace(file, original)

    def log(self):
        return self.server.log.read_text()

    def family(self):
        return psutil.Process(self.server.process.pid).children(recursive=True)

    def processes(self, mark):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                if re.search(mark, " ".join(process.cmdline())):
                    found.append(process)
        return found

    def workers(self):
        return self.processes("--multiprocessing-fork")

    def connect(self):
        return http.client.HTTPConnection(self.server.url.removeprefix("http://"), timeout=60)

    def call(self, path, body=None, connection=None, method=None):
        with contextlib.ExitStack() as stack:
            connection = connection or stack.enter_context(contextlib.closing(self.connect()))
            method = method or ("POST" if body else "GET")
            connection.request(method, path, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, connection=None, **fields):
        """The name of the release that gave its right answer, "popular", or what went wrong."""
        status, text = self.call("/v1/recommend", {"history": HISTORY, "k": 5} | fields, connection)
        if status != 200:
            return text
        reply = json.loads(text)
        if reply["source"] != "model":
            return reply["source"]
        right = self.answers[reply["release"]]
        foreign = [id_ for id_ in HISTORY if id_[0] != right[0][0]]
        found = [item["id"] for item in reply["items"]], reply["unknown_items"]
        return reply["release"] if found == (right, foreign) else text

    def ask_each_worker(self, **fields):
        """With the others paused, one worker alone can accept the connection."""
        workers, found = self.workers(), []
        for chosen in workers:
            others = [worker for worker in workers if worker is not chosen]
            try:
                for worker in others:
                    worker.suspend()
                    self._eventually(lambda w=worker: w.status() == psutil.STATUS_STOPPED)
                found.append(self.ask(**fields))
            finally:
                for worker in others:
                    worker.resume()
        return found

    def ask_grpc(self, client=None):
        with contextlib.ExitStack() as stack:
            client = client or stack.enter_context(triton.InferenceServerClient(self.grpc_url))
            history = triton.InferInput("history", [1, len(HISTORY)], "BYTES")
            history.set_data_from_numpy(np.array([HISTORY], object))
            try:
                result = client.infer("recommend", [history])
            except triton.InferenceServerException as error:
                return str(error)
        release = result.as_numpy("release").item().decode()
        ids = [id_.decode() for id_ in result.as_numpy("item_ids")[0, :5]]
        return release if ids == self.answers[release] else f"{release}: {ids}"

    def serves(self, number):
        name = str(number)
        return set(self.ask_each_worker()) == {name} and (
            not self.grpc_url or self.ask_grpc() == name
        )

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)$", self.call("/metrics")[1], re.MULTILINE)[1])

    @contextlib.contextmanager
    def under_load(self, grpc=False, **callers):
        """Counts the outcomes of requests that arrive throughout the block.

        Each of `callers` is a label for its outcomes, and more fields for its requests.
        """
        outcomes, stop, lock = Counter(), threading.Event(), threading.Lock()

        def keep_asking(label, connect, ask):
            with contextlib.closing(connect()) as connection:
                while not stop.wait(0.01):
                    try:
                        outcome = ask(connection)
                    except Exception as error:
                        outcome = repr(error)
                    with lock:
                        outcomes[label + outcome] += 1

        jobs = [("", self.connect, self.ask)] * (1 if callers else 4)
        for label, fields in callers.items():
            jobs += [(f"{label} ", self.connect, partial(self.ask, **fields))]
        if grpc:
            jobs += [("gRPC ", lambda: triton.InferenceServerClient(self.grpc_url), self.ask_grpc)]
        threads = [threading.Thread(target=keep_asking, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield outcomes
        finally:
            stop.set()
            for thread in threads:
                thread.join()


def replace(path: Path, content: bytes):
    scratch = path.with_name("scratch")
    scratch.write_bytes(content)
    scratch.replace(path)


@pytest.fixture(scope="session")
def new_site(two_releases, answers, eventually, tmp_path_factory):
    def make():
        root = shutil.copytree(two_releases, tmp_path_factory.mktemp("site") / "repository")
        return Site(root, answers, eventually)

    return make


@pytest.fixture(scope="session")
def run_site(new_site, serve):
    @contextlib.contextmanager
    def started(*options, site=None, prelude=""):
        """`prelude` is Python that the supervisor and each worker run first."""
        site = site or new_site()
        site.root.with_name("sitecustomize.py").write_text(SHORT_PAUSES + prelude)
        with contextlib.ExitStack() as stack:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PYTHONPATH", str(site.root.parent), prepend=os.pathsep)
                # Every request is to reach the models, so that it shows their faults.
                site.server = stack.enter_context(serve(site.root, "--user-cache", 0, *options))
            site.grpc_url = site.server.grpc_url
            yield site
        assert "Traceback" not in site.log()

    return started
