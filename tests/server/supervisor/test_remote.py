"""Pushing, pulling and following, on a disk and on a real S3 server."""

import json
import secrets
import shutil
import tarfile
from pathlib import Path

import pytest

import rankline
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.recommender.history import Snapshot, user_digest
from rankline_releases.remote import bucket, pulling, pushing
from rankline_releases.remote.bucket import Bucket, ChangedError
from rankline_releases.remote.erasure import clear_remote
from rankline_releases.remote.remote import Remote
from rankline_releases.repository import Repository
from rankline_training.runs.provenance import live_run

FORMATS = Path(__file__).parents[2] / "formats"
USER = "a-user-who-asked-to-be-forgotten"


@pytest.fixture
def url(request, tmp_path):
    if getattr(request, "param", "file") == "file":
        return (tmp_path / "the bucket").as_uri()
    request.getfixturevalue("s3")
    return f"s3://shop/{secrets.token_hex(4)}/models"


on_both = pytest.mark.parametrize("url", ["file", "s3"], indirect=True)


@pytest.fixture
def root(new_site):
    return new_site().root


@pytest.fixture(scope="module")
def personal_run(ring_log, tmp_path_factory):
    import polars as pl

    log = ring_log(30, 20).with_columns(pl.col("user").replace("u3", USER))
    folder = tmp_path_factory.mktemp("personal") / "run"
    return rankline.train(log, folder, recipe="popular", quiet=True)


def push(root, url, **options):
    pushing.push(remote := Remote(url), root, **options)
    return remote


def pulled(url, folder, runs=None):
    pulling.pull(Remote(url), folder, runs, print)
    return Repository.at(folder)


def objects(url):
    store = Bucket(url)
    names = [*store.written_at("shared"), *store.written_at("personal")]
    return {name: b"".join(store.chunks(name)) for name in names}


def holding_user(url):
    return [name for name, content in objects(url).items() if USER.encode() in content]


@on_both
def test_a_push_sends_what_is_new_and_a_pull_gives_the_same_lists(root, url, tiny_runs, tmp_path):
    first = push(root, url)
    assert push(root, url).sent_files == 0
    rankline.export(tiny_runs[0], root, force=True)
    again = push(root, url)
    assert again.index.serial == 2 and 0 < again.sent_files < first.sent_files / 5
    assert pulled(url, tmp_path / "copy").numbers() == [1, 2, 3]
    ours, theirs = (rankline.load(each).recommend("u1") for each in (root, tmp_path / "copy"))
    assert (theirs.release, theirs.ids) == ("3", ours.ids)
    assert not (tmp_path / "copy/r3.history").stat().st_mode & 0o007


@on_both
def test_the_commands_work_on_a_remote(root, url, command, tiny_runs, tmp_path):
    def run(line, repository=url, code=0):
        result = command(*line.split(), "--repository", repository)
        assert result.returncode == code, result
        return result.stdout + result.stderr

    assert "has no releases" in run("releases list", code=2)
    assert "Release 1 is live" in run(f"releases push {url}", root)
    assert f"{url} has no release 7" in run("releases promote 7", code=2)
    assert "Release 2 is live" in run("releases promote 2")
    run("variants set canary --release 1 --share 0.1")
    assert "10%" in run("variants list") and "Release 1 is live" in run("releases rollback")
    run("variants remove canary")

    # An export that knew nothing of the rollback is published, and does not undo it.
    rankline.export(tiny_runs[0], root, force=True)
    assert "A rollback has pinned" in run(f"releases push {url}", root, code=3)
    listed = json.loads(run("releases list --json"))
    assert listed["held"] and [each["live"] for each in listed["releases"]] == [True, False, False]

    before = len(objects(url))
    assert json.loads(run("releases prune --keep 1 --json"))["removed"] == ["2"]
    assert len(objects(url)) < before
    run(f"releases push {url}", root)
    assert Repository.at(root).numbers() == pulled(url, tmp_path / "copy").numbers() == [1, 3]
    assert "takes a folder" in run("export somewhere", code=2)


