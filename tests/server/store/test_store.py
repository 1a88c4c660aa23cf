"""One suite for SQLite and Redis."""

import asyncio
import contextlib
import functools
import itertools
import random
import sqlite3
import time
from collections import defaultdict

import pytest
import redis

from rankline_contract.catalogue.trends import item_key
from rankline_contract.errors import ConfigError
from rankline_contract.recommender.history import session_user, user_digest
from rankline_server.store import open_store, prepare_store
from rankline_server.store.base import CHANGES_PAGE, MOST_EVENTS_READ, NewEvent, fingerprint
from rankline_server.store.changes import Changes

ID_OF_E = 2147552885868134289
ODD_IDS = ["a", "A", "a\0b", "é/%2F \n'\"", "😀", "1"]


@pytest.fixture
def using(store_address, on_store):
    return functools.partial(on_store, store_address)


def event(item, user=None, session=None, time=5, received=1, **more):
    return NewEvent(user, session, item, time, received, **more)


def digest_of(session):
    return user_digest(session_user(fingerprint(session).hex()))


def items(events):
    return [item for _, _, item, _, _ in sorted(events, key=lambda event: event[:2])]


def test_visits_say_what_the_visitor_did_before_until_an_erasure(using):
    a, b = item_key("a"), item_key("b")

    async def work(store):
        async def added(*events):
            last = (await store.visits_after(0) or [[0]])[-1][0]
            await store.add([each._replace(is_visit=True) for each in events])
            return [tuple(visit[1:6]) for visit in await store.visits_after(last)]

        assert await added(event("b", None, "s", 20), event("a", None, "s", 10)) == [
            (a, 0, 10, None, 1),
            (b, a, 20, None, 0),
        ]
        await store.merge("s", "ann")
        assert await added(event("a", "ann", time=9_000)) == [(a, b, 9_000, 10, 1)]
        assert await added(event("a", "ann", time=9_000), event("a", "ann", time=30)) == []
        logged = {"logged": 3, "logged_last": (4, b)}
        assert await added(event("a", "bob", time=5, **logged)) == [(a, b, 5, 3, 0)]
        await store.add([event("b", "bob", time=6)])
        await store.erase("ann", 1)
        assert [visit[3] for visit in await store.visits_after(0)] == [5]
        assert await added(event("a", "ann", time=40)) == [(a, 0, 40, None, 1)]

    using(work)


def test_random_operations_agree_with_dictionaries(using):
    async def work(store):
        pick, clock = random.Random(0).choice, itertools.count(2**50)
        users, sessions, receipts = defaultdict(list), defaultdict(list), set()
        logins = defaultdict(set)
        for _ in range(250):
            user, session = pick(ODD_IDS), pick(ODD_IDS)
            action = pick(["add"] * 6 + ["merge", "erase"])
            if action == "merge":
                await store.merge(session, user)
                logins[user].add(session)
                users[user] += sessions.pop(session, [])
            elif action == "erase":
                erased = await store.erase(user, 1)
                users.pop(user, None)
                own = logins.pop(user, set())
                assert erased == dict.fromkeys([user_digest(user), *map(digest_of, own)], 1)
                for each in own:
                    sessions.pop(each, None)
            else:
                who = pick([(user, None), (None, session), (None, session), (user, session)])
                batch, new = [], 0
                for _ in range(pick([1, 3])):
                    record = pick([-7, 0, 2**37]), next(clock), pick(ODD_IDS), pick([None, "é"])
                    event_id = pick([None, f"é{pick(range(150))}"])
                    batch.append(NewEvent(*who, record[2], *record[:2], record[3], event_id, "r"))
                    if event_id not in receipts:
                        (users[user] if who[0] else sessions[session]).append(record)
                        receipts |= {event_id} - {None}
                        new += 1
                assert await store.add(batch) == new
                if all(who):
                    logins[user].add(session)
                    users[user] += sessions.pop(session, [])
            user, session = pick([*ODD_IDS, None]), pick([*ODD_IDS, None])
            found = await store.read(user, session)
            found = [sorted(event[:4] for event in part) for part in found]
            assert found == [sorted(users[user]), sorted(sessions[session])]

    using(work)


def test_retries_that_race_count_once(using):
    async def work(store):
        batches = [[event(f"i{n % 50}", "u", event_id=str(n % 50))] for n in range(600)]
        assert sum(await asyncio.gather(*map(store.add, batches))) == 50
        assert len((await store.read("u", None))[0]) == 50

    using(work)


def test_an_event_keeps_its_id_through_reads_scans_and_a_login(using):
    async def ids(store, user, session):
        read = sorted(each[4] for part in await store.read(user, session) for each in part)
        scanned = sorted([each.id async for page in store.scan() for each in page])
        assert read == scanned
        return read

    async def work(store):
        await store.add([event("i", session="s", event_id="e"), *[event("i", session="s")] * 2])
        before = await ids(store, None, "s")
        await store.merge("s", "u")
        assert await ids(store, "u", None) == before
        return before

    found = using(work)
    # Dumps and runs hold this number, so it can never change.
    assert len(set(found)) == 3 and ID_OF_E in found


