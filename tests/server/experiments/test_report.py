import gzip
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankline_contract.recommender.history import erased_to_json, user_digest
from rankline_server.experiments.impression_log import FORMAT_VERSION, event_line
from rankline_server.experiments.report.report import compare
from rankline_server.experiments.report.tally import Question
from rankline_server.store.base import NewEvent

HERE = Path(__file__).parent
T = 10**9


def event(request_id, item="i1", kind=None, time=T + 5):
    return event_line(NewEvent(None, "s", item, time, 0, kind, None, request_id))


@pytest.fixture
def run(unpack, command):
    repository = unpack() / "repository"
    return lambda *more: command(
        "variants", "report", "--repository", repository, "--store", "none", *more
    )


@pytest.fixture
def report(run, tmp_path):
    """The JSON, with the variants by name and the text beside them."""

    def of(lines, *options):
        (tmp_path / "log").write_bytes(b"".join(lines))
        text, data = (run("--shown-log", tmp_path / "log", *options, *j) for j in ([], ["--json"]))
        assert (text.returncode, data.returncode) == (0, 0), text.stderr
        found = json.loads(data.stdout, parse_constant=pytest.fail)
        rows = {row["variant"]: row for row in found["variants"]}
        return found | rows | {"text": " ".join(text.stdout.split())}

    return of


@pytest.fixture
def crowd(line):
    def lines(variant, users, converted, **more):
        names = [f"{variant}{number}" for number in range(users)]
        return [line(n, variant, n, **more) for n in names] + list(map(event, names[:converted]))

    return lines


def counts(row):
    return row["users"], row["lists"], row["conversions"]


def test_a_stored_log_keeps_opening(report, tmp_path):
    assert (HERE / f"shown-{FORMAT_VERSION}.jsonl").exists()
    stored = [(HERE / "shown-1.jsonl").read_bytes()]
    found = report(stored)
    assert (counts(found["live"]), counts(found["b"])) == ((1, 1, 1), (1, 1, 0))
    assert found["lists_left_out"]["not_loaded"] == 1 and not found["lines_skipped"]
    erased = erased_to_json({user_digest("ann"): 2 * T})
    (tmp_path / "repository/erased.json").write_text(json.dumps(erased))
    assert report(stored)["b"]["rate"] is None


def test_which_events_count(report, line):
    lines = [line(name, "b", "ann") for name in ("twice", "late", "other", "view", "early", "none")]
    lines += [event("twice"), event("twice"), event("twice", time=T + 9), event("stray")]
    lines += [event("late", time=T + 90_000), event("other", "i9"), event("view", kind="view")]
    lines += [event("early", time=T - 60)]
    found = report(lines)
    assert counts(found["b"]) == (1, 6, 3) and "3 purchase, 1 view" in found["text"]
    assert [found["events"][key] for key in ("late", "other_item", "unmatched")] == [1, 1, 1]
    for options, conversions in [
        (["--event", "purchase"], 2),
        (["--event", "view"], 1),
        (["--window", "2d"], 4),
        (["--any-item"], 4),
    ]:
        assert report(lines, *options)["b"]["conversions"] == conversions
    assert report(lines, "--per", "user")["b"]["rate"] == 1
    assert "Types that do: purchase, view" in report(lines, "--event", "buy")["warnings"][0]


def test_which_lists_count(report, line):
    lines = [line("1", "b", "ann"), line("2", "b", "ann", named="b"), line("3"), event("2")]
    lines += [line("4", "live", "ann", wanted="b"), event("4")]
    lines += [line("5", "b", "bob", time=T + 100, route="/v1/rank")]
    found = report(lines)
    assert (counts(found["live"]), counts(found["b"])) == ((0, 0, 0), (2, 2, 0))
    assert found["lists_left_out"] == {"named": 1, "no_id": 1, "not_loaded": 1, "erased": 0}
    assert not found["events"]["unmatched"] and "no event counts" in found["text"]
    for options in ["--since", T + 100], ["--until", "2001-09-09T01:48:20Z"], ["--route", "rank"]:
        assert counts(report(lines, *options)["b"]) == (1, 1, 0)


