"""What a SQLite store's files hold, who can read them, and who writes them when."""

import asyncio
import contextlib
import os
import random
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from rankline_contract.errors import ConfigError
from rankline_server.store import open_scan, prepare_store
from rankline_server.store.base import NewEvent, fingerprint
from rankline_server.store.sqlite import purge as sqlite_purge
from rankline_server.store.sqlite.file import connect

PEOPLE = range(300)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.sqlite"


def name(person):
    """Long enough that the bytes of an id or a time do not spell one by chance."""
    return f"<{person:03}>"


def events_of(people, count, seed):
    """Each field names its person. Lengths vary, so that rows move between pages."""
    draw = random.Random(seed)
    return [
        NewEvent(name(n), None, name(n) * draw.choice([1, 1, 9, 190]), draw.randrange(99), 1)
        for n in draw.choices(people, k=count)
    ]


def traces(path):
    """Read by another process: closing a file here would drop SQLite's locks on it."""
    files = [file for file in path.parent.iterdir() if file.is_file()]
    with psutil.Popen(["cat", *files], stdout=-1) as cat:
        content = cat.stdout.read()
    named = set(map(int, re.findall(rb"<(\d{3})>", content)))
    return named | {n for n in PEOPLE if fingerprint(name(n)) in content}


async def purged(store):
    for _ in range(30):
        if not (reasons := await store.tidy()):
            return
    pytest.fail(str(reasons))


async def assert_whole(store, path, events):
    found = [(e.user_id, e.item_id, e.time) async for page in store.scan() for e in page]
    assert sorted(found) == sorted((e.user_id, e.item_id, e.time) for e in events)
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("setting", ["page_size = 4096", "page_size = 65536", "auto_vacuum = 1"])
def test_no_fragment_of_an_erased_user_stays_in_any_file(path, on_store, setting):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(f"PRAGMA {setting}; VACUUM")
    events = events_of(PEOPLE, 6_000, seed=0)

    async def work(store):
        await store.add(events)
        await asyncio.gather(*(store.erase(name(n), 1) for n in PEOPLE[::2]))
        await purged(store)
        assert traces(path) == set(PEOPLE[1::2])
        await assert_whole(store, path, [e for e in events if int(e.user_id[1:-1]) % 2])

    on_store(path, work)


def test_writes_go_on_during_a_purge_and_carry_no_fragment_past_it(path, on_store, monkeypatch):
    kept, zero_pages = events_of(PEOPLE[1::2], 3_000, seed=1), sqlite_purge._zero_pages

    async def work(store):
        loop, meanwhile = asyncio.get_running_loop(), events_of(PEOPLE[1::2], 200, seed=2)

        def after_a_write(*arguments):
            monkeypatch.undo()
            asyncio.run_coroutine_threadsafe(store.add(meanwhile), loop).result()
            zero_pages(*arguments)

        await store.add(random.Random(0).sample(kept + events_of(PEOPLE[::2], 3_000, 3), 6_000))
        await asyncio.gather(*(store.erase(name(n), 1) for n in PEOPLE[::2]))
        monkeypatch.setattr(sqlite_purge, "_zero_pages", after_a_write)
        await purged(store)
        assert traces(path) == set(PEOPLE[1::2])
        # Nor does the writer bring one back from its cache.
        await store.add(meanwhile)
        assert traces(path) == set(PEOPLE[1::2])
        await assert_whole(store, path, kept + meanwhile * 2)

    on_store(path, work)


def test_a_purge_that_a_reader_holds_up_is_pending_and_outlives_the_worker(path, on_store):
    async def erase(store):
        await store.add(events_of([1], 5, seed=0))
        reader.executescript("BEGIN; SELECT * FROM events")
        await store.erase(name(1), 1)
        assert any("write-ahead log" in reason for reason in await store.tidy())

    prepare_store(str(path), path.parent, pytest.fail)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as reader:
        on_store(path, erase)
        reader.execute("COMMIT")
        assert traces(path) == {1}
        on_store(path, purged)
        assert traces(path) == set()


def test_an_expired_session_leaves_the_files(path, on_store):
    events = [
        e if int(e.user_id[1:-1]) % 2 else e._replace(user_id=None, session_id=e.user_id)
        for e in events_of(PEOPLE, 6_000, seed=0)
    ]

    async def work(store):
        await store.add(events)
        for _ in range(300):
            await store.tidy()
            if traces(path) == set(PEOPLE[1::2]):
                return
            await asyncio.sleep(0.1)
        pytest.fail(str(traces(path)))

    on_store(path, work, session_seconds=0.01)


def test_no_two_workers_commit_or_checkpoint_at_once(path, on_store, monkeypatch):
    """A commit may go on to checkpoint after SQLite has let the next writer in."""
    inside, most = set(), []

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            if not re.search("COMMIT|checkpoint", statement):
                return super().execute(statement, *values)
            inside.add(self)
            most.append(len(inside))
            cursor = super().execute(statement, *values)
            time.sleep(0.01)
            inside.remove(self)
            return cursor

    async def work(store):
        for n in range(8):
            await store.add(events_of([n], 1, seed=0))
            await store.erase(name(n), 1)
            await store.tidy()

    real = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: real(*a, **k, factory=Watched))
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda _: on_store(path, work), range(3)))
    assert len(most) > 48 and max(most) == 1


def test_others_can_read_none_of_the_files_from_the_start_or_once_they_are_opened(path, on_store):
    def modes():
        return {file.stat().st_mode & 0o777 for file in path.parent.iterdir()}

    async def work(store):
        await store.add(events_of([1], 1, seed=0))
        await store.erase(name(1), 1)
        await purged(store)
        assert len(list(path.parent.iterdir())) == 5 and modes() == {0o640}
        for opening in (prepare_store, lambda address, folder, _: open_scan(address, folder)):
            for file in path.parent.iterdir():
                file.chmod(0o644)
            opening(str(path), path.parent, pytest.fail)
            assert modes() == {0o640}

    umask = os.umask(0o022)
    try:
        on_store(path, work)
    finally:
        os.umask(umask)


def test_every_connection_asks_macos_to_flush_the_drive_s_cache(path):
    prepare_store(str(path), path.parent, pytest.fail)
    with contextlib.closing(connect(path, 1)) as database:
        assert database.execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "smbfs", "fuse.sshfs"])
def test_a_network_file_system_is_refused(tmp_path, monkeypatch, kind):
    share, disk = tmp_path / "share", tmp_path / "share" / "disk"
    disk.mkdir(parents=True)
    (tmp_path / "link").symlink_to(share)
    prepare_store(str(share / "old.db"), tmp_path, pytest.fail)
    table = [("/", "ext4"), (share, "autofs"), (share, kind), (disk, "xfs")]
    mounts = [SimpleNamespace(mountpoint=str(at), fstype=name) for at, name in table]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for attempt in (
        lambda: prepare_store(None, share, pytest.fail),
        lambda: prepare_store(str(tmp_path / "link" / "new.db"), tmp_path, pytest.fail),
        lambda: open_scan(str(share / "old.db"), tmp_path),
    ):
        with pytest.raises(ConfigError, match=rf"network file system \({kind}\).*Redis"):
            attempt()
    assert not list(share.glob("new*")) + list(share.glob("store*"))
    for local in (disk, tmp_path):
        assert prepare_store(None, local, pytest.fail) == str(local / "store.sqlite")
