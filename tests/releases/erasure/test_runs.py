import json
import os
import shutil
import tarfile
from pathlib import Path

import httpx
import pytest
from filelock import FileLock

import rankline
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import user_digest
from rankline_training.export.gate import promotion
from rankline_training.recommender import train as training
from rankline_training.recommender.run import Run

FORMATS = Path(__file__).parents[2] / "formats"


def cases_of(run):
    log = Run.open(run).log()
    users = (log.data.user_ids[user] for user in log.test.users)
    return {
        user: (case.query.history.items.tolist(), case.targets.tolist(), score)
        for user, case, score in zip(
            users, log.test.cases_in_order(log.data), log.scores, strict=True
        )
    }


def test_a_gateway_clears_and_closes_a_stored_run(project, serve, eventually, users_in, night):
    run, repository = project / "run", project / "repository"
    before, record = cases_of(shutil.copytree(run, project.parent / "a/run")), run / "run.json"
    identity = record.read_bytes()
    private = [run / "log.safetensors", run / "history.safetensors", repository / "r1.history"]
    with serve(repository, "--engine", "local") as server:
        eventually(lambda: not any(file.stat().st_mode & 0o007 for file in private), 20)
        eventually(lambda: httpx.delete(f"{server.url}/v1/users/u5", timeout=60).status_code == 200)
        assert "u5" not in users_in(run) and before.pop("u5")
        assert cases_of(run) == before and record.read_bytes() == identity
        # From a backup.
        shutil.copy(project.parent / "a/run/log.safetensors", run / "incoming")
        (run / "incoming").replace(run / "log.safetensors")
        eventually(lambda: "u5" not in users_in(run))

        with FileLock(run / ".lock"), FileLock(repository / ".export.lock"):
            reply = httpx.delete(f"{server.url}/v1/users/u6", timeout=60)
            assert reply.status_code == 202 and "u6" in users_in(run)
        eventually(lambda: "u6" not in users_in(run))
    assert rankline.export(night(repository, project / "next"), repository, quiet=True) == 2
    assert not {"u5", "u6"} & (users_in(project / "next") | users_in(repository))


def test_an_erased_log_is_still_checked_and_a_damaged_one_is_not_resealed(project, night):
    run, log = project / "run", project / "run/log.safetensors"
    other = night(run, project.parent / "other")
    assert rankline.erase(run, other, users="u5") == []
    whole = log.read_bytes()
    for content in (whole[:-3] + b"\1\2\3", (other / "log.safetensors").read_bytes(), whole[:99]):
        log.write_bytes(content)
        (reason,) = rankline.erase(run, users="u6")
        assert "damaged" in reason and log.read_bytes() == content
        with pytest.raises(StorageError, match="damaged"):
            Run.open(run)


@pytest.mark.parametrize("step", range(5))
def test_an_erasure_cut_off_at_any_rename_leaves_all_whole(project, users_in, monkeypatch, step):
    replace, done = os.replace, []

    def cut_off(source, target):
        if len(done) == step:
            shutil.copy(source, project / "kept")
            done.append(source)
            raise KeyboardInterrupt
        done.append(replace(source, target))

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "replace", cut_off)
        rankline.erase(users="u5", repository=project / "repository")
    # A process that is killed cannot remove its scratch file.
    (project / "kept").replace(done[step])
    assert Run.open(project / "run").log().data.user_ids
    assert rankline.erase(users="u5", repository=project / "repository") == []
    assert "u5" not in users_in(project / "run") | users_in(project / "repository")
    assert not list(project.glob("*/.????????.*[ys]"))


def test_a_training_and_an_export_do_not_bring_back_a_user_erased_meanwhile(
    project, night, users_in, monkeypatch
):
    repository, pending = project / "repository", []

    def erasing_before(module, name, user):
        step = getattr(module, name)

        def both(*arguments):
            pending.extend(rankline.erase(users=user, repository=repository))
            return step(*arguments)

        monkeypatch.setattr(module, name, both)

    erasing_before(training, "save_run", "u5")
    run = night(repository, project.parent / "elsewhere/next")
    assert "u5" not in users_in(run) and "being trained" in pending.pop() and not pending
    erasing_before(promotion, "judge", "u6")
    # Nothing is to depend on what the command does once the release is live.
    monkeypatch.setattr("rankline.api.erasure.catch_up", lambda *_: None)
    rankline.export(run, repository, quiet=True)
    assert "export" in pending.pop() and not pending
    assert len(json.loads((repository / "requests.json").read_text())["data"]) == 38
    assert not {"u5", "u6"} & (users_in(repository) | users_in(run))


