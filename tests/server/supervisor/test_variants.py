"""A server holds the release of every variant beside the live one."""

import json
import shutil

import pytest

import rankline
from rankline_contract.recommender.history import Snapshot
from rankline_releases.pruning.releases import prune
from rankline_releases.repository import Repository

MODEL = "r3_retrieve/1/model.onnx"
STUBS = r"triton_python_backend_stub \S*/r{}_"


@pytest.fixture(scope="module")
def three_releases(new_site, tiny_runs):
    """Release 3 answers as release 2 does."""
    root = new_site().root
    rankline.export(tiny_runs[1], root, promote=False, quiet=True)
    return root


@pytest.fixture(params=["local", "triton"])
def started(request, three_releases, new_site, run_site):
    site = new_site()
    shutil.copytree(three_releases, site.root, dirs_exist_ok=True)
    site.answers["3"] = site.answers["2"]
    site.set_variant("canary", 2, 1)
    site.set_variant("twin", 2)
    site.set_variant("late", 3)
    site.set_variant("same", None)
    (site.root / MODEL).rename(site.root / "aside")
    with run_site("--engine", request.param, "--workers", 2, site=site):
        yield site


@pytest.fixture
def site(started, eventually):
    """Release 1 is live, and all users are the canary's, on release 2."""
    (started.root / "aside").rename(started.root / MODEL)
    started.point_at(1)
    started.set_variant("canary", 2, 1)
    eventually(lambda: started.serves(1) and mapped(started, 3) == [0, 0])
    eventually(lambda: started.ask_each_worker(user_id="u") == ["2", "2"])
    return started


def mapped(site, number):
    """How often each worker has the release open."""
    file = f"recommend/{number}/catalogue.safetensors"
    maps = (worker.memory_maps(grouped=False) for worker in site.workers())
    return [sum(file in entry.path for entry in each) for each in maps]


def test_a_damaged_variant_is_refused_at_the_start_and_taken_up_when_repaired(started, eventually):
    site = started
    assert site.ask_each_worker(user_id="anyone") == ["2", "2"] and site.serves(1)
    assert site.routes() == {"live": "1", "canary": "2", "twin": "2", "late": None, "same": "1"}
    assert "model.onnx is missing" in site.listing()["refused"]["3"]
    assert site.log().count("Refused release 3 for the variant late") == 1
    assert site.metric("rankline_variants_behind") == 1
    assert site.metric("rankline_release_behind") == 0
    assert mapped(site, 1) == mapped(site, 2) == [1, 1]
    assert len(site.processes(STUBS.format(2))) == bool(site.grpc_url)

    (site.root / "aside").rename(site.root / MODEL)
    eventually(lambda: site.ask_each_worker(variant="late") == ["3", "3"])
    eventually(lambda: not site.listing()["refused"])
    assert site.metric("rankline_variants_behind") == 0


def test_item_changes_and_erasures_reach_every_release(site, eventually):
    def recommend(**request):
        return json.loads(site.call("/v1/recommend", request | {"variant": "canary"})[1])

    def change(available):
        body = {"items": [{"id": site.answers["2"][0], "available": available}]}
        assert site.call("/v1/items", body, method="PUT")[0] == 200

    change(False)
    offered = [item["id"] for item in recommend(history=["b7"], k=35, exclude_seen=False)["items"]]
    assert len(offered) == 34 and site.answers["2"][0] not in offered
    change(True)

    # The erasure reaches the runs that other tests share, so none of those may ask for this user.
    assert recommend(user_id="u5")["source"] == "model"
    assert site.call("/v1/users/u5", method="DELETE")[0] in (200, 202)
    assert recommend(user_id="u5")["source"] == "popular"
    eventually(lambda: "u5" not in Snapshot.open(site.root / "r2.history").user_ids())
    for worker in site.workers():
        eventually(lambda w=worker: not any("history (del" in m.path for m in w.memory_maps()))


def test_no_change_of_variants_fails_a_request(site, eventually):
    repository, grpc = Repository.at(site.root), bool(site.grpc_url)
    changes = [
        (lambda: site.set_variant("canary", 3), "1", "3"),
        (lambda: site.promote(3), "3", "3"),
        (repository.roll_back, "1", "1"),
        (lambda: site.set_variant("canary", 2), "1", "2"),
    ]
    with site.under_load(grpc, named={"variant": "canary"}, user={"user_id": "u"}) as outcomes:
        for change, live, canary in changes:
            change()
            for key in (live, f"named {canary}", f"user {canary}", *[f"gRPC {live}"] * grpc):
                seen = outcomes[key]
                eventually(lambda key=key, seen=seen: outcomes[key] > seen + 4)
    expected = {f"{label} {name}" for label in ("named", "user") for name in "123"}
    assert set(outcomes) == expected | {"1", "3"} | ({"gRPC 1", "gRPC 3"} if grpc else set())
    assert site.listing()["held"] and "starting again" not in site.log()


def test_a_variant_keeps_its_release_if_the_next_is_refused(site, eventually):
    with site.damaged(MODEL, lambda old: old[:-1]):
        site.set_variant("canary", 3)
        eventually(lambda: "checksum differs" in site.listing()["refused"].get("3", ""))
        assert site.ask_each_worker(user_id="u") == ["2", "2"]
        kept = prune(Repository.at(site.root), keep=1).kept
        assert kept[2] == ["a running server uses it"] and site.ask(user_id="u") == "2"
    eventually(lambda: site.ask_each_worker(user_id="u") == ["3", "3"])


def test_restarts_bring_variants_back_unless_their_files_are_damaged(site, eventually):
    site.set_variant("other", 3)
    eventually(lambda: site.ask_each_worker(variant="other") == ["3", "3"])
    with site.damaged(MODEL, lambda old: old[:-1]):
        victim = site.workers()[0]
        for process in (victim, *site.processes(r"^\S*/tritonserver ")):
            process.kill()
        eventually(lambda: len(site.workers()) == 2 and victim not in site.workers())
        eventually(lambda: site.ask_each_worker(user_id="u") == ["2", "2"] and site.serves(1))
        eventually(lambda: "3" in site.listing()["refused"] and mapped(site, 3) == [0, 0])
    eventually(lambda: site.ask_each_worker(variant="other") == ["3", "3"])


def test_what_a_server_has_let_go_is_pruned_without_a_failed_request(site, eventually):
    """It comes last, since release 2 is gone afterwards."""
    repository = Repository.at(site.root)
    restarts = site.metric("rankline_triton_restarts_total")
    with site.under_load(bool(site.grpc_url), user={"user_id": "u"}) as outcomes:
        site.set_variant("canary", 3)
        eventually(lambda: prune(repository, keep=1).removed == [2])
        eventually(lambda: not site.processes(STUBS.format(2)))
        site.promote(3)
        eventually(lambda: outcomes["3"] > 4)
    assert {outcome.split()[-1] for outcome in outcomes} <= {"1", "2", "3"}
    assert site.metric("rankline_triton_restarts_total") == restarts
    assert [row["release"] for row in site.listing()["releases"]] == ["1", "3"]
