import json
import time

import httpx
import psutil

import rankline
from rankline_client import Client
from rankline_server.experiments.assignment import slot_of


def test_an_ab_test_on_two_workers(unpack, serve, command, eventually):
    folder = unpack()
    repository, logs = folder / "repository", folder / "shown"
    where = "--repository", repository
    assert rankline.export(folder / "run", repository, promote=False, quiet=True) == 2
    setting = "--release", 2, "--share", 0.5, "--salt", "salt"
    assert command("variants", "set", "b", *where, *setting).returncode == 0
    users = {f"x{n}": "b" if slot_of("salt", f"x{n}") < 5_000 else "live" for n in range(100)}
    options = "--engine", "local", "--workers", 2, "--session-ttl", 0.1, "--shown-log", f"{logs}/"
    with serve(repository, *options) as server:
        eventually(lambda: "rankline_workers 2.0" in httpx.get(f"{server.url}/metrics").text)
        children = psutil.Process(server.process.pid).children()
        replies = {}
        for worker in [child for child in children if "spawn_main" in " ".join(child.cmdline())]:
            # The other one has to answer.
            worker.suspend()
            try:
                with Client(server.url, timeout=60) as client:
                    for user, variant in users.items():
                        reply = replies[user] = client.recommend(user, history=["i3"], k=2)
                        assert (reply.variant, reply.release) == (variant, "12"[variant == "b"])
            finally:
                worker.resume()
        in_b = [user for user in users if users[user] == "b"]
        with Client(server.url, timeout=60) as client:
            client.add_events(replies[u].event(replies[u].ids[0], user_id=u) for u in in_b)
            client.erase_user(in_b[0])
            visit = client.similar("i3", session_id=in_b[1])
            client.add_events([visit.event(visit.ids[0], "view", session_id=in_b[1])])
            # The session expires, and the store forgets its event.
            time.sleep(0.1)
            assert client.rank(["i1"], variant="b").release == "2"
    lines = [json.loads(text) for log in logs.iterdir() for text in log.read_text().splitlines()]
    assert len(lines) == 203 and len({line["request_id"][:20] for line in lines}) == 2
    found = json.loads(command("variants", "report", *where, "--shown-log", logs, "--json").stdout)
    live, b = found["variants"]
    assert (live["users"], live["conversions"], live["releases"]) == (100 - len(in_b), 0, ["1"])
    assert (b["users"], b["lists"], b["conversions"]) == (len(in_b), 2 * len(in_b) - 1, len(in_b))
    assert (b["verdict"], b["releases"], found["warnings"]) == ("better", ["2"], [])
    assert found["lists_left_out"] == {"named": 1, "no_id": 0, "not_loaded": 0, "erased": 2}
