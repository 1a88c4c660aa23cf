"""One suite for SQLite and Redis."""

import asyncio
import contextlib
import itertools
import random
import shutil
import sqlite3
import time
from collections import defaultdict
from pathlib import Path

import pytest
import redis

from rankline_contract.errors import ConfigError
from rankline_contract.history import session_user, user_digest
from rankline_server.changes import Changes
from rankline_server.logs import Log
from rankline_server.store import open_store, prepare_store
from rankline_server.store.base import CHANGES_PAGE, MOST_EVENTS_READ, NewEvent, fingerprint

FORMATS = Path(__file__).parent / "formats"
ODD_IDS = ["a", "A", "a\0b", "é/%2F \n'\"", "😀", "1"]


@pytest.fixture
def using(store_address, tmp_path):
    """Runs a coroutine function on the store."""
    address = prepare_store(store_address, tmp_path, pytest.fail)

    def run(work, session_seconds=3600):
        async def opened():
            store = open_store(address, session_seconds)
            try:
                return await work(store)
            finally:
                await store.close()

        return asyncio.run(opened())

    return run


def event(item, user=None, session=None, time=5, received=1, **more):
    return NewEvent(user, session, item, time, received, **more)


def digest_of(session):
    return user_digest(session_user(fingerprint(session).hex()))


def items(events):
    return [item for _, _, item, _, _ in sorted(events, key=lambda event: event[:2])]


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


def test_sqlite_keeps_no_byte_of_an_erased_id(tmp_path):
    address = prepare_store(None, tmp_path, pytest.fail)
    people = [f"person-{n:04}@example.com" for n in range(1500)]

    async def work(store):
        for start in range(0, len(people), 100):
            await store.add([event("i", person) for person in people[start : start + 100]] * 3)
        await asyncio.gather(*(store.erase(p, 1) for p in people[::2]))
        assert await store.tidy() == []
        content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        await store.close()
        return [person for person in people if person.encode() in content]

    assert asyncio.run(work(open_store(address, 1))) == people[1::2]


def test_sqlite_drops_what_has_expired(tmp_path):
    address = prepare_store(None, tmp_path, pytest.fail)

    async def work(store):
        await store.add([event("gone", session="s"), event("kept", "u")])
        await asyncio.sleep(0.05)
        await store.tidy()
        await store.close()

    asyncio.run(work(open_store(address, 0.01)))
    with contextlib.closing(sqlite3.connect(address)) as database:
        assert database.execute("SELECT item_id FROM events").fetchall() == [("kept",)]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_store_of_the_first_format_still_opens(kind, tmp_path, start_redis):
    """Never write these fixtures again."""
    if kind == "sqlite":
        address = str(tmp_path / "store.sqlite")
        with contextlib.closing(sqlite3.connect(address)) as database:
            database.executescript((FORMATS / "store1.sql").read_text())
    else:
        shutil.copy(FORMATS / "store1.aof", tmp_path / "appendonly.aof")
        address = start_redis("--dir", tmp_path).url

    async def work(store):
        changes = Changes(store, Log())
        await changes.catch_up()
        assert [vars(change) for change in changes.items_after(0)[1]] == [
            {"item_id": "i1", "attributes": {"price": 2.5}, "available": None},
            {"item_id": "i1", "attributes": None, "available": False},
        ]
        assert list(changes.erased.values()) == [1_700_000_000]
        [found], _ = await store.read("ann", None)
        assert found[:4] == (1_600_000_000, 7, "i1", "view")
        await store.close()

    asyncio.run(work(open_store(prepare_store(address, tmp_path, pytest.fail), 1)))


def test_a_newer_store_is_refused(store_address, tmp_path):
    prepare_store(store_address, tmp_path, pytest.fail)
    if store_address.startswith("redis"):
        with redis.Redis.from_url(store_address) as client:
            client.set("rankline:format_version", 3)
    else:
        with contextlib.closing(sqlite3.connect(store_address)) as database:
            database.execute("PRAGMA user_version = 3")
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
