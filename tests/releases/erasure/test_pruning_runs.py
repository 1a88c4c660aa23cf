import json
import re
import shutil
from pathlib import Path

import rankline

DOCS = Path(__file__).parents[3] / "docs"


def test_only_spent_nightly_runs_go(project, night, command, users_in):
    repository, runs = project / "repository", project / "runs"
    shutil.rmtree(repository)
    runs.mkdir()
    rankline.export((project / "run").rename(runs / "shop"), repository, quiet=True)
    (runs / "notes").mkdir()
    names = ["spent", "annotated", "shared", "before", "live"]
    for number, name in enumerate(names, 1):
        rankline.export(night(repository, runs / name, number), repository, force=True, quiet=True)
    night(repository, runs / "unpublished", 9)
    (runs / "annotated/ideas.txt").touch()
    rankline.export(runs / "shared", project / "another", quiet=True)

    def prune(*options):
        ended = command("releases", "prune", "--repository", repository, "--keep", 1, *options)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    everything = set(runs.iterdir())
    assert re.search(r"Run spent +would be removed", prune("--runs", runs, "--dry-run"))
    prune()
    assert set(runs.iterdir()) == everything
    (runs / "resumable").mkdir()
    provenance = json.loads((repository / "copies.json").read_text())["copies"]
    (parent,) = (copy["checksum"] for copy in provenance if copy["places"][0].endswith("spent"))
    (runs / "resumable/unfinished.json").write_text(json.dumps({"warm_start": parent}))
    assert json.loads(prune("--runs", runs, "--json"))["runs_removed"] == []
    shutil.rmtree(runs / "resumable")
    assert json.loads(prune("--runs", runs, "--json"))["runs_removed"] == [str(runs / "spent")]
    assert set(runs.iterdir()) == everything - {runs / "spent"}

    # The first run's release is gone, and so is the run that followed it.
    assert rankline.erase(users="u5", repository=repository) == []
    assert all("u5" not in users_in(run) for run in runs.iterdir() if run.name != "notes")
    night(repository, runs / "next", 10)


def test_the_nightly_script_deletes_nothing_but_through_pruning():
    page = (DOCS / "guides" / "deploying.md").read_text()
    (script,) = re.findall(r"#!/bin/sh.*?```", page, re.DOTALL)
    assert "prune --keep 7 --runs runs" in script and not re.search(r"\b(rm|find)\b", script)
