"""A click model's delta release switches like any other."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rankline
from rankline_releases.pruning.releases import prune
from rankline_releases.repository import Repository
from rankline_releases.variants import pointed


def test_a_delta_is_taken_up_under_load_but_not_on_a_damaged_base(
    click_log, serve, eventually, tmp_path
):
    repository, rows = tmp_path / "repository", click_log(5, 9).drop("click").to_dicts()
    options, expected = {"recipe": "dlrm-dynamic", "settings": {"epochs": 1}}, {}
    for day in "12":
        run = rankline.train(click_log(1500, int(day)), tmp_path / day, quiet=True, **options)
        rankline.export(run, repository, quiet=True)
        expected[day] = pytest.approx(rankline.load(repository).score(rows).scores, abs=1e-6)
        options = {"warm_start": run}
    assert expected["1"] != expected["2"].expected
    delta_is_live = (repository / "live.json").read_bytes()
    Repository.at(repository).roll_back()

    def answered_by(release):
        reply = client.score(rows)
        assert reply.scores == expected[reply.release]
        return reply.release == release

    with (
        serve(repository, "--engine", "triton") as server,
        rankline.Client(server.url, timeout=60) as client,
        ThreadPoolExecutor() as pool,
    ):
        callers = [pool.submit(eventually, lambda: answered_by("2")) for _ in range(3)]
        table = max(repository.glob("score/1/**/*.safetensors"), key=lambda p: p.stat().st_size)
        table.rename(tmp_path / "aside")
        (repository / "live.json").write_bytes(delta_is_live)
        eventually(lambda: f"{table} is missing" in server.log.read_text())
        assert answered_by("1")
        (tmp_path / "aside").rename(table)
        assert all(caller.result() for caller in callers)

        assert prune(Repository.at(repository), keep=1).kept[1][-1] == "release 2 needs it"
        Repository.at(repository).change(lambda live: pointed(live, "base", 1))
        eventually(lambda: client.releases()["variants"][1]["serving"] == "1")
        assert client.score(rows, variant="base").scores == expected["1"] and answered_by("2")
