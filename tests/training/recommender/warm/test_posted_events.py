"""From a post, through the store and dumps, into the next run: each event once, as what it is."""

import contextlib
import json
import sqlite3
import time

import httpx
import polars as pl
import pytest

import rankline
from rankline_client import Event
from rankline_server.store import prepare_store
from rankline_server.store.base import NewEvent
from rankline_server.store.sqlite import writes
from rankline_training.recommender.run import Run

QUICK = {"retrieval.epochs": 1}


@pytest.fixture
def gateway(serve):
    @contextlib.contextmanager
    def started(repository):
        with serve(repository, "--engine", "local") as server, rankline.Client(server.url) as c:
            c.url = server.url
            yield c

    return started


@pytest.fixture
def dump(command, tmp_path):
    def write(repository, name="events.parquet"):
        ended = command("events", "dump", "--repository", repository, "--out", tmp_path / name)
        assert ended.returncode == 0, ended.stderr
        return tmp_path / name

    return write


def posts(log, kind=None):
    return [Event(item, at, kind, user_id=user) for user, item, at in log.rows()]


def scored(reply):
    return [(item.id, round(item.score, 4)) for item in reply.items]


def test_a_folder_of_nightly_dumps_has_each_event_once(live, days, train, gateway, dump, tmp_path):
    with gateway(live) as client:
        for night, end in enumerate((74, 78)):
            client.add_events(posts(days(end - 4, end)))
            dump(live, f"dumps/{night}.csv")
    alone = train(tmp_path / "dumps", tmp_path / "alone", QUICK | {"ranker": None})
    joined = train(tmp_path / "dumps", tmp_path / "joined", QUICK, warm_start=live)
    counts = [Run.open(run).record.data.events for run in (alone, joined)]
    assert counts == [days(70, 78).height, days(0, 78).height]


@pytest.mark.parametrize("zone", [None, "Etc/GMT+5"])
def test_posted_events_that_a_local_log_has_too_count_once(
    days, train, gateway, dump, tmp_path, zone
):
    local = days(0, 40).with_columns(pl.from_epoch(pl.col("time") - 5 * 3_600).cast(pl.String))
    columns = rankline.Columns(time_zone=zone) if zone else None
    first = train(local, tmp_path / "first", QUICK | {"ranker": None}, columns=columns)
    rankline.export(first, live := tmp_path / "repository", quiet=True)
    with gateway(live) as client:
        users = days(38, 40)["user"].unique()
        before = [scored(client.recommend(user)) for user in users]
        client.add_events(posts(days(38, 40)))
        assert [scored(client.recommend(user)) for user in users] == before
        client.add_events(posts(days(40, 42)))
    second = train(dump(live), tmp_path / "second", QUICK, warm_start=live)
    assert Run.open(second).record.data.events == days(0, 42).height


@pytest.mark.parametrize("time", ["0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z", 0])
def test_an_unset_date_is_refused(live, gateway, time):
    with gateway(live) as client:
        event = {"user_id": "u1", "item_id": "i1", "time": time}
        reply = httpx.post(f"{client.url}/v1/events", json={"events": [event]})
    assert reply.status_code == 422 and "unset date" in reply.json()["detail"]


def test_a_dislike_leaves_a_user_s_lists_for_good_and_a_removal_lifts_nothing(
    live, days, train, gateway, dump, command, eventually, tmp_path
):
    users = days(60, 70)["user"].unique().sort()[:8].to_list()

    def disliked_ones(recommender):
        return {u for u in users if best[u] in recommender.recommend(u, k=60).ids}

    def mailed(*options):
        out = tmp_path / "mailing.csv"
        assert not command("predict", "--repository", live, "--out", out, *options).returncode
        return set(pl.read_csv(out).select("user_id", "item_id").rows()) & set(best.items())

    with gateway(live) as client:
        lists = {user: client.recommend(user, k=20, exclude_seen=False) for user in users}
        for kind in ("remove_from_cart", "refund"):
            client.add_events([Event(lists[u].ids[-1], type=kind, user_id=u) for u in users])
        for user, before in lists.items():
            assert scored(client.recommend(user, k=20, exclude_seen=False)) == scored(before)

        best = {user: client.recommend(user).ids[0] for user in users}
        client.add_events([Event(best[u], type="not_interested", user_id=u) for u in users])
        user, item = users[0], best[users[0]]
        assert not disliked_ones(client) and not mailed()
        for reply in (
            client.recommend(user, history=["i1"], k=60, exclude_seen=False),
            client.recommend(history=["i1", Event(item, type="dislike")], k=60, exclude_seen=False),
            client.rank([f"i{number}" for number in range(60)], user_id=user),
            client.similar("i1" if item != "i1" else "i2", k=60, user_id=user),
        ):
            assert item not in reply.ids and len(reply.ids) >= 58

        client.add_events(posts(days(70, 74).filter(~pl.col("user").is_in(users))))
        rankline.export(train(dump(live), tmp_path / "run", warm_start=live), live, quiet=True)
        eventually(lambda: client.releases()["serving"] == "2")
        assert not disliked_ones(client)
    assert not disliked_ones(rankline.load(live)) and not mailed("--store", "none")


