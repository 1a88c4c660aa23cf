import json
import shutil

import pytest
import torch
from filelock import FileLock

import rankline
from rankline_releases.repository import Repository
from rankline_training.export import publish, recommender


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.match("*.lock"))
    return {path: path.read_bytes() for path in files}


def test_promotion_and_rollback(command, retail_run, repository):
    def releases(*arguments):
        return command("releases", *arguments, "--repository", repository)

    def live():
        listed = json.loads(releases("list", "--json").stdout)["releases"]
        (number,) = [row["release"] for row in listed if row["live"]]
        assert f"versions: {number}\n" in (repository / "recommend/config.pbtxt").read_text()
        assert rankline.load(repository).release == number
        return number

    assert command("export", retail_run, "--repository", repository, "--no-promote").returncode == 0
    assert live() == "1"
    assert releases("promote", 2).returncode == 0 and live() == "2"
    assert releases("rollback").returncode == 0 and live() == "1"
    assert "A rollback pins" in releases("list").stdout
    assert "No earlier release" in releases("rollback").stderr
    assert "no release 7" in releases("promote", 7).stderr

    (repository / "r2_rank/1/model.onnx").write_bytes(b"x")
    assert "checksum" in releases("promote", 2).stderr and live() == "1"
    (repository / "live.json").write_text("{")
    assert releases("promote", 1).returncode == 0 and live() == "1"


def test_an_artifact_that_differs_is_never_published(monkeypatch, retail_run, repository):
    write = recommender.write_artifact

    def write_other_weights(graph, *arguments):
        with torch.no_grad():
            for parameter in graph.parameters():
                parameter.mul_(1.01)
        write(graph, *arguments)

    monkeypatch.setattr(recommender, "write_artifact", write_other_weights)
    before = contents(repository.parent)
    with pytest.raises(rankline.RanklineError, match="differs from the trained one"):
        rankline.export(retail_run, repository)
    assert contents(repository.parent) == before


def test_an_export_cut_off_midway_leaves_the_live_release(monkeypatch, retail_run, repository):
    def cut_off(staged, repository, manifest):
        (staged.root / "r2_retrieve").replace(repository.root / "r2_retrieve")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(rankline.RanklineError, match="No space"):
        patched.setattr(publish, "_move_in", cut_off)
        rankline.export(retail_run, repository)
    assert rankline.load(repository).release == "1"
    assert rankline.export(retail_run, repository) == 3


def test_a_rollback_does_not_wait_for_an_export(monkeypatch, retail_run, repository):
    stage = publish.stage_recommender

    def stage_with_the_lock_taken(*arguments):
        with FileLock(repository / ".lock", timeout=0):
            return stage(*arguments)

    monkeypatch.setattr(publish, "stage_recommender", stage_with_the_lock_taken)
    assert rankline.export(retail_run, repository) == 2


def test_a_stale_version_policy_is_repaired(repository):
    config = repository / "recommend/config.pbtxt"
    tuned = config.read_text().replace("count: 1", "count: 3")
    config.write_text(tuned.replace("versions: 1", "versions: 9"))
    Repository.at(repository).follow_live()
    assert config.read_text() == tuned


def test_a_name_prefixes_every_model_and_is_remembered(retail_run, tmp_path):
    root = tmp_path / "named"
    rankline.export(retail_run, root, name="shop")
    assert rankline.export(retail_run, root, promote=False) == 2
    assert all(path.name.startswith("shop_") for path in root.iterdir() if path.is_dir())
    assert rankline.load(root).recommend("12348").source == "model"
    for name, cause in (("other", "holds only one"), ("../up", "letters, digits")):
        with pytest.raises(rankline.RanklineError, match=cause):
            rankline.export(retail_run, root, name=name)


@pytest.mark.parametrize("damage", ["truncate", "remove"])
@pytest.mark.parametrize(
    "file",
    [
        "r1_retrieve/1/model.onnx",
        "r1.history",
        "recommend/1/manifest.json",
        "recommend/1/items.json",
        "recommend/1/catalogue.safetensors",
    ],
)
def test_a_corrupt_release_is_refused_by_name(command, repository, file, damage):
    path = repository / file
    path.unlink() if damage == "remove" else path.write_bytes(path.read_bytes()[:-20])
    result = command("serve", "--repository", repository, "--engine", "local", "--port", 0)
    assert result.returncode == 2
    assert "Release 1 cannot be used" in result.stderr and file in result.stderr


def test_a_corrupt_or_newer_run_is_refused(command, retail_run, tmp_path):
    run = shutil.copytree(retail_run, tmp_path / "run")
    (run / "rank.safetensors").write_bytes(b"")
    assert (
        "rank.safetensors is damaged"
        in command("export", run, "--repository", tmp_path / "r").stderr
    )
    (run / "run.json").write_text('{"format_version": 99}')
    assert "Upgrade Rankline" in command("evaluate", run).stderr
    assert not (tmp_path / "r").exists()
