"""The page in headless Chromium, against real gateways."""

import re
import tarfile
from itertools import count
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import rankline
from rankline_contract.errors import NotPromotedError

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

    def open_page(gateway, key=None, view="lists", prefix="", slash="/"):
        def proxy(route):
            route.continue_(url=re.sub(f"{prefix}/?", "/", route.request.url, count=1))

        if prefix:
            page.route(re.compile(prefix), proxy)
        # Without the slash, the browser looks for the page's files outside the prefix at first.
        opened.append(f"{gateway.url}{prefix if slash else ''}/")
        page.goto(f"{gateway.url}{prefix}{slash}#view={view}")
        if key:
            enter(page, "#key", key)
            expect(page.locator("#live")).to_be_visible()
        return page

    yield open_page
    page.unroute_all(behavior="ignoreErrors")
    page.goto("about:blank")
    assert not errors
    assert [
        url for url in asked if not url.startswith(opened[0]) or "-key" in url or "?" in url
    ] == []


@pytest.fixture(scope="module")
def open_to_reads(start, shop, tmp_path_factory):
    """It has a write key alone, and a fourth release that the gate refused."""
    shown = tmp_path_factory.mktemp("shown") / "shown.jsonl"
    with start("--engine", "local", "--shown-log", shown, write_key="writer-key") as gateway:
        weak = rankline.train(shop.log, shown.with_name("weak"), recipe="popular", quiet=True)
        with pytest.raises(NotPromotedError):
            rankline.export(weak, gateway.repository)
        yield gateway


def unlock(page):
    page.get_by_text("Enter a write key").click()
    enter(page, "#key", "writer-key")
    expect(page.locator("#key-button")).to_have_text("Forget the key")
    return page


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
    assert page.url == f"{keyed.url}/tools/rankline/#view=lists"


def test_a_customer_in_two_releases_behind_a_path_prefix(visit, keyed, shop):
    page = visit(keyed, "writer-key", prefix="/tools/rankline")
    expect(page.locator("#answers")).to_contain_text("Choose a customer")
    user = page.locator("#examples button").first.get_attribute("value")
    page.locator("#examples button").first.click()
    page.select_option("#first", "1")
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
    # Only like is compared with like, so the two cards agree.
    shared = f"{len({*ours} & {*theirs})} of 10 also in release"
    for release in (1, 2):
        expect(card(page, release).get_by_text("also in release")).to_contain_text([shared])
        expect(card(page, release).get_by_text("also in release")).to_have_count(1)
    # It has no item file.
    assert card(page, 2).locator(".title").all_text_contents() == theirs

    page.select_option("#second", "3")
    expect(card(page, 3)).to_contain_text("opened for the console")
    expect(card(page, 3)).to_contain_text("10 of 10 also in release 1")
    card(page, 3).get_by_text("What the promotion gate found").click()
    expect(card(page, 3).locator(".verdict")).to_contain_text("Release 3 passed the gate")
    enter(page, "#customer", "nobody")
    expect(card(page, 1)).to_contain_text("knows no events of this customer, so it lists popular")


def test_hostile_text_stays_text_and_fits_a_phone(visit, keyed, shop):
    page = visit(keyed, "writer-key", "lists&first=1")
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
    page, held = visit(keyed, "writer-key", "lists&first=1"), []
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
    enter(page, "#key", "mistyped-key")
    expect(page.locator("#key-reason")).to_contain_text("not known")
    enter(page, "#customer", "u2")
    assert listed(page, 1) == answered(keyed, user_id="u2")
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
        route.fulfill(json=overview | {"customers_variant": "live"})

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
        page = visit(gateway)
        expect(page.locator("#view")).to_contain_text("Release 1 is a click model")
        expect(page.locator("#views a:visible")).to_have_text(["Overview", "Experiments"])
        page.get_by_text("Overview").click()
        expect(page.locator("#latency")).to_contain_text("/v1/score")


def test_with_no_keys_on_a_triton_that_dies(visit, start):
    with start("--engine", "triton", "--user-cache", 0) as gateway:
        page = visit(gateway, view="lists&first=1")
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
        assert (
            gateway.http.post("/console/overview", headers=rebound["headers"]).json()["customers"]
            == []
        )

        # Held still, the supervisor cannot start another Triton before the page has asked.
        supervisor = psutil.Process(gateway.process.pid)
        (triton,) = (p for p in supervisor.children(recursive=True) if p.name() == "tritonserver")
        supervisor.suspend()
        try:
            triton.kill()
            page.select_option("#second", "3")
            expect(card(page, 1).get_by_role("alert")).to_contain_text("falls back on popular")
            assert listed(page, 1) == answered(gateway, user_id="u1") != listed(page, 3)
            page.get_by_text("Overview").click()
            expect(page.locator("#fallbacks .alarm")).to_be_visible()
        finally:
            supervisor.resume()
    page.get_by_text("Lists", exact=True).click()
    expect(page.get_by_role("alert")).to_have_text("The gateway cannot be reached.")


