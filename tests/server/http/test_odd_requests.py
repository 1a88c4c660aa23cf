"""Whatever is sent gets a right answer or a 4xx."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import rankline


@pytest.fixture(scope="module")
def clicks(gateway, click_log, tmp_path_factory):
    root = tmp_path_factory.mktemp("clicks")
    click_log(600).write_csv(root / "log.csv")
    settings = {"max_steps": 5}
    run = rankline.train(
        root / "log.csv", root / "run", recipe="dlrm", settings=settings, quiet=True
    )
    rankline.export(run, root / "repository", quiet=True)
    with gateway(repository=root / "repository") as started:
        yield started


def fuzz(started, folder, *options):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{started.url}/openapi.json"]
    command += ["--checks", f"{checks},response_schema_conformance", "--seed", "0", "--no-shrink"]
    command += ["--phases", "examples,fuzzing", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", "--request-timeout", "60", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr


def test_schemathesis_finds_no_fault(gateway, clicks, tmp_path):
    with gateway() as started:
        fuzz(started, tmp_path, "--max-examples", "15")
        assert started.metric("requests_total") > 100
    fuzz(clicks, tmp_path, "--max-examples", "30", "--include-path", "/v1/score")


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("recommend", rb'{"user_id": "\ud800"}', 400),
        ("events", rb'{"events": [{"user_id": "\udfff", "item_id": "i1"}]}', 400),
        ("recommend", b'{"user_id": "", "session_id": "", "exclude": [""]}', 200),
        ("recommend", rb'{"user_id": "\u0000", "session_id": 1' + b"0" * 400 + b"}", 200),
        ("recommend", b'{"user_id": "u2", "time": "9999-12-31T23:59:59Z"}', 200),
        ("rank", b'{"history": [{"item_id": "i1", "time": 2.5e11}], "candidates": ["i2"]}', 200),
        ("recommend", b'{"time": 1e999}', 422),
        ("recommend", b'{"time": 1' + b"0" * 400 + b"}", 422),
        ("recommend", b'{"k": 1' + b"0" * 400 + b"}", 422),
        ("recommend", b'{"filter": {"a": {"min": NaN}}}', 422),
        ("recommend", b'{"filter": {"a": ' + b"[" * 150 + b"]" * 150 + b"}}", 422),
        ("recommend", b'{"filter": {"a": ' + b"[" * 250 + b"]" * 250 + b"}}", 400),
        ("recommend", b"[" * 1_000_000, 400),
        ("recommend", b'{"attributes": "title"}', 422),
        ("recommend", b'{"history": [' + b"null," * 800_000 + b"null]}", 422),
        ("events", b'{"events": [' + b"{}," * 10_000 + b"{}]}", 422),
        ("score", b'{"rows": []}', 409),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_values(shop, route, body, status):
    reply = shop.http.post(f"/v1/{route}", content=body)
    assert reply.status_code == status, reply.text
    assert all(isinstance(item["score"], float) for item in reply.json().get("items", ()))


def fields(count):
    return b",".join(b'"f%d":0' % number for number in range(count))


MULTIPLYING = [
    ("POST /v1/recommend", b"{%b}" % fields(300_000), "f0 is not a field"),
    ("POST /v1/rank", b'{"history": [{%b}]}' % fields(300_000), "history[0].f0 is not a field"),
    ("POST /v1/retrieve", b'{"filter": {%b}}' % fields(300_000), "at most 10,000 fields"),
    ("POST /v1/recommend", b'{"k": 1%b}' % (b',"k": 1' * 20_000), "at most 10,000 fields"),
    ("POST /v1/recommend", b'{"filter": {"a": [%b0]}}' % (b"[]," * 10**6), "125,000 lists"),
    ("POST /v1/events", b'{"events": [%b0]}' % (b"{}," * 10**6), "50,000 objects"),
    ("POST /v1/events", b'{"events": [{%b}]}' % fields(300_000), "at most 10,000 fields"),
    ("PUT /v1/items", b'{"items": [], %b}' % fields(300_000), "at most 10,000 fields"),
    ("POST /v1/score", b'{"rows": [], %b}' % fields(10**6), "at most 10,000 fields"),
    ("POST /v1/score", b'{"rows": [], %b}' % fields(50_000), "at most 10,000 fields"),
    ("POST /v1/score", b'{"rows": [{%b}]}' % fields(10**6), "at most 10,000 fields"),
    (
        "POST /v1/recommend",
        b'{"history": [{"item_id": "i1", "%b": 0}]}' % (b"x" * 10**6),
        "is not a field",
    ),
]


@pytest.mark.parametrize(("route", "body", "cause"), MULTIPLYING, ids=lambda v: str(v)[:30])
def test_a_body_whose_cost_would_multiply_is_refused_by_its_shape(shop, clicks, route, body, cause):
    reply = (clicks if "score" in route else shop).http.request(*route.split(), content=body)
    assert reply.status_code == 422 and cause in reply.json()["detail"] and len(reply.text) < 500


def test_scores_are_those_of_the_notebook_api(clicks, click_log):
    rows = [*click_log(20, seed=3).drop("click", "impression").to_dicts(), {}]
    with rankline.Client(clicks.url) as client:
        expected = rankline.load(clicks.repository).score(rows).scores
        assert client.score(rows).scores == pytest.approx(expected, abs=1e-6)
        assert client.score([]).scores == ()
        assert client.releases()["releases"][0]["kind"] == "click"
    assert clicks.http.post("/v1/recommend", json={}).status_code == 409


@pytest.mark.parametrize(
    ("rows", "statuses"),
    [
        (b'[{"price": NaN}, {"price": 1e999}, {"price": -1e308}]', (200, 422)),
        (b'[{"price": 1' + b"0" * 400 + b', "site": 1' + b"0" * 400 + b"}]", (200, 422)),
        (b'[{"site": {"a": [1]}}]', (422,)),
        (b'[{"prize": 1}]', (422,)),
        (rb'[{"site": "\ud800"}]', (400,)),
        (b"[[1]]", (422,)),
        (b'[], "more": 1', (422,)),
        (b"[" + b"{}," * 8192 + b"{}]", (422,)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_rows(clicks, rows, statuses):
    reply = clicks.http.post("/v1/score", content=b'{"rows": ' + rows + b"}")
    assert reply.status_code in statuses, reply.text
    scores = json.loads(reply.text, parse_constant=pytest.fail).get("scores", ())
    assert all(0 <= score <= 1 for score in scores)
