"""The gateway as a FastAPI app: middleware, tracing, CORS and a path prefix."""

import asyncio
import re
from urllib.parse import urljoin

import httpx
import pytest

import rankline
from rankline_contract.errors import ConfigError
from rankline_server.common.options import checked_origin, checked_prefix

SHOP, LOCAL, PREFIX = "https://shop.test", "http://localhost:3000", "/tools/rankline"
ALLOWED = "access-control-allow-origin"
KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def proxied(gateway):
    options = "--cors-origin", "HTTPS://Shop.test:443/", "--cors-origin", LOCAL
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKLINE_READ_KEYS", "secret")
        patch.setenv("RANKLINE_WRITE_KEYS", "secret")
        with gateway(*options, "--path-prefix", "tools/rankline/") as started:
            patch.undo()
            yield started


def test_middleware_sees_every_route_with_its_template_and_its_handler(in_process, unpack):
    seen = []

    async def watch(request, call_next):
        reply = await call_next(request)
        route = request.scope["route"]
        seen.append((route.path_format, route.endpoint.__name__, reply.status_code))
        return reply

    async def ask():
        async with in_process(unpack()) as (app, http):
            app.middleware("http")(watch)
            await http.post("/v1/recommend", json={"k": 0})
            await http.get("/v1/items/i1/similar")
            await http.delete("/v1/users/u1")
            return await http.post("/v1/recommend", json={"history": ["i1"]})

    assert asyncio.run(ask()).json()["source"] == "model"
    assert seen == [
        ("/v1/recommend", "recommend", 422),
        ("/v1/items/{id}/similar", "similar", 200),
        ("/v1/users/{id}", "users", 409),
        ("/v1/recommend", "recommend", 200),
    ]


def test_opentelemetry_gets_a_span_for_the_route(in_process, unpack, monkeypatch):
    pytest.importorskip("fastapi.telemetry", reason="FastAPI traces by itself in later versions")
    from opentelemetry import trace

    names = []

    class Span(trace.NonRecordingSpan):
        def is_recording(self):
            return True

        def update_name(self, name):
            names.append(name)

    class Provider(trace.TracerProvider, trace.NoOpTracer):
        def get_tracer(self, *_, **__):
            return self

        def start_span(self, *_, **__):
            return Span(trace.INVALID_SPAN_CONTEXT)

    async def ask():
        async with in_process(unpack()) as (_, http):
            (await http.get("/v1/items/i1/similar")).raise_for_status()

    monkeypatch.setenv("OTEL_SERVICE_NAME", "rankline")
    monkeypatch.setattr(trace, "get_tracer_provider", Provider)
    asyncio.run(ask())
    assert "GET /v1/items/{id}/similar" in names


def test_the_schema_has_each_route_once_with_its_body_and_its_keys(proxied, shop):
    schema = proxied.http.get("/openapi.json").json()
    operations = {(m, p): o for p, path in schema["paths"].items() for m, o in path.items()}
    guarded = {route for route, operation in operations.items() if "security" in operation}
    assert guarded == {route for route in operations if route[1].startswith("/v1/")}
    assert len(guarded) == 15 and set(schema["components"]["securitySchemes"]) == {
        "bearer",
        "header",
    }
    assert "ListRequest" in str(operations["post", "/v1/recommend"]["requestBody"])
    names = [each["name"] for each in operations["get", "/v1/items/{id}/similar"]["parameters"]]
    assert names[:2] == ["id", "k"] and len(names) == len(set(names))
    assert "security" not in shop.http.get("/openapi.json").text


def preflight(started, origin, method="POST", path="/v1/recommend"):
    asked = {"access-control-request-headers": "authorization, content-type, x-api-key"}
    asked |= {"origin": origin, "access-control-request-method": method}
    return started.http.options(path, headers=asked)


def test_a_preflight_needs_no_key_and_passes_only_for_a_named_origin(proxied, shop):
    for origin, *route in ((SHOP,), (LOCAL, "PUT", "/v1/items"), (SHOP, "DELETE", "/v1/users/a")):
        reply = preflight(proxied, origin, *route)
        assert (reply.status_code, reply.headers[ALLOWED]) == (200, origin)
        assert "x-api-key" in reply.headers["access-control-allow-headers"]
    for refused in (preflight(proxied, "https://other.test"), preflight(shop, SHOP)):
        assert refused.is_client_error and ALLOWED not in refused.headers
    assert ALLOWED not in shop.http.post("/v1/recommend", json={}, headers={"origin": SHOP}).headers