def test_a_login_keeps_both_units_and_an_erasure_takes_both(report, line, tmp_path):
    lines = [line("1", "b", None, "visit"), line("2", "live", "ann", "visit"), event("1")]
    lines += [line("3", "live", "ann", time=T + 999)]
    found = report(lines)
    assert (counts(found["live"]), counts(found["b"])) == ((1, 2, 0), (1, 1, 1))
    assert found["sessions_that_logged_in"] == 1
    erased = erased_to_json({user_digest("ann"): T + 300})
    (tmp_path / "repository/erased.json").write_text(json.dumps(erased))
    found = report(lines)
    assert (counts(found["live"]), counts(found["b"])) == ((1, 1, 0), (0, 0, 0))
    assert found["lists_left_out"]["erased"] == 2


def test_splits_are_never_pooled(report, line):
    small = {"b": ((0, 500),)}
    lines = [line("1", "live", "ann", slots=small), line("2", "b", "ann", time=T + 9)]
    lines += [line("3", "b", "ann", time=T + 50, slots={"b": ((0, 10_000),)})]
    lines += [line("4", "live", "ann", time=T + 99, slots={"b": ()})]
    found = report(lines)
    assert found["shares"] == {"live": 0.5, "b": 0.5} and found["users_that_moved"] == 1
    assert (found["live"]["lists"], found["b"]["lists"]) == (0, 1)
    earlier = report(lines, "--split", found["other_splits"][0]["split"])
    assert earlier["shares"]["b"] == 0.05 and earlier["live"]["lists"] == 1
    assert "nothing to compare" in report(lines, "--split", "none")["text"]


@pytest.mark.parametrize(
    ("live", "b", "verdict", "words"),
    [
        ((300, 30), (300, 60), "better", "b is better than live: its rate is 2.00 times"),
        ((300, 0), (300, 15), "better", "b is better than live."),
        ((300, 30), (300, 0), "worse", "b is worse"),
        ((300, 30), (300, 35), "unclear", "no clear difference"),
        ((300, 0), (300, 0), "too_few", "too few"),
        ((20, 0), (20, 20), "too_few", "too few"),
        ((300, 30), (150, 60), "unreliable", "Warning: sample ratio mismatch"),
    ],
)
def test_verdicts(report, crowd, live, b, verdict, words):
    found = report(crowd("live", *live) + crowd("b", *b))
    assert found["b"]["verdict"] == verdict and words in found["text"]


def test_several_variants_need_more_evidence_each(report, crowd):
    two = crowd("live", 300, 30) + crowd("b", 300, 47)
    slots = {"b": ((0, 2_500),), "c": ((2_500, 5_000),), "d": ((5_000, 7_500),)}
    converted = {"live": 30, "b": 47, "c": 30, "d": 30}
    four = [x for name in converted for x in crowd(name, 300, converted[name], slots=slots)]
    assert (report(two)["b"]["verdict"], report(four)["b"]["verdict"]) == ("better", "unclear")


@pytest.mark.parametrize("question", [Question(), Question(since=T)])
def test_only_stored_events_that_a_list_may_have_led_to_are_held(
    unpack, line, tmp_path, monkeypatch, question
):
    """The store keeps years of them, and another replica's clock may be behind."""
    stored = [
        NewEvent("ann", None, "i1", T, received * 10**6, kind, None, request_id)
        for request_id, received, kind in [("0", T - 9_000, "old"), ("1", T - 2, "new")]
    ]
    scan = SimpleNamespace(pages=lambda _: [stored], erased={})
    monkeypatch.setattr(f"{compare.__module__}.open_scan", lambda *_: scan)
    (tmp_path / "log").write_bytes(line("2", "b", "ann", time=T + 9_000) + line("1", "b", "ann"))
    events = compare(unpack() / "repository", [tmp_path / "log"], None, question)["events"]
    assert (events["credited"], events["types_seen"]) == (1, ["new"])


