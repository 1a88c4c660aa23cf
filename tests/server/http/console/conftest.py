"""One repository and two real gateways on it. Both listen on loopback.

Release 1 is live, with a ranker and hostile ids and titles. Release 2 has no ranker and no item
file, and is the variant `b`. Release 3 is the first run again, and is not served.
"""

import contextlib
import shutil
from types import SimpleNamespace

import httpx
import polars as pl
import pytest

import rankline
from rankline_releases.repository import Repository
from rankline_releases.variants import pointed, with_share

HOSTILE_TITLES = [
    '<img src=x onerror="document.title=1">',
    "</td></table><script>document.title=1</script>",
    '"><iframe src="/health/live">',
    "&lt;b&gt; ${1+1} {{7*7}} \u202eRTL",
    "W" * 290,
]
HOSTILE_ID = "<b id='x'>&amp;/?#"
TINY = {"epochs": 1, "max_length": 8, "width": 16}


@pytest.fixture(scope="session")
def shop(ring_log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    log = ring_log(users=80, items=30).with_columns(
        pl.col("item").replace("i0", HOSTILE_ID), pl.col("user").replace("u0", HOSTILE_ID)
    )
    ids = [HOSTILE_ID, *(f"i{number}" for number in range(1, 30))]
    plain = [
        f"Große Teapot {number}" if number % 2 else f"Red mug {number}" for number in range(30)
    ]
    titles = dict(zip(ids, HOSTILE_TITLES + plain[len(HOSTILE_TITLES) :], strict=True))
    items = pl.DataFrame({"item": ids, "title": list(titles.values())})
    items = items.with_columns(kind=pl.col("title").str.extract("(mug|Teapot)").fill_null("odd"))
    ranker = {"epochs": 1, "keep": "always"}
    settings = {"refit": False, "retrieval": TINY, "candidates": 16}
    ranked = rankline.train(
        log, folder / "ranked", items=items, settings=settings | {"ranker": ranker}, quiet=True
    )
    # Another order of the items, so that the two releases disagree.
    other = log.with_columns(pl.col("item").replace(ids, [ids[7 * n % 30] for n in range(30)]))
    bare = rankline.train(other, folder / "bare", recipe="hstu", settings=settings, quiet=True)
    repository = folder / "repository"
    rankline.export(ranked, repository)
    rankline.export(bare, repository, promote=False)
    rankline.export(ranked, repository, promote=False)
    Repository.at(repository).change(lambda live: with_share(pointed(live, "b", 2), "b", 0.5))

    def history(user):
        return log.filter(pl.col("user") == user).sort("time")["item"].to_list()

    return SimpleNamespace(
        repository=repository, titles=titles, history=history, hostile_id=HOSTILE_ID, log=log
    )


@pytest.fixture(scope="session")
def start(serve, shop, eventually, tmp_path_factory):
    """A gateway on a copy of the repository, once it serves the variant too."""

    @contextlib.contextmanager
    def started(*options, read_key="", write_key=""):
        repository = shutil.copytree(shop.repository, tmp_path_factory.mktemp("copy") / "models")
        with contextlib.ExitStack() as stack:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RANKLINE_READ_KEYS", read_key)
                patch.setenv("RANKLINE_WRITE_KEYS", write_key)
                server = stack.enter_context(serve(repository, *options))
            headers = {"x-api-key": write_key} if write_key else {}
            http = httpx.Client(base_url=server.url, timeout=90, headers=headers, verify=False)
            stack.enter_context(http)

            def post(path, **body):
                reply = http.post(path, json=body)
                assert reply.status_code == 200, reply.text
                return reply.json()

            eventually(lambda: "b" in post("/console/overview")["variants"])
            yield SimpleNamespace(**vars(server), repository=repository, http=http, post=post)

    return started


@pytest.fixture(scope="session")
def keyed(start, tmp_path_factory):
    """Its client has the write key. A test uses its own customers, and undoes its item changes."""
    shown = tmp_path_factory.mktemp("shown") / "shown.jsonl"
    options = "--engine", "local", "--shown-log", shown
    with start(*options, read_key="reader-key", write_key="writer-key") as gateway:
        gateway.shown = shown
        yield gateway