@pytest.mark.parametrize(
    ("path", "key", "body", "status"),
    [
        ("/v1/recommend", KEY, b"{}", 200),
        ("/v1/recommend", {}, b"{}", 401),
        ("/v1/recommend", KEY, b'{"k": 0}', 422),
        ("/v1/recommend", KEY, b" " * (5 << 20), 413),
        ("/v1/releases", KEY, b"", 405),
        ("/v1/nothing", KEY, b"", 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_page_can_read_errors_too(proxied, path, key, body, status):
    reply = proxied.http.post(path, content=body, headers=key | {"origin": SHOP})
    assert (reply.status_code, reply.headers[ALLOWED]) == (status, SHOP)
    assert reply.headers["access-control-expose-headers"] == "Retry-After"


@pytest.mark.parametrize(("origins", "status"), [((SHOP,), 200), ((LOCAL,), 403), (("*",), 403)])
def test_without_keys_only_a_named_origin_may_write(in_process, unpack, origins, status):
    async def post():
        async with in_process(unpack(), cors_origins=origins) as (_, http):
            headers = {"origin": SHOP, "sec-fetch-site": "cross-site"}
            return await http.post("/v1/events", json={"events": []}, headers=headers)

    assert asyncio.run(post()).status_code == status


def test_everything_answers_under_the_prefix_and_without_it(proxied):
    assert proxied.url.endswith(PREFIX)
    for base in (proxied.url, proxied.url.removesuffix(PREFIX)):
        with httpx.Client(headers=KEY, timeout=60) as http:
            for path in ("", "/", "/console/main.js", "/health/live", "/health/ready", "/metrics"):
                assert http.get(base + path).status_code == 200, path
            assert http.post(f"{base}/console/overview").json()["live"] == "1"
            page = http.get(f"{base}/docs/", follow_redirects=True)
            schema = urljoin(str(page.url), re.search(r"url: '(.+)'", page.text)[1])
            (server,) = http.get(schema).json()["servers"]
            assert urljoin(schema, server["url"]) == f"{base}/"
            assert http.get(f"{proxied.url}x/health/live").status_code == 404
        with rankline.Client(base, api_key="secret") as client:
            assert client.recommend(history=["i1"]).source == "model"
            assert client.similar("i1").ids
    assert 'route="/v1/recommend"' in proxied.http.get("/metrics", headers=KEY).text


def test_the_async_client_takes_a_url_with_the_prefix(proxied):
    async def ask():
        async with rankline.AsyncClient(proxied.url, api_key="secret") as client:
            return await client.recommend(history=["i1"])

    assert asyncio.run(ask()).source == "model"


@pytest.mark.parametrize("id_", ["i1%0A", "%0Ai1", "i1%2Fsimilar", "i1%2F"])
def test_an_id_in_a_path_is_taken_whole(shop, id_):
    reply = shop.http.get(f"/v1/items/{id_}/similar")
    assert reply.status_code == 404 and "has no item" in reply.json()["detail"]


def test_a_line_end_after_an_id_does_not_erase_another_user(shop):
    shop.post({"user_id": "whole", "item_id": "i1"}).raise_for_status()
    shop.http.delete("/v1/users/whole%0A").raise_for_status()
    assert shop.seen(user_id="whole") == {"i1"}


@pytest.mark.parametrize(
    "given", ["", "null", "shop.test", f"{SHOP}/app", "https://*.shop.test", f"{SHOP},{LOCAL}"]
)
def test_an_origin_that_could_never_match_is_refused(given):
    with pytest.raises(ConfigError, match="is not an origin"):
        checked_origin(given)


@pytest.mark.parametrize(
    "given", [SHOP, "/a b", "/a//b", "/a/../b", "/é", "/{id}", "/v1", "/docs/a"]
)
def test_a_prefix_that_could_not_work_is_refused(command, tmp_path, given):
    result = command("serve", "--repository", tmp_path, "--path-prefix", given)
    assert result.returncode == 2 and "--path-prefix" in result.stderr


def test_usual_spellings_are_taken():
    assert [checked_prefix(given) for given in ("", "/", "a", "/v1.2/")] == ["", "", "/a", "/v1.2"]
    for origin in ("*", "http://[::1]:8080", "http://a.test:443", "capacitor://localhost"):
        assert checked_origin(origin) == origin
