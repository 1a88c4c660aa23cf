"""A stored project, as an earlier Rankline left it: `run`, and `repository` with its release.

It has the users u0 to u39, the items i0 to i19, and the event types purchase and view.
"""

import os
import tarfile
from pathlib import Path

import polars as pl
import pytest

import rankline
from rankline_contract.recommender.history import Snapshot

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def project(tmp_path):
    with tarfile.open(FORMATS / "warm-log1-provenance1.tar.xz") as archive:
        archive.extractall(tmp_path / "shop", filter="data")
    for file in filter(Path.is_file, (tmp_path / "shop").rglob("*")):
        file.chmod(0o644)
    return tmp_path / "shop"


@pytest.fixture(scope="session")
def users_in():
    """Of a run's log and histories, or of a repository's histories."""

    def read(folder):
        files = [*folder.glob("*.history"), *folder.glob("[hl]*.safetensors")]
        assert files
        return {user for file in files for user in Snapshot.open(file).user_ids()}

    return read


@pytest.fixture(scope="session")
def night():
    """A warm start of the stored project on two new events."""

    def train(earlier, out, number=1, **more):
        times = [1_700_000_000 + 200_000 * number + later for later in (0, 100_000)]
        new = pl.DataFrame({"user": "u1", "item": ["i3", "i4"], "time": times, "do": "purchase"})
        options = {"columns": rankline.Columns(event="do"), "settings": {"retrieval.epochs": 1}}
        return rankline.train(new, out, warm_start=earlier, quiet=True, **options, **more)

    return train
