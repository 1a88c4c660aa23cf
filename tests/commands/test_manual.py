"""The generated reference, `--help` and `rankline settings`."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
from pydantic import Field
from typer.main import get_command
from typer.testing import CliRunner

from rankline.cli import app
from rankline.commands.metavars import every_command
from rankline_contract.errors import ConfigError
from rankline_server.http.schemas import ListRequest
from rankline_training.config import listing
from rankline_training.recommender.config import Recipe, Retrieval

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def generate():
    spec = importlib.util.spec_from_file_location("generate", ROOT / "docs" / "generate.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.output


def test_the_reference_is_up_to_date_and_describes_everything(generate):
    generate.main(["--check"])
    page = (generate.FOLDER / "settings.md").read_text()
    assert [name for name in Recipe.setting_names() if f"**`{name}`**" not in page] == []
    page = (generate.FOLDER / "routes.md").read_text()
    assert [name for name in ListRequest.model_fields if f"**`{name}`**" not in page] == []


def test_a_stale_page_fails_the_check_until_it_is_written_again(generate, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "FOLDER", shutil.copytree(generate.FOLDER, tmp_path / "pages"))
    (generate.FOLDER / "commands.md").write_text("# Commands\n")
    with pytest.raises(SystemExit, match=r"commands\.md is stale"):
        generate.main(["--check"])
    generate.main([])
    assert "## rankline train" in (generate.FOLDER / "commands.md").read_text()


def test_a_setting_with_no_description_fails_the_check(generate, monkeypatch):
    monkeypatch.setattr(listing, "_docstrings", lambda kind: {})
    with pytest.raises(generate.Undescribed, match="has no description"):
        generate.main(["--check"])


def test_help_shows_no_python_types():
    for path, _ in every_command(get_command(app)):
        assert re.findall(r"<[\w\[\]| ]+>", run(*path.split()[1:], "--help")) == [], path
    text = run("train", "--help")
    assert re.search(r"--time-zone +ZONE ", text) and re.search(r"--resume +Continue", text)
    assert "rankline settings" in text


def test_settings_lists_the_keys_and_values_of_one_recipe():
    default, large, clicks = (
        run("settings", *chosen)
        for chosen in ((), ("--recipe", "hstu-large"), ("--recipe", "mmoe"))
    )
    assert "retrieval.blocks = 2  (integer, at least 1, at most 256)\n    The number of" in default
    assert "retrieval.epochs = automatic" in default and "ranker.hidden = 64" in default
    assert "retrieval.blocks = 8" in large and "ranker = null" in large
    assert "ranker.hidden" not in large
    assert "labels.NAME.given = null" in clicks and "cross_rank" not in clicks
    with pytest.raises(ConfigError, match="neither a recipe"):
        run("settings", "--recipe", "hsut")


def test_settings_lists_those_of_your_own_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    text = run("settings", "--set", "retrieval.model=examples.own_model:OwnModel")
    assert "retrieval.state_size = 64  (integer, at least 1)" in text


def test_a_config_with_no_source_is_listed_with_what_it_inherits():
    fields = {"width": 8, "depth": Field(3, description="How deep."), "__module__": "nowhere"}
    own = type("Own", (Retrieval,), fields | {"__annotations__": {"width": int, "depth": int}})
    found = {each.key: (each.default, each.meaning) for each in listing.settings_of(own())}
    assert found["depth"] == ("3", "How deep.")
    assert found["width"][0] == "8" and found["width"][1].startswith("The size of the embeddings")


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"])
def test_the_links_of_pages_outside_the_site_resolve(name):
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