def test_the_view_lives_in_the_address(visit, open_to_reads):
    page = visit(open_to_reads)
    enter(page, "#customer", " u1 ")
    expected = answered(open_to_reads, user_id="u1")
    assert listed(page, 1) == expected
    page.select_option("#second", "")
    enter(page, "#customer", "u7")
    page.reload()
    expect(page.locator("#customer")).to_have_value("u7")
    expect(page.locator(".answer")).to_have_count(1)
    page.go_back()
    page.go_back()
    expect(page.locator("#customer")).to_have_value("u1")
    assert listed(page, 1) == expected


def test_the_api_docs_need_no_internet_and_back_finds_the_basket(visit, open_to_reads, shop):
    page = visit(open_to_reads, view="lists&mode=basket&item=i6&item=i7&item=i8")
    expect(page.locator("#history .id")).to_have_text(["i6", "i7", "i8"])
    page.get_by_role("link", name="API docs").click()
    expect(page.get_by_text("/v1/recommend").first).to_be_visible()
    page.go_back()
    expect(page.locator("#search")).to_be_visible()
    expect(page.locator("#customer")).to_be_hidden()
    assert listed(page, 1) == answered(open_to_reads, history=["i6", "i7", "i8"])
    page.locator("#history .remove").first.dblclick(delay=50)
    assert listed(page, 1) == answered(open_to_reads, history=["i7", "i8"])
    expect(page.locator("#history .id")).to_have_text(["i7", "i8"])


@pytest.mark.parametrize("width", [1280, 834])
def test_a_refused_release_says_so_and_its_comparison_fits(visit, open_to_reads, width):
    page = unlock(visit(open_to_reads, view="lists&first=1"))
    page.set_viewport_size({"width": width, "height": 900})
    expect(page.locator("#second option[value='4']")).to_have_text("4 · refused by the gate")
    page.select_option("#second", "4")
    enter(page, "#customer", "u1")
    card(page, 4).get_by_text("What the promotion gate found").click()
    verdict = card(page, 4).locator(".verdict")
    expect(verdict).to_contain_text("The gate refused release 4 against release 1")
    expect(verdict.locator("th")).to_have_text(["", "Release 1", "Release 4"])
    clipped = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).length"
    assert page.locator("html, .answer, .verdict").evaluate_all(clipped) == 0
    # Items can be told apart: each shows its id, and no ordinary title is cut short.
    expect(card(page, 1).locator(".ranked .id:visible")).to_have_count(10)
    ordinary = card(page, 1).locator(".words", has_text=re.compile("mug|Teapot"))
    assert ordinary.count() > 0 == ordinary.evaluate_all(clipped)


def test_a_wrong_key_is_refused_and_the_working_one_kept(visit, open_to_reads):
    page = visit(open_to_reads)
    page.get_by_text("Enter a write key").click()
    enter(page, "#key", "wrong-key")
    expect(page.locator("#key-reason")).to_contain_text("not known")
    enter(page, "#key", "writer-key")
    expect(page.locator("#examples button").first).to_be_visible()

    def as_if_the_keys_were_rotated(route):
        route.continue_(headers=route.request.headers | {"x-api-key": "retired"})

    page.route("**/console/overview", as_if_the_keys_were_rotated, times=1)
    enter(page, "#customer", "u1")
    expect(page.locator("#key-reason")).to_contain_text("no longer knows your key")
    expect(page.locator("#key")).to_be_focused()


def test_a_customer_sees_their_own_variant_first_and_unknown_items_marked(visit, keyed):
    variants = ((f"n{n}", keyed.post("/v1/recommend", user_id=f"n{n}")["variant"]) for n in count())
    user = next(name for name, variant in variants if variant == "b")
    keyed.post("/v1/events", events=[{"user_id": user, "item_id": "never-seen"}])
    page = visit(keyed, "writer-key", f"lists&customer={user}")
    expect(page.locator(".answer").first).to_have_attribute("data-release", "2")
    expect(card(page, 2)).to_contain_text("this customer gets it")
    expect(page.locator("#history [data-item=never-seen]")).to_contain_text("unknown item")


def test_more_matches_one_release_twice_and_a_hang_are_all_said(visit, keyed):
    page = visit(keyed, "writer-key", "lists&mode=basket&item=i1&first=1&second=1")
    expect(page.locator("#remark")).to_contain_text("Both choices are release 1")
    page.fill("#search", "i")
    expect(page.locator("#search-state")).to_contain_text("More than 12 match")
    listed(page, 1)
    page.evaluate("() => { const t = setTimeout; setTimeout = (f, ms) => t(f, ms / 5) }")
    page.route("**/answer", lambda route: None, times=1)
    page.select_option("#k", "25")
    expect(page.get_by_role("alert")).to_contain_text("did not answer in 15 s")
    page.get_by_text("Try again").click()
    assert listed(page, 1) == answered(keyed, history=["i1"], k=25)


