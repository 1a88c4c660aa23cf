"""A real Redis that is full, keeps files, forbids commands or fails over."""

import asyncio
import itertools

import pytest
import redis

from rankline_server.store.base import NewEvent, StoreError

PLAIN = "--rdbcompression", "no"
SNAPSHOTS = "--save", "3600", "1"
ANN = NewEvent("secret-ann", "visit", "secret-item", 5, 1, None, "event")
BOB = NewEvent("bob", None, "other-item", 5, 2)


def on_disk(server):
    files = (file for file in server.folder.rglob("*") if file.is_file())
    return any(b"secret" in file.read_bytes() for file in files)


def client_of(server):
    return redis.Redis.from_url(server.url, decode_responses=True)


async def until(condition):
    for _ in range(600):
        if await condition():
            return
        await asyncio.sleep(0.05)
    pytest.fail("It never came to pass.")


async def purged(store):
    async def nothing_pending():
        return not await store.tidy()

    await until(nothing_pending)


def test_a_full_redis_refuses_events_and_still_erases(start_redis, on_store):
    server = start_redis(*PLAIN)
    on_store(server.url, lambda store: store.add([ANN, BOB]))
    with client_of(server) as client:
        client.config_set("maxmemory", 1)

    async def work(store):
        with pytest.raises(StoreError, match="maxmemory"):
            await store.add([BOB])
        assert len(await store.erase(ANN.user_id, 9)) == 2
        assert len(await store.erase("unknown", 9)) == 1
        await purged(store)
        assert [e.user_id async for page in store.scan() for e in page] == ["bob"]
        assert len((await store.changes_after(0))[1]) == 3 and not on_disk(server)

    on_store(server.url, work)


@pytest.mark.parametrize(
    "options",
    [
        (),
        SNAPSHOTS,
        (*SNAPSHOTS, "--appendonly", "no"),
        ("--rename-command", "CONFIG", ""),
    ],
)
def test_an_erased_user_leaves_redis_s_own_files(start_redis, on_store, options):
    server = start_redis(*PLAIN, *options)

    async def work(store):
        await store.add([ANN, BOB])
        if options:
            client.save()
        assert on_disk(server)
        await store.erase(ANN.user_id, 9)
        await purged(store)
        assert not on_disk(server)
        assert bool(options) == (server.folder / "dump.rdb").exists()
        # To ask again starts no rewrite.
        forks = client.info()["total_forks"]
        await store.erase(ANN.user_id, 10)
        assert await store.tidy() == [] and client.info()["total_forks"] == forks

    with client_of(server) as client:
        on_store(server.url, work)
    server.kill()
    server.start()
    assert len(on_store(server.url, lambda store: store.read("bob", None))[0]) == 1


def test_a_rewrite_that_began_before_the_erasure_does_not_count(start_redis, on_store):
    server = start_redis(*PLAIN, "--rdb-key-save-delay", "500000")

    async def work(store):
        await store.add([ANN, BOB])
        client.bgrewriteaof()
        await store.erase(ANN.user_id, 9)
        assert "still rewriting" in (await store.tidy())[0]
        client.config_set("rdb-key-save-delay", 0)
        await purged(store)
        assert not on_disk(server)

    with client_of(server) as client:
        on_store(server.url, work)


@pytest.mark.parametrize("forbidden", ["BGREWRITEAOF", "BGSAVE", "INFO"])
def test_where_a_command_is_forbidden_an_erasure_is_pending_until_the_operator_acts(
    start_redis, on_store, forbidden
):
    server = start_redis(*PLAIN, *SNAPSHOTS, "--rename-command", forbidden, "operator")

    async def is_named(store):
        (reason,) = await store.tidy()
        return f"refuses {forbidden}" in reason

    async def erase(store):
        await store.add([ANN])
        client.save()
        await store.erase(ANN.user_id, 9)
        await until(lambda: is_named(store))

    async def after_a_restart(store):
        await until(lambda: is_named(store))
        assert on_disk(server)
        if forbidden == "INFO":
            client.delete("rankline:unpurged")
            return await purged(store)
        client.execute_command("operator")
        await purged(store)
        assert not on_disk(server)

    with client_of(server) as client:
        on_store(server.url, erase)
        on_store(server.url, after_a_restart)


