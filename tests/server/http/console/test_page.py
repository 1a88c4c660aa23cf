"""The page in headless Chromium, against real gateways."""

import re
import tarfile
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab(program):
    """No wider than the module, as Playwright keeps an event loop running in this thread."""
    path, asked, errors = program("chromium"), [], []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=path, args=flags).new_page()
        page.set_default_timeout(60_000)
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Content Security" in said.text and errors.append(said))
        yield page, asked, errors


@pytest.fixture
def visit(tab):
    """Opens the console. Afterwards it must have thrown nothing, and asked nothing elsewhere."""
    (page, asked, errors), opened = tab, []
    page.set_viewport_size({"width": 1400, "height": 900})
    page.emulate_media(color_scheme="light", reduced_motion="reduce")
    asked.clear()
    errors.clear()

    def open_page(gateway, key=None, prefix="", slash="/"):
        def proxy(route):
            route.continue_(url=re.sub(f"{prefix}/?", "/", route.request.url, count=1))

        if prefix:
            page.route(re.compile(prefix), proxy)
        # Without the slash, the browser looks for the page's files outside the prefix at first.
        opened.append(f"{gateway.url}{prefix if slash else ''}/")
        page.goto(f"{gateway.url}{prefix}{slash}")
        if key:
            enter(page, "#key", key)
        return page

    yield open_page
    page.unroute_all(behavior="ignoreErrors")
    page.goto("about:blank")
    assert not errors
    assert [
        url for url in asked if not url.startswith(opened[0]) or "-key" in url or "?" in url
    ] == []


def enter(page, box, text):
    page.fill(box, text)
    page.press(box, "Enter")


def card(page, release):
    return page.locator(f'.answer[data-release="{release}"][aria-busy=false]')


def listed(page, release, name="ranked"):
    rows = card(page, release).locator(f".{name} tbody tr")
    expect(rows.first).to_be_visible()
    return rows.evaluate_all("rows => rows.map(row => row.dataset.item)")


def answered(gateway, route="recommend", variant="live", **question):
    return [i["id"] for i in gateway.post(f"/v1/{route}", variant=variant, **question)["items"]]


def test_a_path_prefix_needs_no_closing_slash(visit, keyed):
    page = visit(keyed, "writer-key", prefix="/tools/rankline", slash="")
    expect(page.locator("#answers")).to_contain_text("Choose a customer")
    assert page.url == f"{keyed.url}/tools/rankline/"


def test_a_customer_in_two_releases_behind_a_path_prefix(visit, keyed, shop):
    page = visit(keyed, "writer-key", prefix="/tools/rankline")
    expect(page.locator("#answers")).to_contain_text("Choose a customer")
    user = page.locator("#examples button").first.get_attribute("value")
    page.locator("#examples button").first.click()
    ours, theirs = (answered(keyed, variant=name, user_id=user) for name in ("live", "b"))
    assert (listed(page, 1), listed(page, 2)) == (ours, theirs)
    assert listed(page, 1, "retrieved") == answered(keyed, "retrieve", user_id=user)
    only_ours = [shop.titles[item] for item in ours if item not in theirs]
    assert card(page, 1).locator(".ranked .differs .title").all_text_contents() == only_ours != []
    moves = card(page, 1).locator(".move").all_text_contents()
    for place, item in enumerate(answered(keyed, "retrieve", user_id=user), start=1):
        if item in ours:
            rise = place - ours.index(item) - 1
            assert moves[ours.index(item)] == (f"{'↑↓'[rise < 0]} {abs(rise)}" if rise else "=")
    expect(page.locator("#history .title").last).to_have_text(shop.titles[shop.history(user)[0]])
    expect(card(page, 1).locator("dt")).to_have_count(6)
    expect(card(page, 2)).to_contain_text("no ranker")
    # It has no item file.
    assert card(page, 2).locator(".title").all_text_contents() == theirs

    page.select_option("#second", "3")
    expect(card(page, 3)).to_contain_text("opened for the console")
    expect(card(page, 3)).to_contain_text("10 of 10 also in release 1")
    card(page, 3).get_by_text("What the promotion gate found").click()
    expect(card(page, 3).locator("pre")).to_contain_text("Release 3")
    enter(page, "#customer", "nobody")
    expect(card(page, 1)).to_contain_text("knows no events of this customer, so it lists popular")