def test_the_overview(visit, open_to_reads):
    page = unlock(visit(open_to_reads, view="overview"))
    expect(page.locator("#since")).to_contain_text(re.compile(r"Release 1since \d+ \w+ 20.* UTC"))
    expect(page.locator(".verdict")).to_contain_text("The gate refused release 4")
    expect(page.get_by_label("Releases").locator("td.number")).to_have_text(["", "", "50%", "50%"])
    popular = answered(open_to_reads, history=[])
    rows = page.get_by_label("Trending").locator("tbody tr")
    assert rows.evaluate_all("rows => rows.map(row => row.dataset.item)") == popular
    for _ in range(7):
        open_to_reads.post("/v1/retrieve", user_id="u1")
    assert open_to_reads.http.post("/v1/retrieve", json={"k": 0}).status_code == 422
    counts = page.get_by_role("row", name="/v1/retrieve").locator("td")
    latency = re.compile(r"[\d.]+ ms")
    expect(counts).to_have_text(["/v1/retrieve", "8", "1", "0", latency, latency])
    expect(page.locator("#fallbacks dd")).to_contain_text(re.compile("^0"))


def test_a_placement_is_tried_on_a_customer_and_saved(visit, open_to_reads, shop):
    page = visit(open_to_reads, view="placements&customer=u1")
    rows = (
        page.locator("#trial[aria-busy=false]").get_by_label("With the rules").locator("tbody tr")
    )
    expect(rows).to_have_count(10)
    expect(page.get_by_role("button", name="Save")).to_be_disabled()
    unlock(page)
    page.select_option("#rule-kind", "pin")
    enter(page, "#rule-value", shop.hostile_id)
    expect(page.locator("#trial .warning")).to_contain_text(f"{shop.hostile_id} is not in the list")
    page.get_by_label("Remove this rule").click()
    last = answered(open_to_reads, variant=None, user_id="u1")[-1]
    enter(page, "#rule-value", last)
    expect(rows.first.locator("td")).to_have_text(["1", re.compile(f"{last}Pinned"), "10"])
    enter(page, "#rule-k", "4")
    expect(rows).to_have_count(4)
    expect(page.locator("#gone")).to_be_visible()
    assert open_to_reads.http.get("/v1/placements").json()["placements"] == {}

    enter(page, "#placement-name", "home")
    expect(page.locator("#saved")).to_contain_text("Saved")
    expect(rows).to_have_count(4)
    served = open_to_reads.post("/v1/recommend", user_id="u1", placement="home")["items"]
    shown = rows.evaluate_all("rows => rows.map(row => row.dataset.item)")
    assert [item["id"] for item in served] == shown
    assert page.locator("main :is(img, script, iframe, b)").count() == 0

    page.get_by_text("As JSON").click()
    page.fill("#rules-json", '{"filter": {"colour": ["red"]}}')
    page.locator("#rules-json").blur()
    expect(page.locator("#trial").get_by_role("alert")).to_contain_text("colour")


def test_an_item_is_looked_up_and_taken_off_sale(visit, keyed, shop):
    page = visit(keyed, "writer-key", "items")
    enter(page, "#search", "teapot 7")
    expect(page.locator("#item h2").first).to_have_text(shop.titles["i7"])
    expect(page.get_by_label("Attributes")).to_contain_text("kindTeapot")
    for route in ("similar", "together"):
        served = keyed.http.get(f"/v1/items/i7/{route}").json()["items"]
        expect(page.locator(f"#{route} .id")).to_have_text([item["id"] for item in served])
    page.get_by_text("Mark as unavailable").click()
    expect(page.locator("#item")).to_contain_text("Unavailable")
    assert "i7" not in answered(keyed, history=[], k=30)
    page.get_by_text("Mark as available").click()
    expect(page.locator("#item .notice.success")).to_have_text("Available.")
    assert "i7" in answered(keyed, history=[], k=30)


def test_an_experiment_is_a_chart_of_intervals(visit, open_to_reads, eventually):
    events = []
    for number in range(160):
        reply = open_to_reads.post("/v1/recommend", user_id=f"visitor{number}")
        if number % (2 if reply["variant"] == "b" else 8) == 0:
            named = {"item_id": reply["items"][0]["id"], "request_id": reply["request_id"]}
            events.append(named | {"user_id": f"visitor{number}", "type": "click"})
    open_to_reads.post("/v1/events", events=events)

    def whole_report():
        variants = open_to_reads.post("/console/experiment")["variants"]
        return sum(each["conversions"] for each in variants) == len(events) and variants

    _, ours = eventually(whole_report)
    page = visit(open_to_reads, view="experiments")
    expect(page.locator("#view")).to_contain_text("Experiments are hidden")
    unlock(page)
    expect(page.get_by_text("is better than live").first).to_have_text("b is better than live.")
    chart = page.get_by_label("Difference from live").first
    low, high = ours["difference_interval"]
    expect(chart).to_contain_text(f"{100 * low:+.2f} to {100 * high:+.2f}")
    zero, bar = (chart.locator(part).bounding_box() for part in (".zero", ".interval"))
    assert (bar["x"] - zero["x"]) / bar["width"] == pytest.approx(low / (high - low), abs=0.02)