def test_a_rewrite_that_fails_is_pending(start_redis, on_store):
    server = start_redis(
        *PLAIN, *SNAPSHOTS, "--appendonly", "no", "--stop-writes-on-bgsave-error", "no"
    )

    async def work(store):
        async def has_failed():
            return "failed to rewrite its snapshot" in (await store.tidy())[0]

        await store.add([ANN])
        (server.folder / "dump.rdb").mkdir()
        await store.erase(ANN.user_id, 9)
        await until(has_failed)
        (server.folder / "dump.rdb").rmdir()
        await purged(store)

    on_store(server.url, work)


def test_an_expired_session_leaves_redis_s_own_files(start_redis, on_store):
    server = start_redis(*PLAIN, "--enable-debug-command", "local")
    with client_of(server) as client:
        # Among many keys, Redis can take long to come across one that has expired.
        client.execute_command("DEBUG", "SET-ACTIVE-EXPIRE", 0)

    async def work(store):
        async def is_gone():
            assert await store.tidy() == []
            return not on_disk(server)

        await store.add([ANN._replace(user_id=None)])
        assert on_disk(server)
        await until(is_gone)

    on_store(server.url, work, session_seconds=0.2)


def test_scripts_touch_only_the_keys_that_they_declare(start_redis, on_store):
    server = start_redis()

    async def work(store):
        await store.add([ANN._replace(user_id=None), BOB])
        await store.read("bob", "visit")
        await store.merge("visit", "bob")
        await store.put_changes([('"k"', "1")])
        await store.changes_after(0)
        assert [page async for page in store.scan()]
        await store.erase("bob", 9)
        await purged(store)

    with client_of(server) as client, client.monitor() as monitor:
        client.mset({"rankline:format_version": 1, f"rankline:receipt:{'ab' * 16}": ""})
        on_store(server.url, work)
        client.echo("end")
        calls = list(itertools.takewhile(lambda c: c["command"] != "ECHO end", monitor.listen()))
    touched = set()
    for call in calls:
        keys = {word for word in call["command"].split() if word.startswith("rankline:")}
        if call["client_type"] != "lua":
            declared = keys
        else:
            assert keys <= declared, call
            touched |= {key.split(":")[1] for key in keys}
    assert touched >= {"user", "session", "receipts", "logins", "changes", "versions", "unpurged"}


def test_writes_follow_a_failover(start_redis, on_store, tmp_path, eventually):
    """The link stands for a name in DNS: it moves, and open connections stay where they are."""
    quick = "--repl-diskless-sync-delay", "0"
    old, new = (start_redis(*quick, "--unixsocket", tmp_path / name) for name in "ab")
    (link := tmp_path / "primary").symlink_to("a")

    async def work(store):
        async def health_is(expected):
            return (store.health.failure is None) == expected

        checking = asyncio.create_task(store.health.keep_up())
        await asyncio.gather(store.add([BOB]), store.read("bob", None), store.changes_after(0))
        second.replicaof("127.0.0.1", old.port)
        eventually(lambda: second.exists("rankline:user:bob"))
        second.replicaof("NO", "ONE")
        first.replicaof("127.0.0.1", new.port)
        await until(lambda: health_is(False))
        with pytest.raises(StoreError, match="read only replica"):
            await store.add([BOB])
        link.unlink()
        link.symlink_to("b")
        assert await store.add([BOB]) == 1
        assert len((await store.read("bob", None))[0]) == second.zcard("rankline:user:bob") == 2
        await until(lambda: health_is(True))
        checking.cancel()

    with client_of(old) as first, client_of(new) as second:
        on_store(f"unix://{link}", work)