def test_hostile_text_stays_text_and_fits_a_phone(visit, keyed, shop):
    page = visit(keyed, "writer-key")
    page.select_option("#k", "100")
    page.select_option("#seen", "false")
    enter(page, "#customer", shop.hostile_id)
    assert shop.hostile_id in listed(page, 2)
    assert set(card(page, 1).locator(".ranked .title").all_text_contents()) == {
        *shop.titles.values()
    }
    page.set_viewport_size({"width": 320, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)

    detail = "<img src=x><b>no</b>"
    page.route(
        "**/answer", lambda route: route.fulfill(status=500, json={"detail": detail}), times=2
    )
    enter(page, "#customer", "u1")
    expect(card(page, 2).get_by_role("alert")).to_have_text(detail)
    assert page.locator("main :is(img, script, iframe, b)").count() == 0
    card(page, 2).get_by_text("Try again").click()
    enter(page, "#customer", detail)
    expect(page.locator("#history")).to_contain_text(f"No events are known for “{detail}”")
    assert page.title() == "Rankline console"
    refusal = (
        "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    )
    assert page.evaluate(refusal) == "TypeError"


def test_a_basket_by_keyboard_alone(visit, keyed, shop):
    page = visit(keyed, "reader-key")
    expect(page.locator("#customer")).to_be_focused()
    for key in ("Shift+Tab", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("no such thing")
    expect(page.locator("#search-state")).to_contain_text("no such item")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("red mug")
    expect(page.locator("#found li")).to_have_count(12)
    page.keyboard.press("ArrowDown")
    second = page.locator("#found [aria-selected=true] .id").text_content()
    assert second == keyed.post("/console/search", text="red mug")["items"][1]["id"]
    page.keyboard.press("Enter")
    # Enter comes before the results do.
    page.keyboard.type("i1\n")
    expect(page.locator("#history .title")).to_have_text([shop.titles[second], shop.titles["i1"]])
    assert listed(page, 1) == answered(keyed, history=[second, "i1"])
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#history .id")).to_have_text(["i1"])
    expect(page.locator("#search")).to_be_focused()
    assert listed(page, 1) == answered(keyed, history=["i1"])


def test_a_slow_answer_never_replaces_a_later_choice(visit, keyed):
    page, held = visit(keyed, "writer-key"), []
    enter(page, "#customer", "u1")
    listed(page, 2)
    # As if the reply were already on its way, and past cancelling.
    page.evaluate("() => { const f = fetch; fetch = (to, how) => f(to, {...how, signal: null}) }")
    page.route("**/answer", lambda route: held.append(route), times=1)
    with page.expect_request("**/answer"):
        enter(page, "#customer", "u2")
    assert page.locator("#answers tr, #history li").count() == 0
    enter(page, "#customer", "u7")
    listed(page, 2)
    with page.expect_request_finished(lambda request: "u2" in (request.post_data or "")):
        held[0].continue_()
    page.evaluate("fetch('health/live').then(reply => reply.text())")
    assert listed(page, 1) == answered(keyed, user_id="u7") != answered(keyed, user_id="u2")


def test_keys(visit, keyed):
    page = visit(keyed)
    expect(page.locator("#key-reason")).to_contain_text("needs an API key")
    expect(page.locator("#workspace")).to_be_hidden()
    enter(page, "#key", "wrong-key")
    expect(page.locator("#key-reason")).to_contain_text("not known")
    enter(page, "#key", "reader-key")
    enter(page, "#customer", "u1")
    assert listed(page, 1) == answered(keyed, user_id="u1")
    expect(page.locator("#history")).to_contain_text("this key may only read")
    expect(page.locator("#second option[value='3']")).to_be_disabled()
    assert page.locator("#examples button").count() == 0

    page.get_by_text("Enter a write key").click()
    enter(page, "#key", "writer-key")
    expect(page.locator("#history .title").first).to_be_visible()
    assert "writer-key" not in page.content() + page.url + page.input_value("#key")
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0
    assert page.context.cookies() == []
    page.get_by_text("Forget the key").click()
    expect(page.locator("#key-reason")).to_be_visible()
    assert page.locator("[data-item], #examples button").count() == 0


def test_the_page_follows_a_change_of_release(visit, keyed):
    def as_if_release_2_went_live(route):
        overview = route.fetch().json() | {"live": "2", "variants": {"live": "2"}}
        route.fulfill(json=overview)

    page = visit(keyed, "writer-key")
    expect(page.locator("#live")).to_have_text("Release 1 is live")
    page.route("**/overview", as_if_release_2_went_live)
    enter(page, "#customer", "u1")
    expect(card(page, 2).locator(".badge")).to_have_text("live")
    expect(page.locator("#suggestion")).to_have_text("Compare with release 3")
    expect(page.locator(".answer")).to_have_count(1)


def test_a_click_release_says_what_to_call(visit, serve, tmp_path):
    with tarfile.open(Path(__file__).parents[3] / "formats/click-run2-release2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with serve(tmp_path / "dlrm/repository", "--engine", "local") as gateway:
        expect(visit(gateway).locator("#state")).to_contain_text("Release 1 is a click model")


def test_with_no_keys_on_a_triton_that_dies(visit, start):
    with start("--engine", "triton", "--user-cache", 0) as gateway:
        page = visit(gateway)
        enter(page, "#customer", "u1")
        assert listed(page, 2) == answered(gateway, variant="b", user_id="u1")
        assert listed(page, 1) == answered(gateway, user_id="u1")
        expect(card(page, 1)).to_contain_text("Timed through Triton")
        expect(page.locator("#history .title").first).to_be_visible()
        rebound = {
            "headers": {"host": "rebound.example"},
            "json": {"release": "1", "user_id": "u1"},
        }
        assert gateway.http.post("/console/answer", **rebound).json()["history"] is None
        assert gateway.http.post("/console/overview", **rebound).json()["customers"] == []

        # Held still, the supervisor cannot start another Triton before the page has asked.
        supervisor = psutil.Process(gateway.process.pid)
        (triton,) = (p for p in supervisor.children(recursive=True) if p.name() == "tritonserver")
        supervisor.suspend()
        try:
            triton.kill()
            page.select_option("#second", "3")
            expect(card(page, 1).get_by_role("alert")).to_contain_text("falls back on popular")
            assert listed(page, 1) == answered(gateway, user_id="u1") != listed(page, 3)
        finally:
            supervisor.resume()
    enter(page, "#customer", "u2")
    expect(card(page, 1).get_by_role("alert")).to_have_text("The gateway cannot be reached.")
