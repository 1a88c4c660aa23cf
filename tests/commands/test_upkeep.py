"""Variants, a rollback's pin and pruning, on a repository of six tiny releases."""

import itertools
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock, Timeout
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.base.files import write_json
from rankline_contract.errors import ConfigError
from rankline_contract.manifest.live import LIVE, SLOTS, Live, owners_of, read_live
from rankline_contract.manifest.release import Manifest, Release
from rankline_releases import variants
from rankline_releases.files.leases import lease
from rankline_releases.pruning import releases as pruning
from rankline_releases.repository import Repository

FORMATS = Path(__file__).parents[1] / "formats"


def unpacked(name, folder):
    with tarfile.open(FORMATS / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def copy_release(root, number):
    """Far quicker than an export."""

    def renumbered(name):
        return name.replace("r1_", f"r{number}_").replace("recommend/1/", f"recommend/{number}/")

    first = Manifest.read(root / "recommend/1")
    for name in ("recommend/1/", *first.tensor_models.values()):
        shutil.copytree(root / name, root / renumbered(name))
    shutil.copyfile(root / first.history_file, root / f"r{number}.history")
    manifest = replace(
        first,
        number=number,
        history_file=f"r{number}.history",
        tensor_models={stage: renumbered(name) for stage, name in first.tensor_models.items()},
        checksums={renumbered(name): value for name, value in first.checksums.items()},
    )
    write_json(root / f"recommend/{number}/manifest.json", manifest.to_json())


@pytest.fixture(scope="module")
def six_releases(tmp_path_factory):
    root = unpacked("run2-release2-history1.tar.xz", tmp_path_factory.mktemp("six")) / "repository"
    for number in range(2, 7):
        copy_release(root, number)
    for number in (2, 3, 4):
        Repository.at(root).promote(number)
    return root


@pytest.fixture
def root(six_releases, tmp_path):
    """Releases 1 to 4 were live in turn."""
    return shutil.copytree(six_releases, tmp_path / "repository")


@pytest.fixture
def run(command, root):
    def run(line, code=0):
        result = command(*line.split(), "--repository", root)
        assert result.returncode == code, result.stderr
        return json.loads(result.stdout) if "--json" in line else result.stdout + result.stderr

    return run


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix != ".lock"}


def test_variants_survive_exports_promotions_and_rollbacks(run, root):
    repository = Repository.at(root)
    assert "until it has a --share" in run("variants set canary --release 5")
    run("variants set canary --share 0.05")
    assert "4 (follows live)" in run("variants set same --release live --share 0.5")
    first = read_live(root)
    assert first.shares == {"live": 0.45, "canary": 0.05, "same": 0.5}
    assert "canary 5%" in run("releases list")

    assert repository.advance(6, "canary") and repository.advance(5, None)
    assert read_live(root).numbers == {"live": 5, "canary": 6, "same": 5}
    run("releases promote 6")
    assert "'canary' named release 6 too" in run("releases rollback")
    listed = run("variants list --json")
    assert [(row["release"], row["share"]) for row in listed["variants"]] == [
        ("5", share) for share in first.shares.values()
    ]
    assert listed["salt"] == first.salt and listed["held"]
    assert read_live(root).variants["canary"].slots == first.variants["canary"].slots


def test_shares_that_add_up_to_one_leave_live_exactly_none(run):
    for name, share in zip("abc", (0.33, 0.56, 0.11), strict=True):
        said = run(f"variants set {name} --release live --share {share}")
    assert " 0%" in said and "-0" not in said


@pytest.mark.parametrize("lifting", ["releases resume", "releases promote 3"])
def test_a_rollback_holds_until_it_is_lifted(run, root, lifting):
    repository = Repository.at(root)
    run("releases rollback")
    run("variants set trial --release 6")
    run("releases prune")
    held = read_live(root)
    assert not repository.advance(5, None) and not repository.advance(5, "trial")
    assert read_live(root) == held and run("releases list --json")["held"]
    assert "lifted" in run(lifting) and repository.release_of(None) == 3
    assert repository.advance(5, None) and repository.release_of(None) == 5
    assert "No release is pinned" in run("releases resume")


def test_the_salt_changes_only_when_asked_or_between_experiments(run, root):
    run("variants set a --release 5 --share 0.1 --salt ours")
    run("variants set b --release 6")
    run("variants remove a")
    assert read_live(root).salt == "ours"
    assert "reassigned" in run("variants set b --salt random")
    renewed = read_live(root).salt
    run("variants remove b")
    run("variants set b --release 6")
    assert len({"ours", "random", "", renewed, read_live(root).salt}) == 5


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("set live --release 5", "reserved"),
        ("set a/b --release 5", "letters, digits"),
        ("set b --share 0.1", "--release N"),
        ("set b --release newest", "a number or 'live'"),
        ("set b --release 0", "no release 0"),
        ("set b --release 9", "no release 9"),
        ("set b --release 6", "checksum differs"),
        ("set b --release 5 --share 0.5", "0.4 at most"),
        ("set a --share 5", "0.05 for 5%"),
        ("set a --share nan", "from 0 to 1"),
        ("set a --share 0.00001", "smallest share"),
        ("set a --share 0.7", "checksum differs"),
        ("set a --salt sél", "ASCII"),
        ("remove b", "There are: a."),
    ],
)
def test_a_mistake_changes_nothing(run, root, line, cause):
    run("variants set a --release 6 --share 0.6")
    (root / "r6_retrieve/1/model.onnx").write_bytes(b"x")
    before = read_live(root)
    assert cause in run(f"variants {line}", code=2) and read_live(root) == before
    run("variants set a --share 0")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.none() | st.integers(0, 6000)), max_size=10))