@pytest.mark.parametrize("afresh", [False, True])
def test_views_and_removals_are_learned_as_types_and_make_nothing_popular(
    live, days, train, gateway, dump, tmp_path, afresh
):
    popular = rankline.load(live).recommend("a stranger", k=60).ids
    viewed, removed = popular[-2:]
    visits = days(70, 74)
    with gateway(live) as client:
        for item, kind in ((viewed, "view"), (removed, "remove")):
            stored = client.add_events(posts(visits.with_columns(item=pl.lit(item)), kind))
        assert stored.unknown_types == ("remove",)
        assert client.add_events(posts(visits[:1], "view")).unknown_types == ("view",)
    brief = {"ranker": {"epochs": 2, "max_users": 300}}
    run = train(dump(live), tmp_path / "run", brief, warm_start=live, afresh=afresh)
    types = Run.open(run).record.settings["event_types"]
    assert dict(zip(types["names"][1:], types["targets"][1:], strict=True)) == {
        "remove": False,
        "view": False,
    }
    rankline.export(run, live, quiet=True)
    assert rankline.load(live).recommend("a stranger", k=60).ids == popular


@pytest.mark.parametrize("kind", ["view", "gekauft"])
def test_a_site_that_posts_one_type_has_a_log_without_types(
    live, days, train, gateway, dump, tmp_path, kind
):
    new = days(70, 74)
    user = new["user"][0]
    history = posts(days(0, 74).filter(user=user))
    with gateway(live) as client:
        assert client.add_events(posts(new, kind)).unknown_types == ()
        assert scored(client.recommend(user)) == scored(client.recommend(history=history))
    record = Run.open(train(dump(live), tmp_path / "run", QUICK, warm_start=live)).record.to_json()
    assert record["settings"]["event_types"] is None
    assert record["data"]["warm_start"]["new"] == new.height


def test_train_says_what_it_predicts(days, command, tmp_path):
    kinds = ["Order Completed", "Product Viewed", "Product Removed"]
    log = days(0, 30)
    log.with_columns(did=pl.Series(kinds * log.height)[: log.height]).write_csv(tmp_path / "a.csv")
    options = "--event-column", "did", "--set", "retrieval.epochs=1", "--set", "ranker=null"
    said = command("train", tmp_path / "a.csv", "--out", tmp_path / "run", *options).stderr
    assert (
        "Predicting: 'Order Completed'. Reading: 'Product Viewed'. "
        "Not learning from: 'Product Removed'." in said
    )
    types = json.loads((tmp_path / "run/run.json").read_text())["settings"]["event_types"]
    assert (types["names"][0], types["targets"]) == (kinds[0], [True, False, False])
    targets = "--set", "events.targets=[Product Removed]"
    ended = command("train", tmp_path / "a.csv", "--out", tmp_path / "other", *options, *targets)
    assert ended.returncode == 2 and "speak against their items" in ended.stderr


def test_a_dump_of_new_events_resumes_where_the_live_run_ended(
    live, days, train, command, tmp_path
):
    address, now = prepare_store(None, live, pytest.fail), time.time_ns() // 1000

    def night(number, log, days_ago, session=()):
        came = now - days_ago * 86_400 * 10**6
        events = [
            NewEvent(u, None, i, at, came + 10**7 * n) for n, (u, i, at) in enumerate(log.rows())
        ]
        with contextlib.closing(sqlite3.connect(address)) as database, database:
            writes.add(database, [*events, *session], 3_600)
        out = tmp_path / f"{number}.parquet"
        command("events", "dump", "--new", "--repository", live, "--out", out)
        run = train(out, tmp_path / f"run-{number}", QUICK, warm_start=live)
        return pl.read_parquet(out).height, run

    visit = NewEvent(None, "visit", "i1", days(70, 71)["time"][0], now - 5 * 86_400 * 10**6)
    dumped, run = night(1, days(70, 74), 5, [visit])
    assert dumped == days(70, 74).height + 1
    rankline.export(run, live, force=True, quiet=True)
    with contextlib.closing(sqlite3.connect(address)) as database, database:
        writes.merge(database, [("visit", "u1")])
    # The session was open, so the next dump goes back to it, and finds that it has a user now.
    dumped, run = night(2, days(74, 78), 4)
    assert dumped == days(70, 78).height + 1 and not Run.open(run).log().data.anonymous.any()
    rankline.export(run, live, force=True, quiet=True)
    # A night that is not exported loses nothing. The last five minutes come again.
    assert night(3, days(78, 80), 3)[0] == days(78, 80).height + 31
    dumped, run = night(4, days(80, 82), 2)
    assert dumped == days(78, 82).height + 31
    assert Run.open(run).record.data.events == days(0, 82).height + 1
