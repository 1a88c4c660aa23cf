import shutil

import polars as pl
import pytest

import rankline

SMALL = {
    "retrieval": {"epochs": 4, "width": 16, "max_length": 12, "dropout": 0.1},
    "ranker": {"keep": "always", "epochs": 8, "batch_lists": 8},
    "candidates": 30,
}


@pytest.fixture(scope="session")
def days(ring_log):
    """The ring's events of the days from `first` to before `end`, out of about 115, by time."""
    log = ring_log(users=400).sort("time", maintain_order=True)
    day = (pl.col("time") - pl.min("time")) // 86_400
    return lambda first, end: log.filter(day.is_between(first, end, "left"))


@pytest.fixture(scope="session")
def train():
    def run(log, out, settings=None, **options):
        settings = ({} if "warm_start" in options else SMALL) | (settings or {})
        return rankline.train(log, out, settings=settings, quiet=True, **options)

    return run


@pytest.fixture(scope="session")
def first_run(train, days, tmp_path_factory):
    return train(days(0, 70), tmp_path_factory.mktemp("first") / "first-run")


@pytest.fixture(scope="session")
def _first_project(first_run):
    rankline.export(first_run, first_run.parent / "repository", quiet=True)
    return first_run.parent


@pytest.fixture
def live(_first_project, tmp_path):
    """A repository of the test's own. So is its live run, since an erasure changes that too."""
    shutil.copytree(_first_project, tmp_path, dirs_exist_ok=True)
    return tmp_path / "repository"
