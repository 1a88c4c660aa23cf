"""Gateways in this process, whose traffic a test sets by hand."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.manifest.live import Live
from rankline_releases import variants
from rankline_server.common.worker_protocol import Routing
from rankline_server.experiments.assignment import slot_of, variant_of
from rankline_server.telemetry.metrics import Meter, exposition

HALF = {"b": ((0, 5_000),)}
IN_B, IN_LIVE = (
    next(f"u{n}" for n in range(99) if (slot_of("salt", f"u{n}") < 5_000) == side)
    for side in (True, False)
)


def test_the_hash_never_changes():
    """The figures are sha256sum's."""
    assert [slot_of("salt", unit) for unit in ("u1", "u2", "é")] == [6157, 6825, 9180]


def test_shares_hold_and_a_new_salt_deals_anew():
    slots = {"a": ((0, 500),), "b": ((9_000, 10_000), (500, 2_500))}
    one, other = (
        [variant_of(Routing(salt, slots), user, None) for user in range(10_000)] for salt in "xy"
    )
    assert Counter(one) == pytest.approx({"a": 500, "b": 3_000, "live": 6_500}, abs=120)
    in_both = sum(pair == ("b", "b") for pair in zip(one, other, strict=True))
    assert in_both == pytest.approx(900, abs=100)


def test_the_user_decides_then_the_session():
    choose = partial(variant_of, Routing("salt", HALF))
    assert [choose(IN_B, IN_LIVE), choose(None, IN_B), choose("", IN_B)] == ["b"] * 3
    assert choose(IN_LIVE, IN_B) == "live"
    everyone = partial(variant_of, Routing("salt", {"b": ((0, 10_000),)}))
    assert [everyone(0, None), everyone(None, None), everyone("", "")] == ["b", "live", "live"]


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 33)), min_size=2, max_size=6))
def test_a_change_of_share_moves_users_only_between_that_variant_and_live(changes):
    live, before = Live("recommend", 1, []), ["live"] * 200
    for name, percent in changes:
        live = variants.pointed(live, name, None)
        rises = percent / 100 >= live.variants[name].share
        live = variants.salted(variants.with_share(live, name, percent / 100), "salt")
        traffic = Routing(live.salt, {key: v.slots for key, v in live.variants.items()})
        after = [variant_of(traffic, user, None) for user in range(200)]
        moves = {pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]}
        assert moves <= {("live", name) if rises else (name, "live")}
        before = after


@pytest.fixture
def gateway(in_process):
    @asynccontextmanager
    async def running(repository, log, loaded=None):
        async with in_process(repository, impression_log=str(log), deadline_seconds=60) as started:
            if loaded is not None:
                releases = started[0].runtime.releases
                releases.by_variant = dict.fromkeys(loaded, releases.current)
                releases.routing = Routing("salt", HALF)
            yield started[1]

    return running


@pytest.mark.parametrize("route", ["recommend", "retrieve", "rank", "similar", "score"])
def test_every_route_splits_and_logs(gateway, unpack, route):
    folder = unpack("click-run2-release2") / "dlrm" if route == "score" else unpack()
    repository, log = folder / "repository", folder / "shown.jsonl"
    extra = {"rank": {"candidates": ["i2"]}, "score": {"rows": [{}]}}.get(route, {})

    async def ask(loaded, *visitors):
        async with gateway(repository, log, loaded) as http:
            replies = [
                await http.get("/v1/items/i1/similar", params=who)
                if route == "similar"
                else await http.post(f"/v1/{route}", json=who | extra)
                for who in visitors
            ]
            return [reply.json() for reply in replies], (await http.get("/metrics")).text

    in_b, named = {"user_id": IN_B}, {"user_id": IN_LIVE, "variant": "b"}
    visitors = in_b, {"session_id": IN_B}, {"user_id": IN_LIVE}, {}, named, {"variant": "c"}
    (*split, unknown), metrics = asyncio.run(ask(["live", "b"], *visitors))
    assert [reply["variant"] for reply in split] == ["b", "b", "live", "live", "b"]
    assert not any("degraded" in reply for reply in split)
    assert unknown["status"] == 422 and unknown["detail"].endswith("are: live, b.")
    assert 'result="ok",variant="b"} 3.0' in metrics and 'variant="c"' not in metrics

    missing, metrics = asyncio.run(ask(["live"], in_b, named))
    assert [(r["variant"], r["degraded"]) for r in missing] == [("live", ["variant"])] * 2
    assert 'result="not_loaded",variant="b"} 2.0' in metrics and 'result="ok"' not in metrics

    (plain, unknown), metrics = asyncio.run(ask(None, in_b, named))
    assert (plain["variant"], unknown["status"]) == ("live", 422) and 'variant="' not in metrics

    lines = list(map(json.loads, log.read_text().splitlines()))
    for reply, line in zip([*split, *missing, plain], lines, strict=True):
        assert all(reply[name] == line[name] for name in ("request_id", "variant", "release"))
        assert line.get("items", []) == [item["id"] for item in reply.get("items", ())]
    chosen = ["hash", "hash", "hash", "no_id", "named", "not_loaded", "named", "hash"]
    assert [line["chosen"] for line in lines] == chosen
    assert [line["shares"] for line in lines] == [{"b": 0.5}] * 7 + [{}]
    assert f'"{IN_B}"' not in log.read_text()


def test_a_caller_cannot_choose_the_request_id_and_rows_keep_their_checks(gateway, unpack):
    folder = unpack("click-run2-release2") / "dlrm"

    async def ask():
        async with gateway(folder / "repository", folder / "log") as http:
            post = partial(http.post, "/v1/score", headers={"x-request-id": "mine"})
            extras = {}, {"request_id": "mine"}, {"user_id": 1.5}, {"variant": 1}
            return [(await post(json={"rows": []} | extra)).json() for extra in extras]

    replies = asyncio.run(ask()) + asyncio.run(ask())
    assert [reply.get("status") for reply in replies] == [None, 422, 422, 422] * 2
    assert len({reply["request_id"] for reply in replies} - {"mine"}) == 8


def test_labels_are_bounded_however_many_variants_come_and_go(tmp_path):
    meter = Meter(tmp_path, 0, "1")

    async def count():
        for number in range(1_000):
            for result in ("ok", "degraded", "refused", "failed", "not_loaded"):
                meter.count_for_variant(f"{number:032}", result, 0.001)
        await asyncio.sleep(0)

    asyncio.run(count())
    assert 'result="ok",variant="(other)"} 980.0' in exposition(tmp_path).decode()
