"""Three replicas follow a real S3 server, and share a real Redis under Sentinel."""

import asyncio
import contextlib
import itertools
import secrets
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

import rankline
from rankline_releases.remote.editing import editing
from rankline_releases.remote.pulling import pull
from rankline_releases.remote.pushing import push
from rankline_releases.remote.remote import Remote
from rankline_server.common.ports import free_port
from rankline_server.store import open_scan
from rankline_server.store.base import NewEvent, StoreError
from rankline_server.store.redis.link import RedisLink


@pytest.fixture
def sentinel(start_redis, program, eventually, tmp_path):
    """Gives the store's URL, the primary and its replica."""
    keys = "--requirepass", "p@ss", "--masterauth", "p@ss", "--repl-diskless-sync-delay", "0"
    primary, port = start_redis(*keys), free_port()
    replica = start_redis(*keys, "--replicaof", "127.0.0.1", str(primary.port))
    eventually(lambda: client(replica).info()["master_link_status"] == "up")
    (tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor shop 127.0.0.1 {primary.port} 1\n"
        "sentinel auth-pass shop p@ss\nsentinel down-after-milliseconds shop 1500\n"
    )
    command = [program("redis-server"), tmp_path / "sentinel.conf", "--sentinel"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tmp_path)

    def knows_the_replica():
        with contextlib.suppress(redis.RedisError):
            found = redis.Redis("127.0.0.1", port).sentinel_slaves("shop")
            return found and found[0]["master-link-status"] == "ok"

    try:
        eventually(knows_the_replica)
        # The first sentinel is down.
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port}"
        yield f"redis+sentinel://:p%40ss@{hosts}/shop/1", primary, replica
    finally:
        process.kill()
        process.wait()


def client(server):
    return redis.Redis("127.0.0.1", server.port, password="p@ss")


class Traffic:
    """A caller for each replica asks for lists, and posts events that have no `event_id`."""

    def __init__(self, site):
        self.site, self.outcomes, self.acknowledged = site, Counter(), []
        self.stops, self.threads = {}, {}

    def start(self, name, url):
        self.stops[name] = threading.Event()
        self.threads[name] = threading.Thread(target=self._call, args=(name, url))
        self.threads[name].start()

    def stop(self, name):
        self.stops[name].set()
        self.threads[name].join()

    def _call(self, name, url):
        history = ["a3", "b7", "a4", "b8", "a5"]
        with httpx.Client(base_url=url, timeout=60) as http:
            for turn in itertools.takewhile(
                lambda _: not self.stops[name].wait(0.03), itertools.count()
            ):
                try:
                    body = {"history": history, "k": 5, "user_id": "visitor"}
                    reply = http.post("/v1/recommend", json=body).raise_for_status().json()
                    ids = [item["id"] for item in reply["items"]]
                    assert ids == self.site.answers[reply["release"]], reply
                    self.outcomes[name, reply["release"]] += 1
                    event = {"user_id": f"{name}-{turn}", "item_id": "a1"}
                    http.post("/v1/events", json={"events": [event]}).raise_for_status()
                    self.acknowledged.append(event["user_id"])
                except Exception as error:
                    self.outcomes["failed", repr(error)] += 1


def test_through_pushes_a_rollback_and_three_outages(
    s3, sentinel, new_site, tiny_runs, serve, eventually, tmp_path
):
    store, primary, standby = sentinel
    site, url = new_site(), f"s3://shop/{secrets.token_hex(4)}"
    push(Remote(url), site.root)
    traffic, replicas = Traffic(site), {}

    def start(name):
        options = "--follow", url, "--follow-interval", 0.2, "--store", store, "--engine", "local"
        replicas[name] = stack.enter_context(serve(tmp_path / name, *options))

    def get(name, path):
        return httpx.get(replicas[name].url + path, timeout=60).raise_for_status().json()

    def all_serve(number):
        seen = {name: traffic.outcomes[name, str(number)] for name in replicas}
        eventually(lambda: all(traffic.outcomes[n, str(number)] > seen[n] for n in seen))

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            list(threads.map(start, "abc"))
        for name, replica in replicas.items():
            traffic.start(name, replica.url)
            stack.callback(traffic.stop, name)
        for turn in range(10):
            site.answers[str(turn + 3)] = site.answers["12"[turn % 2]]
            number = rankline.export(tiny_runs[turn % 2], site.root, force=True, quiet=True)
            push(Remote(url), site.root)
            all_serve(number)
        with editing(url) as remote:
            assert remote.roll_back() == 11
        all_serve(11)

        traffic.stop("c")
        replicas.pop("c").process.kill()
        s3.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: get("a", "/v1/releases")["remote"]["stale_seconds"] > 1.5)
            all_serve(11)
        finally:
            s3.send_signal(signal.SIGCONT)
        eventually(lambda: get("a", "/v1/releases")["remote"]["stale_seconds"] < 1.5)

        replicated = list(traffic.acknowledged)
        with client(primary) as connection:
            connection.set("marker", 1)
            assert connection.wait(1, 30_000) == 1
        primary.kill()
        after = len(traffic.acknowledged)
        eventually(lambda: len(traffic.acknowledged) > after + 10)
        assert client(standby).info()["role"] == "master"
        for name in replicas:
            traffic.stop(name)
        assert {name for name, _ in traffic.outcomes} == {"a", "b", "c"}, traffic.outcomes
        pages = open_scan(store, site.root).pages(None, 0)
        stored = Counter(event.user_id for page in pages for event in page)
        assert set(stored.values()) == {1}
        assert stored.keys() >= {*replicated, *traffic.acknowledged[after + 2 :]}

        def ask(name, user):
            body = {"user_id": user, "k": 60, "exclude_seen": False}
            return httpx.post(f"{replicas[name].url}/v1/recommend", json=body).json()

        assert ask("b", "u7")["source"] == "model" and "a9" in str(ask("b", "u8")["items"])
        change = {"items": [{"item_id": "a9", "available": False}]}
        httpx.put(f"{replicas['a'].url}/v1/items", json=change).raise_for_status()
        eventually(
            lambda: httpx.delete(f"{replicas['a'].url}/v1/users/u7", timeout=60).status_code == 200
        )
        start("late")
        for name in replicas:
            assert ask(name, "u7")["source"] == "popular"
            assert len(ids := [item["id"] for item in ask(name, "u8")["items"]]) == 59
            assert "a9" not in ids
    pull(Remote(url), tmp_path / "copy", None, print)
    (tmp_path / "copy" / "erased.json").unlink()
    assert rankline.load(tmp_path / "copy").recommend("u7").source == "popular"


@pytest.mark.parametrize("event_id", [None, "one"])
def test_an_event_whose_reply_was_lost_in_a_failover_counts_once(
    sentinel, on_store, monkeypatch, event_id
):
    run, lost = RedisLink.run, [StoreError("The store cannot be reached.")]

    async def losing(link, *arguments, **options):
        reply = await run(link, *arguments, **options)
        if lost:
            raise lost.pop()
        return reply

    async def work(store):
        monkeypatch.setattr(RedisLink, "run", losing)
        event = NewEvent("ann", None, "a1", 100, 100, None, event_id, None)._replace(is_visit=True)
        assert await store.add([event]) == 1 and not lost
        return await asyncio.gather(store.read("ann", None), store.visits_after(0))

    (events, _), visits = on_store(sentinel[0], work)
    assert len(events) == len(visits) == 1
