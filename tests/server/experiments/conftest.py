"""The stored recommender has the items i0 to i19, and the event types purchase and view."""

import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankline_server.experiments.impression_log import TrafficSplit, list_line

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture
def unpack(tmp_path):
    def unpacked(name="run2-release2-history1"):
        with tarfile.open(FORMATS / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path

    return unpacked


@pytest.fixture(scope="session")
def line():
    """A list's line, as the gateway writes it. By default `b` has half of the traffic."""

    def write(request_id, variant="live", user=None, session=None, *, time=1e9, **more):
        visitor = SimpleNamespace(user_id=user, session_id=session, variant=more.get("named"))
        split = TrafficSplit.of("salt", more.get("slots", {"b": ((0, 5_000),)}))
        route, items = more.get("route", "/v1/recommend"), {"items": more.get("items", ["i1"])}
        items |= {"placement": more["placement"]} if "placement" in more else {}
        choice = visitor, variant, more.get("wanted", variant), split
        return list_line(time, request_id, route, "1", *choice, items)

    return write