@on_both
def test_two_pushes_cannot_undo_each_other(root, url, tiny_runs, tmp_path, monkeypatch):
    push(root, url)
    other = pulled(url, tmp_path / "other").root
    for folder, run in zip((root, other), tiny_runs, strict=True):
        rankline.export(run, folder, force=True)
    commit = Remote.commit

    def overtaken(remote, index):
        monkeypatch.setattr(Remote, "commit", commit)
        push(other, url)
        with pytest.raises(ChangedError):
            commit(remote, index)
        raise ChangedError

    monkeypatch.setattr(Remote, "commit", overtaken)
    with pytest.raises(StorageError, match=r"Release 3 of .* is not that of"):
        push(root, url)
    served = rankline.load(pulled(url, tmp_path / "copy").root).recommend("u1")
    assert (served.release, served.ids[0][0]) == ("3", "b")


def test_a_killed_push_changes_nothing_and_an_erasure_finds_what_it_sent(
    personal_run, root, url, tmp_path, monkeypatch
):
    push(root, url)
    rankline.export(personal_run, root, force=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Remote, "commit", lambda *_: 1 / 0)
        push(root, url)
    assert pulled(url, tmp_path / "copy").numbers() == [1, 2] and holding_user(url)
    clear_remote(url, {1: 1})
    assert not holding_user(url)


@on_both
def test_an_erasure_reaches_the_remote_and_no_older_copy_undoes_it(personal_run, url, tmp_path):
    run, root = shutil.copytree(personal_run, tmp_path / "run"), tmp_path / "repository"
    rankline.export(run, root)
    push(root, url, with_runs=True)
    assert len(holding_user(url)) >= 2
    assert not Path(tmp_path, "the bucket").exists() or not (
        Path(tmp_path, "the bucket").stat().st_mode & 0o007
    )
    clear_remote(url, {user_digest(USER): 2_000_000_000})
    assert not holding_user(url)

    rankline.export(shutil.copytree(personal_run, tmp_path / "elsewhere" / "run"), root, force=True)
    assert len(Snapshot.open(root / "r2.history").find(USER).items)
    push(root, url, with_runs=True)
    assert not holding_user(url) and not len(Snapshot.open(root / "r1.history").find(USER).items)

    shutil.rmtree(run)
    shutil.rmtree(tmp_path / "elsewhere")
    copy = pulled(url, tmp_path / "night" / "models", tmp_path / "night" / "runs").root
    assert live_run(copy).parent == tmp_path / "night" / "runs"
    assert rankline.export(live_run(copy), copy, force=True) == 3


def test_the_command_erases_from_a_remote(personal_run, url, command, tmp_path):
    rankline.export(shutil.copytree(personal_run, tmp_path / "run"), tmp_path / "repository")
    push(tmp_path / "repository", url)
    erase = "erase", "--user", USER, "--repository", url
    assert "Name the replicas' store" in command(*erase).stderr and holding_user(url)
    assert command(*erase, "--store", "none").returncode == 0 and not holding_user(url)


def test_a_replica_holds_what_is_served_and_never_a_damaged_download(
    root, url, tiny_runs, tmp_path
):
    replica, remote = tmp_path / "replica", push(root, url)
    pulling.follow(remote, replica)
    assert Repository.at(replica).numbers() == [1]

    Repository.at(root).promote(2)
    entry = push(root, url).index.files["r2_retrieve/1/model.onnx"]
    stored = tmp_path / "the bucket" / entry.object
    whole = stored.read_bytes()
    stored.write_bytes(whole[:-1])
    with pytest.raises(StorageError, match="checksum differs"):
        pulling.follow(remote, replica)
    assert Repository.at(replica).live().number == 1
    assert not list(replica.glob("r2_retrieve/1/*")) and not list(replica.glob("*/2/manifest.json"))

    stored.write_bytes(whole)
    (replica / "r1_retrieve/1/model.onnx").write_text("damaged")
    pulling.follow(remote, replica)
    for number in (1, 2):
        Repository.at(replica).check(number)
    rankline.export(tiny_runs[0], root, force=True)
    pulling.follow(push(root, url), replica)
    assert Repository.at(replica).numbers() == [2, 3] and not list(replica.glob("r1*"))

    with pytest.raises(ConfigError, match="releases of its own"):
        pulling.follow(remote, root)
    with pytest.raises(ConfigError, match="copy of a replica"):
        push(replica, url)


