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
    return train(days(0, 70), tmp_path_factory.mktemp("first") / "run")


@pytest.fixture(scope="session")
def _first_repository(first_run, tmp_path_factory):
    root = tmp_path_factory.mktemp("first") / "repository"
    rankline.export(first_run, root, quiet=True)
    return root


@pytest.fixture
def live(_first_repository, tmp_path):
    """A repository of the test's own, with the first run live."""
    return shutil.copytree(_first_repository, tmp_path / "repository")
