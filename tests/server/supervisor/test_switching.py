"""A running server takes up what is promoted, and refuses what it cannot serve."""

import json
import subprocess
import sys

import pytest

from rankline_releases.repository import Repository


@pytest.fixture(scope="module", params=["local", "triton"])
def running(request, run_site):
    with run_site("--engine", request.param, "--workers", 2) as site:
        yield site


@pytest.fixture
def site(running, eventually):
    running.point_at(1)
    eventually(lambda: running.serves(1) and not running.metric("rankline_release_behind"))
    return running


def switches(site):
    return site.log().count("Switched to release")


def test_ten_switches_under_load_fail_nothing_and_mix_nothing(site, eventually):
    labels = ["", "gRPC "] if site.grpc_url else [""]
    earlier = len(site.log())
    with site.under_load(grpc=bool(site.grpc_url)) as outcomes:
        for turn in range(10):
            done, name = switches(site), "21"[turn % 2]
            Repository.at(site.root).roll_back() if turn % 2 else site.promote(2)
            eventually(lambda done=done: switches(site) > done)
            for key in (label + name for label in labels):
                seen = outcomes[key]
                eventually(lambda key=key, seen=seen: outcomes[key] > seen + 4)
    assert set(outcomes) == {label + name for label in labels for name in "12"}

    # Nothing is left of the release that was served five times in between.
    for worker in site.workers():
        maps = [entry.path for entry in worker.memory_maps(grouped=False)]
        assert sum(path.endswith("recommend/1/catalogue.safetensors") for path in maps) == 1
        assert not [path for path in maps if "/recommend/2/" in path or "r2.history" in path]
    if site.grpc_url:
        eventually(lambda: len(site.processes("triton_python_backend_stub")) == 3)
        assert site.serves(1)
    assert "starting again" not in site.log()[earlier:]


def newer(content):
    return json.dumps(json.loads(content) | {"format_version": 99}).encode()


@pytest.mark.parametrize(
    ("file", "change", "resealed", "reason"),
    [
        ("r2_retrieve/1/model.onnx", lambda old: old[:-9], False, "checksum differs"),
        ("recommend/2/manifest.json", newer, False, "format version 99"),
        ("r2_retrieve/1/model.onnx", lambda old: old[:99], True, "not a usable ONNX model"),
        ("r2.history", lambda old: old[:99], False, "r2.history is damaged"),
    ],
    ids=["checksum", "newer", "tensor model", "snapshot"],
)
def test_a_bad_release_is_refused_once_and_taken_up_when_repaired(
    site, eventually, file, change, resealed, reason
):
    refusals, start = site.metric("rankline_release_refusals_total"), len(site.log())
    with site.damaged(file, change, resealed), site.under_load(bool(site.grpc_url)) as outcomes:
        site.point_at(2)
        eventually(lambda: reason in site.log()[start:])
        eventually(lambda: reason in site.call("/v1/releases")[1])
        assert site.serves(1)
        assert site.metric("rankline_release_refusals_total") == refusals + 1
        assert site.log()[start:].count("Refused release 2, and release 1 stays") == 1
    assert {outcome.removeprefix("gRPC ") for outcome in outcomes} == {"1"}
    eventually(lambda: site.serves(2))
    eventually(lambda: reason not in site.call("/v1/releases")[1])


def test_an_unusable_live_file_changes_nothing(site, eventually):
    live = site.root / "live.json"
    valid = live.read_bytes()
    mishaps = {
        "live.json is damaged": lambda: live.write_text("{"),
        "live.json is missing": live.unlink,
        "live.json has format version 99": lambda: live.write_bytes(newer(valid)),
        "a release of 'score'": lambda: site.point_at(1, "score"),
        "7/manifest.json is missing": lambda: site.point_at(7),
    }
    for reason, mishap in mishaps.items():
        mishap()
        eventually(lambda reason=reason: reason in site.log())
        eventually(lambda: site.metric("rankline_release_behind"))
        assert site.serves(1)


def test_a_refusal_holds_when_workers_and_triton_restart(site, eventually):
    refusals = site.metric("rankline_release_refusals_total")
    with site.damaged("r2_retrieve/1/model.onnx", lambda old: old[:-1]):
        site.point_at(2)
        eventually(lambda: site.metric("rankline_release_refusals_total") > refusals)
        victims = site.workers() + site.processes(r"^\S*/tritonserver ")
        for process in victims:
            process.kill()
        eventually(lambda: len(set(site.workers()) - set(victims)) == 2 == len(site.workers()))
        eventually(lambda: site.serves(1))
        assert site.metric("rankline_worker_restarts_total") == 2
        assert site.metric("rankline_release_refusals_total") == refusals + 1
        site.point_at(1)


@pytest.mark.parametrize("running", ["triton"], indirect=True)
def test_two_exports_at_once_both_land_and_the_later_is_served(site, tiny_runs, eventually):
    export = [sys.executable, "-m", "rankline", "export", "--force", "--repository", site.root]
    jobs = [subprocess.Popen([*export, run], stdout=subprocess.PIPE) for run in tiny_runs]
    for job, like in zip(jobs, "12", strict=True):
        number = job.communicate()[0].decode().split()[2].rstrip(",")
        site.answers[number] = site.answers[like]
    assert sorted(site.answers) == ["1", "2", "3", "4"]
    eventually(lambda: site.serves(4))
    assert Repository.at(site.root).roll_back() == 3
    eventually(lambda: site.serves(3))
