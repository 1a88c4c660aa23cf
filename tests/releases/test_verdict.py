import shutil
from pathlib import Path

from rankline_releases import verdict
from rankline_releases.verdict import Finding, Verdict, was_refused

STORED = Path(__file__).parents[1] / "formats" / f"verdict{verdict.FORMAT_VERSION}.json"


def test_a_stored_verdict_opens(tmp_path):
    shutil.copy(STORED, tmp_path / "verdict.json")
    assert Verdict.read(tmp_path).falls == ["Events fell by 50%, from 900 to 450."]
    assert was_refused(tmp_path)


def test_only_a_fall_refuses_whatever_the_text_says(tmp_path):
    passed = Verdict(1, [Finding("Events", "900", "901")], ["/runs/<- fell is missing."])
    assert "<- fell" in passed.write(tmp_path)
    assert Verdict.read(tmp_path) == passed and not was_refused(tmp_path)


def test_a_release_with_only_the_text_keeps_its_verdict(tmp_path):
    assert not was_refused(tmp_path)
    (tmp_path / "gate.txt").write_text("Events  900  901\n")
    assert not was_refused(tmp_path)
    (tmp_path / "gate.txt").write_text("Events  900  450  <- fell\n")
    assert was_refused(tmp_path)
    (tmp_path / "verdict.json").write_text("{")
    assert was_refused(tmp_path)
