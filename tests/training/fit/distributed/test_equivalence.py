import runpy
from pathlib import Path

import numpy as np
import pytest

import rankline
from rankline_training.clicks.data import Features, Holdout, open_rows

SCRIPT = Path(__file__).with_name("experiments.py")
EXPERIMENTS = runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def found(needs_torchrec, ring_log, click_log, started, torchrun, tmp_path_factory):
    """What 1, 2 and 3 ranks found."""
    folder = tmp_path_factory.mktemp("experiments")
    ring_log().write_parquet(folder / "events.parquet")
    click_log(12_000).write_parquet(folder / "clicks.parquet")
    open_rows(click_log(3000), rankline.Columns(), Features(), Holdout(), 0, folder / "rows")
    results = {1: EXPERIMENTS["run"](folder, ["training", "evaluation"])}
    for ranks, more in ((2, ["training", "sharing", "seeds"]), (3, [])):
        with started(*torchrun(ranks), SCRIPT, folder, "evaluation", *more) as job:
            job.finish()
        results[ranks] = dict(np.load(folder / f"{ranks}.npz"))
    return results


@pytest.mark.parametrize("name", [*EXPERIMENTS["RETRIEVAL"], "ranker", *EXPERIMENTS["CLICKS"]])
def test_ten_steps_on_two_ranks_equal_those_on_one(found, name):
    assert np.sort(np.abs(found[1][name]))[-2] > 1e-4, "more than the loss must be compared"
    np.testing.assert_allclose(found[2][name], found[1][name], atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_evaluation_does_not_depend_on_the_ranks(found, ranks):
    for users in (1, 2, 101):
        assert found[ranks][f"{users} users"].tolist() == found[1][f"{users} users"].tolist()
        assert found[ranks][f"{users} users"][-1] == users
    for rows in (2, 101):
        assert found[ranks][f"{rows} rows"].shape == (2, rows, 1)
        np.testing.assert_allclose(
            found[ranks][f"{rows} rows"], found[1][f"{rows} rows"], atol=1e-6
        )


def test_asynchronous_tables_end_close_to_synchronous_ones(found):
    assert found[2]["sync"] > 0.8
    assert found[2]["async"] == pytest.approx(found[2]["sync"], abs=0.005)


def test_each_rank_draws_its_own_numbers_and_draws_them_again(found):
    first, second = np.hsplit(found[2]["draws"], 2)
    assert np.array_equal(first, second) and len(np.unique(first)) == first.size == 8