def test_folders_archives_and_torn_lines(run, line, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "a.jsonl.gz").write_bytes(gzip.compress(line("1", "b", "ann")))
    odd = [b"[]\n", b"\n", line("9").replace(b'"live"', b"[]"), line("9").replace(b"0.5", b'"x"')]
    (logs / "b.jsonl").write_bytes(b"".join([line("2", "b", "bob"), *odd, line("3")[:-9]]))
    (logs / "c.jsonl").write_bytes(b'{"format_ver')
    clicks = tmp_path / "clicks"
    clicks.write_text('{"format_version": 1, "kind": "event", "request_id": "1", "time": 1e9}')
    found = json.loads(run("--json", "--shown-log", logs, logs / "b.jsonl", clicks).stdout)
    assert counts(found["variants"][1]) == (2, 2, 1) and found["lines_skipped"] == 5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent", "is missing"),
        ("run", "has no *.jsonl"),
        ("empty", "no list to report on"),
        ("table", "not an impression log"),
        ("newer", "Upgrade Rankline"),
        ("cut.gz", "Cannot read"),
        ("log copy", "repeats the lines"),
        ("log --split x", "has no split 'x'"),
        ("log --window 24", "such as 30m"),
        ("log --confidence 95", "such as 0.95"),
        ("log --until soon", "--until 'soon'"),
        ("log --store absent", "absent"),
    ],
)
def test_mistakes_are_named(run, line, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    files = {"log": line("1"), "copy": line("1"), "empty": b"", "table": b"a,b\n1,2\n"}
    files |= {"newer": b'{"format_version": 99}\n', "cut.gz": gzip.compress(line("1"))[:-9]}
    for name, content in files.items():
        Path(name).write_bytes(content)
    ended = run("--shown-log", *arguments.split())
    assert ended.returncode == 2 and words in ended.stderr


def test_it_runs_on_what_the_gateways_image_has(unpack):
    script = "import sys; sys.modules.update(dict.fromkeys(['torch', 'polars', 'scipy', 'numba']))"
    script += "; from rankline.cli import main; main()"
    repository = unpack("click-run2-release2") / "dlrm/repository"
    arguments = ["--repository", repository, "--shown-log", HERE / "shown-1.jsonl"]
    command = [sys.executable, "-c", script, "variants", "report", *arguments]
    assert "Events counted: 1 with no type." in subprocess.check_output(command, text=True)


def paid(request_id, value, id_, kind="purchase", time=T + 5):
    return event_line(NewEvent(None, "s", "i1", time, 0, kind, None, request_id, id_, value))


def test_value_is_added_up_once_by_variant_and_placement(report, line):
    lines = []
    for number in range(80):
        variant, name = ("live", "b")[number % 2], f"r{number}"
        lines.append(line(name, variant, name, placement=("home", "cart")[number >= 70]))
        lines.append(paid(name, 10.0 + number % 7 + 20 * (variant == "b"), number + 1))
    before = report(lines)["live"]["value"]["total"]
    # A retry, a second purchase just like the first, a cart and a refund.
    lines += [
        paid("r0", 10.0, 1, time=T + 6),
        paid("r0", 10.0, 100),
        paid("r0", 500.0, 101, "cart"),
    ]
    found = report([*lines, paid("r0", -4.0, 102)])
    assert found["live"]["value"]["total"] == before + 6
    assert found["b"]["value"]["verdict"] == "better" and "In value, b is better" in found["text"]
    assert [row["users"] for row in found["placements"]["cart"]] == [5, 5]
    assert found["placements"]["cart"][1]["value"]["verdict"] == "too_few"
    assert report(lines, "--event", "cart")["live"]["value"]["total"] == 500
    assert report(lines, "--placement", "home")["live"]["users"] == 35


@pytest.mark.parametrize("no_id", [{}, {"event_id": None}])
def test_a_users_own_lines_count_their_value_without_an_event_id(report, line, no_id):
    own = {"format_version": 1, "kind": "event", "time": T + 5, "request_id": "r"} | no_id
    events = [json.dumps(own | {"value": value}).encode() + b"\n" for value in (10, 10, 5)]
    found = report([line("r", "live", "ann"), *events])
    assert (found["live"]["conversions"], found["lines_skipped"]) == (1, 0)
    assert found["live"]["value"]["total"] == 15