def test_ancestors_are_traced_in_a_copy_of_a_project_and_the_original_is_left_alone(
    project, night, users_in
):
    shutil.rmtree(project / "repository")
    second = night(night(project / "run", project / "deep/er/first"), project / "second", 2)
    rankline.export(second, project / "repository", quiet=True)
    # An earlier Rankline kept no such record.
    (project / "repository/copies.json").unlink()
    copy = shutil.copytree(project, project.parent / "copy")
    (copy / "run").rename(copy / "renamed")
    shutil.copytree(copy / "renamed", copy / "run")
    # The second erasure starts from what the first has recorded.
    for user in ("u5", "u6"):
        assert rankline.erase(users=user, repository=copy / "repository") == []
        for name in ("run", "renamed", "deep/er/first", "second"):
            assert user in users_in(project / name.replace("renamed", "run"))
            assert user not in users_in(copy / name)


def test_another_run_in_a_known_run_s_place_is_left_alone(project, users_in):
    shutil.rmtree(project / "run")
    with tarfile.open(FORMATS / "run2-release3-history2.tar.xz") as archive:
        archive.extractall(project.parent / "other", filter="data")
    (project.parent / "other/run").rename(project / "run")
    assert rankline.erase(users="u5", repository=project / "repository") == []
    assert "u5" in users_in(project / "run")


def test_a_run_on_another_machine_is_pending_until_it_is_cleared_there(project, command, users_in):
    repository, runs = project / "repository", project / "runs"
    provenance = repository / "recommend/1/provenance.json"
    content = json.loads(provenance.read_text()) | {"places": ["../runs/a", "/nowhere/runs/a"]}
    provenance.write_text(json.dumps(content))
    (project / "run").rename(project.parent / "a")
    erase = "erase", "--repository", repository, "--json"
    ended = command(*erase, "--user", "u5")
    assert ended.returncode == 3 and "/nowhere/runs/a" in json.loads(ended.stdout)["pending"][0]

    runs.mkdir()
    (project.parent / "a").rename(runs / "a")
    assert command(*erase).returncode == 0 and "u5" not in users_in(runs / "a")
    runs.rename(project.parent / "unmounted")
    record = repository / "copies.json"
    record.write_text(record.read_text().replace(os.uname().nodename, "trainer"))
    assert command(*erase, "--user", "u5").returncode == 0
    assert command(*erase, "--user", "u6").returncode == 3
    assert command(*erase, "--forget").returncode == 0


def test_a_click_model_loses_the_sample_rows_that_name_the_user(tmp_path):
    with tarfile.open(FORMATS / "click-run2-release2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    sample, requests = tmp_path / "dlrm/run/sample.json", tmp_path / "dlrm/repository/requests.json"
    rows, columns = json.loads(sample.read_text()), json.loads(requests.read_text())["columns"]
    user = next(cell for cell in rows[0].values() if isinstance(cell, str))
    assert f'"{user}"' in requests.read_text()
    assert rankline.erase(tmp_path / "dlrm", users=user) == []
    assert json.loads(sample.read_text()) == [row for row in rows if user not in row.values()] != []
    assert f'"{user}"' not in requests.read_text()
    assert json.loads(requests.read_text())["columns"] == columns
    assert rankline.export(tmp_path / "dlrm/run", tmp_path / "dlrm/repository", force=True) == 2


def test_a_stored_record_and_a_stored_erased_log_open(project, users_in):
    stored = Path(__file__).parent / "formats"
    shutil.copy(stored / "sealed-log1.safetensors", project / "run/log.safetensors")
    assert user_digest("u5") in Run.open(project / "run").log().erased
    shutil.copy(stored / "copies1.json", project / "repository/copies.json")
    (project / "mailing.csv").write_text("user_id,rank,item_id,score\nu6,1,i1,0.5\nu7,1,i1,0.5\n")
    assert rankline.erase(users="u6", repository=project / "repository") == []
    assert "u6" not in (project / "mailing.csv").read_text() + " ".join(users_in(project / "run"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--user", "u5"], "Give --repository"),
        (["run"], "Say whom to erase"),
        (["run", "absent", "--user", "u5"], "There is no absent"),
        (["run", "own.csv", "--user", "u5"], "leaves other files alone"),
        (["--repository", "run", "--user", "u5"], "not a model repository"),
        (["--repository", "repository", "--user", "u5", "--store", "typo.db"], "typo.db"),
    ],
)
def test_a_mistake_erases_nothing(project, command, users_in, monkeypatch, arguments, cause):
    monkeypatch.chdir(project)
    (project / "own.csv").write_text("user,item\nu5,i1\n")
    ended = command("erase", *arguments)
    assert ended.returncode == 2 and cause in ended.stderr
    assert "u5" in users_in(project / "run") & users_in(project / "repository")