def test_a_replica_gets_the_tables_that_a_delta_builds_on(url, click_log, tmp_path):
    root, earlier = tmp_path / "repository", None
    for day in range(2):
        how = {"warm_start": earlier} if earlier else {"recipe": "dlrm-dynamic"}
        settings = {"max_steps": 3}
        earlier = rankline.train(
            click_log(400, day), tmp_path / str(day), settings=settings, quiet=True, **how
        )
        rankline.export(earlier, root, name="ads", force=True)
    Repository.at(root).change(lambda live: type(live)(live.entry_model, live.number, []))
    pulling.follow(push(root, url), tmp_path / "replica")
    assert Repository.at(tmp_path / "replica").numbers() == [1, 2]
    rows = [{"site": "s1", "advert": "a2"}]
    assert (
        rankline.load(tmp_path / "replica").score(rows).scores
        == rankline.load(root).score(rows).scores
    )


def test_a_replica_starts_from_its_copy_while_the_store_is_down(
    root, url, serve, eventually, tmp_path
):
    import httpx

    pulling.follow(push(root, url), replica := tmp_path / "replica")
    index = tmp_path / "the bucket" / "index.json"
    content = index.read_bytes()
    index.write_text("{")
    options = "--follow", url, "--follow-interval", 0.1, "--engine", "local"
    with serve(replica, *options) as server:

        def status():
            return httpx.get(f"{server.url}/v1/releases").json()["remote"]

        assert "index.json is damaged" in status()["error"]
        assert httpx.get(f"{server.url}/health/ready").json()["degraded"] == ["releases"]
        index.write_bytes(content)
        eventually(lambda: status()["error"] is None)
    with pytest.raises(StorageError, match="has no releases"):
        pulling.follow(Remote(f"{url}/other"), tmp_path / "empty")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade Rankline"),
        ({"files": {"../outside": ["shared/x", "0", 1]}}, "not a path inside"),
        ({"files": {"/outside": ["shared/x", "0", 1]}}, "not a path inside"),
    ],
)
def test_an_index_that_cannot_be_trusted_is_refused(root, url, change, message, tmp_path):
    push(root, url)
    index = tmp_path / "the bucket" / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(StorageError, match=message):
        pulled(url, tmp_path / "copy")


@pytest.mark.parametrize(
    "given", ["shop/models", "ftp://shop", "file://a/b", "s3://k:hunter2@shop"]
)
def test_an_odd_url_is_refused(given):
    with pytest.raises(ConfigError) as caught:
        Remote(given)
    assert "hunter2" not in str(caught.value)


def test_a_bucket_that_is_public_or_ignores_conditions_gets_nothing(root, s3, monkeypatch):
    monkeypatch.setattr(bucket, "_LOOPBACK", ())
    with pytest.raises(StorageError, match="Anyone can read"):
        push(root, "s3://public/models")
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="ignores conditional"):
        patch.setattr(Bucket, "replace", lambda self, name, content, _: self._put(name, content))
        push(root, "s3://shop/careless")
    assert not objects("s3://public/models") and not objects("s3://shop/careless")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter3")
    with pytest.raises(StorageError, match="Cannot use s3://shop/careless") as caught:
        push(root, "s3://shop/careless")
    assert "hunter3" not in str(caught.value)


def test_the_first_format_opens(tmp_path):
    with tarfile.open(FORMATS / "remote1-remotes1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    url, record = (tmp_path / "bucket").as_uri(), tmp_path / "repository" / "remotes.json"
    record.write_text(record.read_text().replace("file:///bucket", url))
    assert push(tmp_path / "repository", url).sent_files == 0
    copy = pulled(url, tmp_path / "copy", tmp_path / "runs")
    assert rankline.load(copy.root).recommend(history=["i1"]).source == "model"