def test_a_change_moves_only_the_slots_that_it_must(changes):
    def owners(live):
        return owners_of({name: variant.slots for name, variant in live.variants.items()})

    live = Live("recommend", 1, [])
    for name, count in changes:
        live = variants.pointed(live, name, 2)
        before, share = owners(live), live.variants[name].share
        if count is None:
            live = variants.without(live, name)
        elif count > before.count(name) + before.count(LIVE):
            with pytest.raises(ConfigError):
                variants.with_share(live, name, count / SLOTS)
            continue
        else:
            live = variants.with_share(live, name, count / SLOTS)
            if live.variants[name].share > share:
                assert owners(variants.with_share(live, name, share)) == before
        moves = {move for move in zip(before, owners(live), strict=True) if len(set(move)) == 2}
        assert moves in (set(), {(LIVE, name)}, {(name, LIVE)})
        assert owners(live).count(name) == (count or 0)


def test_pruning_keeps_what_is_served_or_may_be(run, root):
    run("variants set old --release 1")
    before = names(root)
    with lease(root / "recommend/5"):
        planned = run("releases prune --keep 1 --dry-run --json")
        assert names(root) == before
        assert run("releases prune --keep 1 --json") == planned | {"dry_run": False}
    assert planned["removed"] == ["2"] and planned["freed_bytes"] > 1000
    assert planned["kept"] == {
        "1": ["variant old"],
        "3": ["a rollback returns to it"],
        "4": ["live"],
        "5": ["a running server uses it"],
        "6": ["recent"],
    }
    assert names(root) == {name for name in before if not name.startswith(("r2", "recommend/2"))}
    assert run("releases prune --keep 1 --json")["removed"] == ["5"]
    assert "Release 3 is live" in run("releases rollback")
    assert "Release 1 is live" in run("releases rollback")


def test_leftovers_go_and_their_number_is_not_used_again(run, root):
    abandoned = root.with_name(".repository.staging-abc")
    for folder in (root / "r8_rank/1", abandoned, root / "my_own_model"):
        folder.mkdir(parents=True)
    for name in ("r8.history", ".0123abcd.r2.history", ".0123abcd.live.json"):
        (root / name).write_text("half")
    assert len(run("releases prune --json")["leftovers"]) == 5
    assert not abandoned.exists() and (root / "my_own_model").exists()
    assert not list(root.glob("*r8_*")) + list(root.glob(".0*")) + list(root.glob("r8.history"))
    assert "nothing to remove" in run("releases prune")
    assert Repository.at(root).next_number() == 9
    copy_release(root, 9)
    run("releases prune")
    assert not list(root.glob("r8*"))


def test_a_prune_that_is_cut_off_anywhere_leaves_whole_releases(root, tmp_path, monkeypatch):
    class CutOff(BaseException):
        pass

    def counted(step):
        def run(*arguments, **options):
            if next(steps) >= allowed:
                raise CutOff
            return step(*arguments, **options)

        return run

    finished = shutil.copytree(root, tmp_path / "finished")
    pruning.prune(Repository.at(finished), keep=1)
    for allowed in itertools.count():
        steps = itertools.count()
        repository = Repository.at(shutil.copytree(root, tmp_path / str(allowed)))
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, counted(getattr(Path, name)))
            try:
                pruning.prune(repository, keep=1)
                break
            except CutOff:
                pass
        assert {3, 4, 6, *repository.live().earlier} <= set(repository.numbers())
        for number in repository.numbers():
            Release(repository.root, "recommend", number).open_snapshot()
        pruning.prune(repository, keep=1)
        assert names(repository.root) == names(finished)
    assert allowed > 9


def test_pruning_takes_both_locks(root, monkeypatch):
    def carry_out(*_):
        for name in (".lock", ".export.lock"):
            with pytest.raises(Timeout):
                FileLock(root / name, timeout=0).acquire()
            tried.append(name)

    tried = []
    monkeypatch.setattr(pruning, "_carry_out", carry_out)
    pruning.prune(Repository.at(root), keep=1)
    assert len(tried) == 2


def test_a_deltas_base_stays_even_if_the_delta_cannot_be_read(command, tmp_path):
    root = unpacked("click-run2-release2.tar.xz", tmp_path) / "dlrm-dynamic/repository"
    write_json(root / "live.json", Live("score", 2, []).to_json())
    assert pruning.prune(Repository.at(root), keep=1).kept[1] == ["release 2 needs it"]
    (root / "score/2/manifest.json").write_text("{")
    result = command("releases", "prune", "--keep", 1, "--repository", root)
    assert "may need others" in result.stderr and Repository.at(root).numbers() == [1, 2]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("live.json", "{", "releases promote"),
        ("live.json", json.dumps(Live("recommend", 9, []).to_json()), "nothing was pruned"),
        ("recommend/6/manifest.json", '{"format_version": 99}', "Upgrade Rankline"),
    ],
)
def test_in_doubt_nothing_is_pruned(run, root, file, content, cause):
    (root / file).write_text(content)
    before = names(root)
    assert cause in run("releases prune --keep 1", code=2) and names(root) == before
