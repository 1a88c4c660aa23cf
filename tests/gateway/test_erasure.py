import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import rankline
from rankline_client import Event
from rankline_contract.errors import StorageError
from rankline_contract.history import Snapshot, user_digest
from rankline_server import scrubbing


def users_in(repository, release=1):
    return set(Snapshot.open(repository / f"r{release}.history").user_ids())


def samples_in(repository):
    return json.loads((repository / "requests.json").read_text())["data"]


def test_a_user_is_erased_everywhere_and_counts_again_from_later_events(shop):
    samples, others = samples_in(shop.repository), users_in(shop.repository) - {"u3"}
    neighbour = shop.ask(user_id="u4")["items"]
    shop.post({"user_id": "u3", "item_id": "i1", "event_id": "before", "request_id": "shown-to-u3"})
    reply = shop.http.delete("/v1/users/u3")
    assert (reply.status_code, reply.json()["pending"]) == (200, [])
    for _ in range(6):
        assert shop.ask(user_id="u3")["source"] == "popular"
    assert users_in(shop.repository) == others and shop.ask(user_id="u4")["items"] == neighbour
    assert 0 < len(samples_in(shop.repository)) < len(samples)
    assert not any(b"shown-to-u3" in file.read_bytes() for file in shop.repository.glob("store*"))

    shop.post({"user_id": "u3", "item_id": "i1", "event_id": "before"})
    shop.post({"user_id": "u3", "item_id": "i2"})
    assert shop.seen(user_id="u3") == {"i2"}


def test_an_odd_id_erases_that_user_alone(shop):
    with rankline.Client(shop.url) as client:
        client.add_events([Event("i1", user_id=user) for user in ("é/ %41", "é/ A")])
        assert client.erase_user("é/ %41").pending == ()
    assert (shop.seen(user_id="é/ %41"), shop.seen(user_id="é/ A")) == (set(), {"i1"})
    assert shop.http.delete("/v1/users/").status_code == 422


def test_what_is_stored_outlives_restarts_and_releases(gateway, unpack, eventually):
    repository = unpack()
    original = shutil.copy(repository / "r1.history", repository.parent)
    with gateway(repository=repository) as started, FileLock(repository / ".lock"):
        started.post({"user_id": "new", "item_id": "i1"})
        started.put({"id": "i4", "available": False})
        # An export holds the lock, so the files must wait.
        reply = started.http.delete("/v1/users/u1")
        assert reply.status_code == 202 and "lock" in reply.json()["pending"][0]
        assert started.ask(user_id="u1")["source"] == "popular" and "u1" in users_in(repository)
        assert started.metric("erasure_pending") == 1
        for process in (started.process, *started.workers()):
            process.kill()

    with gateway(repository=repository) as started:
        eventually(lambda: "u1" not in users_in(repository))
        rankline.export(repository.parent / "run", repository, quiet=True)
        eventually(lambda: started.ask()["release"] == "2")
        assert started.ask(user_id="u1")["source"] == "popular"
        assert started.seen(user_id="new") == {"i1", "i4"}
        assert "u1" not in users_in(repository, 2)
        # As if it had been exported elsewhere, and copied in.
        Path(shutil.copy(original, repository / "incoming")).replace(repository / "r2.history")
        eventually(lambda: "u1" not in users_in(repository, 2))
        listed = started.http.get("/v1/releases").json()
        assert (listed["serving"], listed["live"], listed["refused"]) == ("2", "2", {})
        assert [(r["release"], r["live"]) for r in listed["releases"]] == [
            ("1", False),
            ("2", True),
        ]
        (worker,) = started.workers()
        eventually(lambda: not any("history (deleted)" in m.path for m in worker.memory_maps()))

    # A backup brings the user back, and the repository's own record still holds.
    shutil.copy(original, repository / "r2.history")
    assert rankline.load(repository).recommend("u1").source == "popular"


def test_scrubbing_takes_just_the_user_s_sample_and_copes_with_debris(unpack):
    repository = unpack()
    snapshot, before = Snapshot.open(repository / "r1.history"), samples_in(repository)
    ids = json.loads((repository / "recommend/1/items.json").read_text())
    own = [ids[item] for item in snapshot.find("u5").items]
    shutil.copy(repository / "r1.history", repository / ".killed.r1.history")
    (repository / "r0.history").write_bytes(b"damaged")
    (repository / "r1.history").chmod(0o640)
    with pytest.raises(StorageError, match=r"r0\.history"):
        scrubbing.scrub(repository, {user_digest("u5"): 2**40})
    assert samples_in(repository) == [s for s in before if s["history"]["content"] != own] != before
    assert "u5" not in users_in(repository) and not list(repository.glob(".*.history"))
    assert (repository / "r1.history").stat().st_mode & 0o777 == 0o640


def test_every_user_can_be_erased(unpack):
    repository = unpack()
    scrubbing.scrub(repository, dict.fromkeys(map(user_digest, users_in(repository)), 2**40))
    assert (users_in(repository), samples_in(repository)) == (set(), [])
    assert rankline.load(repository).recommend("u1").source == "popular"