def test_a_retry_counts_once_for_as_long_as_the_event_is_stored(using, monkeypatch):
    # Whatever may be forgotten is forgotten at the next tidying.
    for module in ("redis.store", "sqlite.writes"):
        monkeypatch.setattr(f"rankline_server.store.{module}.RECEIPT_SECONDS", -7_200)
    own, visit = event("i", "u", event_id="own"), event("i", session="s", event_id="visit")

    async def work(store):
        await store.add([own, visit])
        await store.merge("s", "u")
        await store.tidy()
        assert await store.add([own, visit, visit._replace(user_id="u", session_id=None)]) == 0
        assert list(map(len, await store.read("u", "s"))) == [2, 0]
        await store.erase("u", 1)
        await store.tidy()
        assert await store.add([own, visit]) == 2

    using(work)


def test_a_late_retry_does_not_bring_an_erased_or_expired_event_back(using):
    late = [event("i", "u", event_id="erased"), event("i", session="s", event_id="expired")]
    using(lambda store: store.add(late), session_seconds=0.01)
    time.sleep(0.05)

    async def work(store):
        await store.erase("u", 1)
        await store.tidy()
        assert await store.add(late) == 0

    using(work)


def test_an_erasure_takes_every_session_that_logged_in_and_no_other(using):
    sessions = [f"s{n}" for n in range(1_100)]

    async def work(store):
        await store.add([event("i", "u", session) for session in sessions])
        await store.add([event("after logout", session=s) for s in (*sessions, "stranger")])
        expected = dict.fromkeys([user_digest("u"), *map(digest_of, sessions)], 7)
        assert await store.erase("u", 7) == expected
        assert [e.session_id async for page in store.scan() for e in page] == [
            fingerprint("stranger").hex()
        ]
        changes = Changes(store)
        await changes.catch_up()
        assert changes.erased == expected

    using(work)


def test_an_expired_session_is_neither_read_nor_merged_nor_revived(using):
    using(lambda store: store.add([event("old", session=s) for s in "abc"]), session_seconds=0.01)
    time.sleep(0.05)

    async def work(store):
        assert await store.read(None, "a") == ([], [])
        await store.add([event("new", "u", "b"), event("new", session="c")])
        await store.tidy()
        assert list(map(items, await store.read("u", "c"))) == [["new"], ["new"]]

    using(work)


def test_each_event_renews_its_session(using):
    using(lambda store: store.add([event("first", session="s")]), session_seconds=3600)
    using(lambda store: store.add([event("last", session="s", time=6)]), session_seconds=0.01)
    time.sleep(0.05)
    assert using(lambda store: store.read(None, "s")) == ([], [])


def test_only_the_latest_events_of_a_huge_history_are_read(using):
    async def work(store):
        times = range(MOST_EVENTS_READ + 5, 0, -1)
        await store.add([event("i", "bot", time=moment) for moment in times])
        found, _ = await store.read("bot", None)
        assert (len(found), min(found)[0]) == (MOST_EVENTS_READ, 6)

    using(work)


def test_changes_come_in_pages_and_the_latest_value_stands(using):
    async def work(store):
        began = time.time_ns() // 1000
        await store.put_changes([(f'"k{n}"', "0") for n in range(CHANGES_PAGE + 1)])
        await store.put_changes([('"k0"', "1"), ('"k0"', '"é"')])
        version, first = await store.changes_after(0)
        version, second = await store.changes_after(version)
        assert (len(first), first[0][:2]) == (CHANGES_PAGE, ('"k1"', "0"))
        assert second == [('"k0"', '"é"', version)] and version > first[-1][2] > began
        assert await store.changes_after(version) == (version, [])

    using(work)


def test_a_newer_store_is_refused(store_address, tmp_path):
    prepare_store(store_address, tmp_path, pytest.fail)
    if store_address.startswith("redis"):
        with redis.Redis.from_url(store_address) as client:
            client.set("rankline:format_version", 99)
    else:
        with contextlib.closing(sqlite3.connect(store_address)) as database:
            database.execute("PRAGMA user_version = 99")
    with pytest.raises(ConfigError, match="Upgrade Rankline"):
        prepare_store(store_address, tmp_path, pytest.fail)


def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "events.csv").write_text("user,item\n" * 100)
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("events.csv", "shop.db", "no/folder.db", "."):
        with pytest.raises(ConfigError, match="--store"):
            prepare_store(str(tmp_path / name), tmp_path, pytest.fail)
    with pytest.raises(ConfigError, match="not postgres://"):
        prepare_store("postgres://127.0.0.1", tmp_path, pytest.fail)
    with pytest.raises(ConfigError, match="write redis://localhost:6379"):
        prepare_store("localhost:6379", tmp_path, pytest.fail)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_read_only_repository_serves_without_a_store_and_says_so(tmp_path, monkeypatch):
    # Root may write anywhere, whatever the permissions.
    monkeypatch.setattr("os.access", lambda *_: False)
    said = []
    assert open_store(prepare_store(None, tmp_path, said.append), 1) is None
    assert "read-only" in said[0] and not any(tmp_path.iterdir())


def test_a_redis_that_can_lose_events_gets_warnings_without_its_password(start_redis, tmp_path):
    evicting = ["--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru"]
    server, said = start_redis("--appendonly", "no", "--requirepass", "secret", *evicting), []
    url = server.url.replace("//", "//:secret@")
    prepare_store(url, tmp_path, said.append)
    assert "appendonly yes" in said[0] and "noeviction" in said[1]
    server.kill()
    with pytest.raises(ConfigError, match="Check that Redis runs") as caught:
        prepare_store(url, tmp_path, said.append)
    assert "secret" not in f"{said}{caught.value}"
