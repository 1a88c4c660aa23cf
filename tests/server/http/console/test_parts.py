"""The console's bounds and rules, with no server."""

import asyncio
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from rankline_contract.catalogue.attributes import ItemAttributes, pack_attributes
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import user_digest
from rankline_server.engines.engine import LocalEngine
from rankline_server.engines.shedding import Overloaded
from rankline_server.http.console import items, routes, search, shelf
from rankline_server.http.keys import Keys
from rankline_server.store.changes import Changes

NO_KEYS, BOTH = Keys([], []), Keys(["r"], ["w"])


@pytest.mark.parametrize(
    ("keys", "sent", "reason"),
    [
        (NO_KEYS, {"host": "127.0.0.1:8080", "sec-fetch-site": "same-origin"}, None),
        (NO_KEYS, {"host": "LOCALHOST"}, None),
        (NO_KEYS, {"host": "[::1]:8080"}, None),
        (NO_KEYS, {"host": "rebound.example:8080"}, "host name"),
        (NO_KEYS, {"host": "127.0.0.1.example"}, "host name"),
        (NO_KEYS, {"host": "localhost.example"}, "host name"),
        (NO_KEYS, {}, "host name"),
        (NO_KEYS, {"host": "localhost", "sec-fetch-site": "same-site"}, "own page"),
        (NO_KEYS, {"host": "localhost", "sec-fetch-site": "cross-site"}, "own page"),
        (BOTH, {"host": "shop.example", "authorization": "Bearer w"}, None),
        (BOTH, {"host": "localhost", "x-api-key": "r"}, "only read"),
        (Keys([], [], ["*"]), {"host": "10.0.0.5", "origin": "http://10.0.0.5"}, None),
        (Keys([], [], ["*"]), {"host": "10.0.0.5", "origin": "http://10.0.0.9"}, "own page"),
        (Keys([], [], ["http://[::1]"]), {"host": "[::1]:1", "origin": "http://[::1]"}, "own page"),
        (Keys([], ["w"]), {"host": "localhost"}, "none that is known"),
        (Keys(["r"], []), {"host": "localhost", "x-api-key": "r"}, "has none"),
    ],
)
def test_who_may_see_customers(keys, sent, reason):
    refusal = keys.refusal_of_private([(k.encode(), v.encode()) for k, v in sent.items()])
    assert refusal is None if reason is None else reason in refusal


def catalogue_of(titles):
    """Later items are more popular."""
    count = len(titles)
    popularity = np.arange(count, dtype=np.float32).reshape(1, -1, 1).repeat(4, axis=2)
    arrays = {"vectors": np.zeros((count, 1)), "moments": np.zeros(1), "popularity": popularity}
    attributes = ItemAttributes(count, pack_attributes({"label": titles}, "label"))
    return Catalogue([str(item) for item in range(count)], arrays, attributes)


TEXT = st.text("aAbß1 \n", max_size=5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.none() | TEXT, min_size=1, max_size=8), st.integers(1, 40), TEXT)
def test_search_equals_reading_every_title(titles, repeats, text):
    titles = titles * repeats
    lines = {str(item): f"{item} {title or ''}".casefold() for item, title in enumerate(titles)}
    words = text.casefold().split()
    matches = [id_ for id_ in reversed(lines) if all(word in lines[id_] for word in words)]
    expected = sorted(matches, key=lambda id_: id_ != text.strip())[: search.FOUND + 1]
    finding = search.Search(Changes(None)).find(catalogue_of(titles), text)
    assert asyncio.run(finding) == expected


def test_a_long_search_lets_other_requests_run(monkeypatch):
    monkeypatch.setattr(search, "_TURN_SECONDS", -1)
    catalogue = catalogue_of([f"title {item}" for item in range(5_000)])

    async def turns_taken():
        task, turns = (
            asyncio.create_task(search.Search(Changes(None)).find(catalogue, "x")),
            0,
        )
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return turns

    assert asyncio.run(turns_taken()) > 5_000 / 200


def test_examples_leave_out_a_customer_whose_bytes_are_not_yet_gone(shop):
    snapshot = Release.live(shop.repository).open_snapshot()
    users = list(snapshot.user_ids())
    erased = {user_digest(user): 0 for user in users}
    assert items.example_customers(snapshot, erased) == []
    del erased[user_digest(users[3])]
    assert [each["id"] for each in items.example_customers(snapshot, erased)] == [users[3]]


def test_opened_releases_are_bounded_checked_and_closed(shop, tmp_path, monkeypatch):
    repository = shutil.copytree(shop.repository, tmp_path / "models")
    live, usual = Release.live(repository), sys.getswitchinterval()

    async def scenario():
        opened = shelf.Shelf(Changes(None))

        async def use(number):
            async with opened.lend(live, number) as loaded:
                assert len(opened.opened) <= 2
                return loaded.release

        first, _, again, _ = await asyncio.gather(*map(use, (1, 2, 1, 3)))
        assert not any(hasattr(loaded, "snapshot") for loaded, _, _ in opened.opened.values())
        assert again is first and list(opened.opened) == [1, 3]

        with Release(repository, "recommend", 3).model_file("rank").open("ab") as file:
            file.write(b"damage")
        with pytest.raises(HTTPException, match="Release 3 cannot be used"):
            await use(3)
        assert list(opened.opened) == [1]

        monkeypatch.setattr(shelf, "IDLE_SECONDS", 0.01)
        await use(1)
        while opened.opened:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(scenario(), 90))
    assert sys.getswitchinterval() == usual


def test_a_release_that_is_pruned_while_it_opens_is_not_called_damaged(shop, tmp_path, monkeypatch):
    repository = shutil.copytree(shop.repository, tmp_path / "models")

    def pruned_first(release):
        for folder in (repository / "recommend/3", *repository.glob("r3_*")):
            shutil.rmtree(folder)
        return LocalEngine(release)

    async def use():
        async with shelf.Shelf(Changes(None)).lend(Release.live(repository), 3):
            pass

    monkeypatch.setattr(shelf, "_EngineInThread", pruned_first)
    with pytest.raises(HTTPException, match=r"404: .* pruned"):
        asyncio.run(use())


def test_waiting_requests_cannot_fill_the_queue():
    console = routes.Console(changes := Changes(None))
    live = SimpleNamespace(changes=changes, refresh=lambda: None)

    async def slow():
        async with console.admitting(live):
            await asyncio.sleep(0)

    async def burst():
        return await asyncio.gather(*(slow() for _ in range(40)), return_exceptions=True)

    for _ in range(2):
        assert [isinstance(each, Overloaded) for each in asyncio.run(burst())].count(False) == 16
