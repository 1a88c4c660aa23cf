"""Stores of every released version. Never write these fixtures again."""

import asyncio
import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
import redis

from rankline_contract.catalogue.trends import item_key
from rankline_server.store import open_existing, open_scan
from rankline_server.store.base import FORMAT_VERSION, NewEvent, fingerprint
from rankline_server.store.changes import Changes

FORMATS = Path(__file__).parent / "formats"
RETRY = NewEvent("ann", None, "i1", 1_600_000_000, 99, "view", "event-1")
# Dumps and runs hold these numbers, so they can never change.
IDS = {("sqlite", 1): 2708057121629705645, ("redis", 1): -3026263971439387017}
ID_OF_EVENT_1, ID_OF_EVENT_2 = 2735763356258009068, 7556522480507969688
KEY_OF_I1 = 977858101361250


@pytest.fixture(params=["sqlite", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def restore(kind, tmp_path, start_redis):
    def restored(version):
        if kind == "redis":
            shutil.copy(FORMATS / f"store{version}.aof", tmp_path / "appendonly.aof")
            return start_redis("--dir", tmp_path, "--rdbcompression", "no").url
        with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
            database.executescript((FORMATS / f"store{version}.sql").read_text())
        return str(tmp_path / "store.sqlite")

    return restored


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_opens_whole_with_the_same_ids_before_and_after_an_upgrade(
    kind, restore, version, on_store, tmp_path
):
    address, own = restore(version), IDS.get((kind, version), ID_OF_EVENT_1)
    event = NewEvent("ann", None, "i1", 1_600_000_000, 7, "view", None, "request-1", own)
    event = event._replace(value=12.5 if version > 2 else None)

    def scanned():
        return [e for page in open_scan(address, tmp_path).pages(None) for e in page if e.user_id]

    async def work(store):
        changes = Changes(store)
        await changes.catch_up()
        assert list(changes.erased.values()) == [1_700_000_000]
        assert [change[:2] for change in (await store.changes_after(0))[1][:2]] == [
            ('["attribute","i1","price"]', "2.5"),
            ('["available","i1"]', "false"),
        ]
        assert await store.read("ann", None) == ([(1_600_000_000, 7, "i1", "view", own)], [])
        assert changes.placements == ({"home": '{"k":3}'} if version > 2 else {})

    async def as_it_is():
        await work(store := open_existing(address, tmp_path))
        assert len(await store.visits_after(0)) == (2 if version > 1 else 0)
        await store.close()

    assert scanned() == [event]
    asyncio.run(as_it_is())
    on_store(address, work)
    assert scanned() == [event]


def test_version_2_keeps_its_sessions_receipts_logins_and_visits(restore, on_store):
    async def work(store):
        visit = 1_600_000_001, 8, "i2", None, ID_OF_EVENT_2
        assert await store.read(None, "stranger") == ([], [visit])
        assert await store.add([RETRY]) == 0
        visits = [list(visit[1:]) for visit in await store.visits_after(0)]
        assert visits == [
            [KEY_OF_I1, 0, 1_600_000_000, None, 1, "view"],
            [item_key("i2"), 0, 1_600_000_001, None, 1, None],
        ]
        assert len(await store.erase("ann", 1)) == 2
        assert len(await store.visits_after(0)) == 1

    on_store(restore(2), work)


def test_an_upgrade_keeps_receipts_and_purges_those_whom_version_1_erased(
    kind, restore, on_store, tmp_path, eventually
):
    address, receipt = restore(1), fingerprint("event-1")
    if kind == "redis":
        with redis.Redis.from_url(address) as client:
            client.set(f"rankline:receipt:{receipt.hex()}", "", ex=3600)
            client.zadd("rankline:user:left-behind", {"[]": 0})
            client.delete("rankline:user:left-behind")
    else:
        with contextlib.closing(sqlite3.connect(address)) as database, database:
            database.execute("INSERT INTO receipts VALUES (?, 1e12)", (receipt,))
            database.execute("INSERT INTO users VALUES (?, zeroblob(4))", (b"left-behind",))

    def is_on_disk():
        return any(b"left-behind" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())

    assert is_on_disk()
    eventually(lambda: on_store(address, lambda store: store.tidy()) == [])
    assert not is_on_disk()
    assert on_store(address, lambda store: store.add([RETRY])) == 0
