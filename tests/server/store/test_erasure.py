import asyncio
import json
import shutil
import threading
from pathlib import Path

import pytest
from filelock import FileLock

import rankline
from rankline_client import Event
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import Snapshot, user_digest
from rankline_releases.erasure.repository import scrub
from rankline_server.store import erasure
from rankline_server.store.changes import Changes


def users_in(repository, release=1):
    return set(Snapshot.open(repository / f"r{release}.history").user_ids())


def samples_in(repository):
    return json.loads((repository / "requests.json").read_text())["data"]


def test_a_user_is_erased_everywhere_and_counts_again_from_later_events(shop, eventually):
    samples, others = samples_in(shop.repository), users_in(shop.repository) - {"u3"}
    neighbour = shop.ask("retrieve", user_id="u4")["items"]
    shop.post({"user_id": "u3", "item_id": "i1", "event_id": "before", "request_id": "shown-to-u3"})
    # On a busy machine, the other worker may be in the way for a moment.
    eventually(lambda: shop.http.delete("/v1/users/u3").status_code == 200)
    for _ in range(6):
        assert shop.ask(user_id="u3")["source"] == "popular"
    assert (
        users_in(shop.repository) == others
        and shop.ask("retrieve", user_id="u4")["items"] == neighbour
    )
    assert 0 < len(samples_in(shop.repository)) < len(samples)
    assert not any(b"shown-to-u3" in file.read_bytes() for file in shop.repository.glob("store*"))

    shop.post({"user_id": "u3", "item_id": "i1", "event_id": "before"})
    shop.post({"user_id": "u3", "item_id": "i2"})
    assert shop.seen(user_id="u3") == {"i2"}


def test_an_odd_id_erases_that_user_alone(shop, eventually):
    with rankline.Client(shop.url) as client:
        client.add_events([Event("i1", user_id=user) for user in ("é/ %41", "é/ A")])
        eventually(lambda: client.erase_user("é/ %41").pending == ())
    assert (shop.seen(user_id="é/ %41"), shop.seen(user_id="é/ A")) == (set(), {"i1"})
    assert shop.http.delete("/v1/users/").status_code == 422


def test_what_is_stored_outlives_restarts_and_releases(gateway, unpack, eventually):
    repository = unpack()
    original = shutil.copy(repository / "r1.history", repository.parent)
    with gateway(repository=repository) as started, FileLock(repository / ".lock"):
        started.post({"user_id": "new", "item_id": "i1"})
        started.put({"id": "i4", "available": False})
        # Another process holds the lock, so the files must wait.
        reply = started.http.delete("/v1/users/u1")
        assert reply.status_code == 202 and reply.json()["pending"]
        assert started.ask(user_id="u1")["source"] == "popular" and "u1" in users_in(repository)
        eventually(lambda: started.metric("erasure_pending") == 1)
        eventually(lambda: "the repository's lock" in started.log.read_text())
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
        scrub(repository, {user_digest("u5"): 2**40})
    assert samples_in(repository) == [s for s in before if s["history"]["content"] != own] != before
    assert "u5" not in users_in(repository) and not list(repository.glob(".*.history"))
    assert (repository / "r1.history").stat().st_mode & 0o777 == 0o640


def test_a_slow_rewrite_goes_on_after_the_reply(unpack, monkeypatch):
    repository, go_on = unpack(), threading.Event()
    monkeypatch.setattr(erasure, "scrub", lambda *what: go_on.wait(60) and scrub(*what))

    async def erase():
        changes = Changes(None)
        changes.add_erased({user_digest("u1"): 2**40})
        eraser = erasure.Eraser(repository, None, changes)
        with monkeypatch.context() as hurried:
            hurried.setattr(erasure, "_REPLY_SECONDS", 0.01)
            assert "still being rewritten" in (await eraser.finish())[0]
        go_on.set()
        while await eraser.finish():
            pass

    asyncio.run(erase())
    assert "u1" not in users_in(repository)


def test_with_no_gateway_running_an_export_leaves_the_erased_out(unpack, command, tmp_path):
    repository = unpack()
    others = users_in(repository) - {"u5"}
    scrub(repository, {user_digest("u5"): 2**40})
    samples = samples_in(repository)
    known = "".join(f"i{number},red mug\n" for number in range(20))
    (tmp_path / "items.csv").write_text(f"item,title\n{known}new,red jug\n")
    rankline.export(repository.parent / "run", repository, items=tmp_path / "items.csv", quiet=True)
    assert users_in(repository, 2) == others
    assert sorted(map(str, samples_in(repository))) == sorted(map(str, samples))
    for _ in ("the new release", "the one before"):
        command("predict", "--repository", repository, "--out", tmp_path / "all.csv", "-k", 1)
        rows = (tmp_path / "all.csv").read_text().splitlines()[1:]
        assert {row.partition(",")[0] for row in rows} == others
        command("releases", "rollback", "--repository", repository)


def test_every_user_can_be_erased(unpack):
    repository = unpack()
    scrub(repository, dict.fromkeys(map(user_digest, users_in(repository)), 2**40))
    assert (users_in(repository), samples_in(repository)) == (set(), [])
    assert rankline.load(repository).recommend("u1").source == "popular"
    assert rankline.export(repository.parent / "run", repository, quiet=True) == 2
    assert users_in(repository, 2) == set()
