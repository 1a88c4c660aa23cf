import json
import shutil

import polars as pl
import pytest

import rankline

# Ids that are a few days old go.
TABLES = {
    "sparse_delete_after_unseen_days": 1,
    "sparse_delta_keep_days": 1,
    "sparse_embedx_threshold": 2,
}
NEW_VISITORS_A_DAY = 150


def read(path):
    return json.loads(path.read_text())


def chain(repository, number):
    return read(repository / f"score/{number}/manifest.json")["settings"]["table_releases"]


@pytest.fixture(scope="module")
def week(click_log, tmp_path_factory):
    """Seven days' runs, each exported on top of the last."""
    root, runs = tmp_path_factory.mktemp("week"), []
    first = {"recipe": "dlrm-dynamic", "settings": {"tables": TABLES, "epochs": 1}}
    for day in range(7):
        log = click_log(3000, seed=day, first_user=day * NEW_VISITORS_A_DAY)
        options = {"warm_start": runs[-1]} if runs else first
        runs.append(rankline.train(log, root / f"day{day}", quiet=True, **options))
        rankline.export(runs[-1], root / "repository", quiet=True)
    return runs, root / "repository"


def test_the_tables_level_off_while_the_model_goes_on_learning(week):
    records = [read(run / "run.json") for run in week[0]]
    sizes = [record["data"]["table_rows"] for record in records]
    assert sizes[2] > 1.5 * sizes[0] and max(sizes[3:]) < 1.1 * min(sizes[3:])
    scores = [record["evaluation"]["metrics"]["dlrm"]["auc"] for record in records]
    assert scores[-1] > max(scores[0] + 0.05, 0.8)
    assert records[-1]["recipe"]["tables"] == TABLES


def test_base_plus_deltas_score_as_a_fresh_base_does(week, click_log, offline, serve, tmp_path):
    runs, repository = week
    rankline.export(runs[-1], tmp_path, quiet=True)
    assert (chain(repository, 7), chain(tmp_path, 1)) == ([1, 2, 3, 4, 5, 6, 7], [1])
    rows = [
        row
        for day in range(7)
        for row in click_log(100, 20 + day, day * NEW_VISITORS_A_DAY).drop("click").to_dicts()
    ]
    with serve(repository, "--engine", "local") as server, rankline.Client(server.url) as client:
        served = client.score(rows).scores
    assert served == pytest.approx(rankline.load(tmp_path).score(rows).scores, abs=1e-7)
    assert served == pytest.approx(offline(runs[-1], rows), abs=1e-5)


def test_when_a_release_is_a_base_and_when_a_delta(week, click_runs, command, tmp_path):
    runs, repository = week[0], shutil.copytree(week[1], tmp_path / "repository")
    command("releases", "promote", 3, "--repository", repository)
    assert "a delta on release 3" in command("export", runs[5], "--repository", repository).stderr
    assert chain(repository, 8) == [1, 2, 3, 8]
    assert chain(repository, rankline.export(runs[6], repository, base=True)) == [9]
    assert chain(repository, rankline.export(click_runs["dlrm-dynamic"], repository)) == [10]

    next((repository / "score/1/tables").glob("*.safetensors")).write_bytes(b"")
    refused = command("releases", "promote", 8, "--repository", repository)
    assert refused.returncode == 2 and "score/1/tables" in refused.stderr


def test_a_static_table_continues_too(click_runs, click_log, tmp_path):
    log, settings = click_log(1000, seed=3), {"epochs": 1, "holdout.test": 0.4}
    cold, warm = (
        rankline.evaluate(
            rankline.train(log, tmp_path / name, settings=settings, warm_start=start, quiet=True)
        )
        for name, start in (("cold", None), ("warm", click_runs["dlrm"]))
    )
    assert warm["metrics"]["dlrm"]["auc"] > cold["metrics"]["dlrm"]["auc"] + 0.1


def test_a_warm_start_that_cannot_work_says_why(click_runs, retail_run, click_log, tmp_path):
    log, earlier = click_log(1000), click_runs["dlrm"]
    for frame, options, cause in (
        (log, {"warm_start": earlier, "settings": {"width": 8}}, "keeps the model's shape"),
        (log, {"warm_start": earlier, "recipe": "dlrm-dynamic"}, "table is static"),
        (log.drop("site"), {"warm_start": earlier}, "site"),
        (log, {"warm_start": retail_run, "recipe": "dlrm"}, "holds a recommender"),
        (log, {"warm_start": tmp_path}, "not a run"),
    ):
        with pytest.raises(rankline.RanklineError, match=cause):
            rankline.train(frame, tmp_path / "run", quiet=True, **options)


def test_a_warm_start_refuses_other_features_before_it_reads_the_file(click_runs, tmp_path):
    for settings, cause in (
        ({"features.ignore": "visitor"}, "'visitor' is categorical in .* and left out now"),
        ({"features.categorical": "price"}, "'price' is numeric"),
        ({"features.categorical": "impression"}, "'impression' is left out"),
        ({"features.hash_rows": 500}, "features.hash_rows is None"),
        ({"top": [8]}, "keeps the model's shape"),
    ):
        options = {"settings": settings, "warm_start": click_runs["dlrm"]}
        with pytest.raises(rankline.RanklineError, match=cause):
            rankline.train(tmp_path / "absent.csv", tmp_path / "run", **options)


@pytest.mark.parametrize("headed", [True, False])
def test_a_warm_start_keeps_the_label_and_the_encoding(click_log, tmp_path, headed):
    log = click_log(500).select(
        "site", "price", "click", bought=pl.col("click").shift(1, fill_value=0)
    )
    log.write_csv(tmp_path / "log.csv", include_header=headed)
    label, brief = "bought" if headed else "4", {"epochs": 1, "refit": False}
    first = rankline.train(
        tmp_path / "log.csv",
        tmp_path / "first",
        columns=rankline.Columns(label=label),
        settings=brief | {"features.hash_rows": 100},
    )
    options = {"warm_start": first, "recipe": "dlrm", "settings": brief}
    second = read(rankline.train(tmp_path / "log.csv", tmp_path / "second", **options) / "run.json")
    assert second["data"]["columns"]["label"] == ("bought" if headed else "column_4")
    assert second["recipe"]["features"]["hash_rows"] == second["data"]["table_rows"] == 100


def test_requests_may_carry_a_new_column_that_is_left_out(click_runs, click_log, tmp_path):
    log = click_log(500).with_columns(banner=pl.col("site"))
    settings = {"epochs": 1, "refit": False, "features.ignore": "banner"}
    run = rankline.train(log, tmp_path / "run", settings=settings, warm_start=click_runs["dlrm"])
    rankline.export(run, tmp_path / "repository")
    model = rankline.load(tmp_path / "repository")
    assert model.score([{"banner": "s1"}]).scores == model.score([{}]).scores


def test_the_list_of_releases_shows_what_a_delta_needs(week, command):
    lines = command("releases", "list", "--repository", week[1]).stdout.splitlines()
    assert "(base)" in lines[1] and "(delta on 1, 2)" in lines[3]
    listed = json.loads(command("releases", "list", "--repository", week[1], "--json").stdout)
    assert listed["releases"][1]["table_releases"] == ["1", "2"]
