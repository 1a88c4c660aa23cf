import json
import re
from urllib.parse import urljoin

import pytest

import rankline
from rankline_contract.errors import ConfigError
from rankline_server.common.options import GatewayOptions, keys_in
from rankline_server.http.keys import Keys
from rankline_server.serve import warn_if_exposed

ITEMS = {f"i{number}" for number in range(20)}
READS = [("POST", "/v1/recommend"), ("GET", "/v1/items/i1/similar"), ("GET", "/v1/releases")]
READS += [("GET", "/metrics")]
WRITES = [("POST", "/v1/events"), ("PUT", "/v1/items"), ("DELETE", "/v1/users/nobody")]


@pytest.fixture(scope="module")
def guarded(gateway):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKLINE_READ_KEYS", "old-secret, new-secret")
        patch.setenv("RANKLINE_WRITE_KEYS", "write-secret")
        with gateway("--log", "all") as started:
            patch.undo()
            yield started


@pytest.mark.parametrize(
    ("headers", "reading", "writing"),
    [
        ({}, 401, 401),
        ({"x-api-key": ""}, 401, 401),
        ({"x-api-key": b"\xff"}, 401, 401),
        ({"authorization": "Bearer old-secre"}, 401, 401),
        ({"authorization": "Basic write-secret"}, 401, 401),
        ({"authorization": "bearer old-secret"}, 200, 403),
        ({"x-api-key": "new-secret", "authorization": "Basic proxy"}, 200, 403),
        ({"authorization": "Bearer write-secret"}, 200, 200),
    ],
)
def test_keys_decide_who_reads_and_who_writes(guarded, headers, reading, writing):
    bodies = {"/v1/recommend": {}, "/v1/events": {"events": []}, "/v1/items": {"items": []}}
    for routes, status in ((READS, reading), (WRITES, writing)):
        for method, path in routes:
            reply = guarded.http.request(method, path, headers=headers, json=bodies.get(path))
            assert reply.status_code == status, path
            assert ("www-authenticate" in reply.headers) == (status == 401)
    for path in ("/health/live", "/health/ready", "/docs"):
        assert guarded.http.get(path, headers=headers).status_code == 200


def test_the_client_and_the_load_tester_send_a_key_and_no_log_shows_it(
    guarded, command, eventually
):
    load = [
        "--input-data",
        guarded.repository,
        "--timeout",
        60_000,
        "--warmup",
        0,
        "-p",
        100,
        "-r",
        3,
        "--json",
    ]
    result = command("bench", "-u", guarded.url, "-H", "X-API-Key: new-secret", *load)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["results"][0]["errors"] == 0
    with rankline.Client(guarded.url, api_key="new-secret") as client:
        request_id = client.recommend("somebody@example.com").request_id
    eventually(lambda: request_id in guarded.log.read_text())
    assert "secret" not in guarded.log.read_text() and "somebody" not in guarded.log.read_text()


def test_read_keys_alone_close_writes_and_write_keys_alone_leave_reads_open():
    Keys([], ["w"]).check([], writes=False)
    for keys, headers in ((Keys(["r"], []), [(b"x-api-key", b"r")]), (Keys([], ["w"]), [])):
        with pytest.raises(Exception, match="API key"):
            keys.check(headers, writes=True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "10.0.0.5:8080", "origin": "http://other.test"}, 403),
        ({"host": "10.0.0.5:8080", "origin": "null"}, 403),
        ({"host": "rebound.test:8080", "origin": "http://rebound.test:8080"}, 403),
        ({"host": "10.0.0.5:8080", "origin": "http://10.0.0.5:8080"}, 200),
        (
            {"host": "shop.test", "origin": "https://shop.test", "sec-fetch-site": "same-origin"},
            200,
        ),
        ({"host": "shop.test"}, 200),
    ],
)
def test_without_keys_another_site_s_page_cannot_write(shop, headers, status):
    assert shop.http.post("/v1/events", json={"events": []}, headers=headers).status_code == status


@pytest.mark.parametrize(
    ("host", "keys", "warning"),
    [
        ("127.0.0.1", {}, ""),
        ("[::1]", {}, ""),
        ("0.0.0.0", {}, "erase users"),
        ("0.0.0.0", {"write_keys": ("w",)}, "read recommendations, with no API key"),
        ("0.0.0.0", {"read_keys": ("r",)}, ""),
    ],
)
def test_an_exposed_gateway_without_keys_warns(host, keys, warning):
    said = []
    warn_if_exposed(GatewayOptions(**keys), host, said.append)
    assert len(said) == bool(warning) and warning in "".join(said)


@pytest.mark.parametrize("text", [",", "clé"])
def test_keys_that_could_never_match_are_refused(monkeypatch, text):
    monkeypatch.setenv("KEYS", text)
    with pytest.raises(ConfigError, match="KEYS takes"):
        keys_in("KEYS")


def test_only_a_caller_that_may_write_moves_a_session(guarded, shop):
    def seen(started, headers, route="recommend", **body):
        body |= {"candidates": sorted(ITEMS)} if route == "rank" else {"k": 20}
        body["exclude_seen"] = True
        reply = started.http.post(f"/v1/{route}", json=body, headers=headers).raise_for_status()
        return ITEMS - {item["id"] for item in reply.json()["items"]}

    user, session = {"user_id": "bystander"}, {"session_id": "passing"}
    events = [user | {"item_id": "i1"}, session | {"item_id": "i2"}]
    for started, reader, writer in (
        (guarded, {"x-api-key": "new-secret"}, {"x-api-key": "write-secret"}),
        (shop, {"sec-fetch-site": "cross-site"}, {}),
    ):
        started.http.post("/v1/events", json={"events": events}, headers=writer).raise_for_status()
        for route in ("recommend", "retrieve", "rank"):
            assert seen(started, reader, route, **user, **session) == {"i1", "i2"}
            assert seen(started, reader, route, **user, **session, history=["i3"]) == {"i3"}
        started.http.get("/v1/items/i1/similar", params=user | session, headers=reader)
        assert (seen(started, reader, **user), seen(started, reader, **session)) == ({"i1"}, {"i2"})
        seen(started, writer, **user, **session, history=[])
        assert seen(started, reader, **user) == {"i1", "i2"}
        assert seen(started, reader, **session) == set()


def test_where_reads_are_open_they_need_the_write_key_to_write():
    keys = Keys([], ["w"])
    assert keys.may_write([(b"x-api-key", b"w")])
    assert not keys.may_write([]) and not keys.may_write([(b"x-api-key", b"other")])


@pytest.mark.parametrize(
    ("origin", "is_open"), [("http://rebound.test", False), ("http://127.0.0.1:8000", True)]
)
def test_a_proxy_that_rewrites_the_host_does_not_open_the_console(shop, origin, is_open):
    overview = shop.http.post("/console/overview", json={}, headers={"origin": origin}).json()
    assert bool(overview["customers"]) == is_open == (overview["locked"] is None)


def test_the_docs_and_the_schema_stay_behind_a_path_prefix(shop):
    outside = "https://shop.test/tools/rankline"

    def get(url):
        assert url.startswith(f"{outside}/")
        return shop.http.get(url.removeprefix(outside))

    page = urljoin(f"{outside}/docs/", get(f"{outside}/docs/").headers["location"])
    schema = urljoin(page, re.search(r"url: '(.+)'", get(page).text)[1])
    (server,) = get(schema).json()["servers"]
    assert urljoin(schema, server["url"]) == f"{outside}/"
    assert "location" not in get(f"{outside}/v1/releases/").headers
