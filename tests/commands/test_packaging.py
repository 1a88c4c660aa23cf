import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rankline_server.supervisor.triton import install

ROOT = Path(__file__).parents[2]
# NDCG@10 on each customer's last basket, and how far another CPU or seed may move it.
STORED = {"ranker": (0.310, 0.008), "retrieval": (0.211, 0.008), "buy-again": (0.284, 0.001)}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The built wheel, unpacked away from the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_package_and_credits_its_data(installed):
    packages = {path.parent.name for path in installed.glob("*/py.typed")}
    inner = {
        f"rankline_{name}"
        for name in ("client", "contract", "kernels", "releases", "server", "training")
    }
    assert packages == {"rankline", *inner}
    assert "Daqing Chen" in (installed / "rankline/data/online-retail/README.md").read_text()


def test_the_wheel_holds_the_console(installed):
    page = "rankline_server/http/console/page"
    built, written = (
        {f.name for f in (at / page).iterdir()} for at in (installed, ROOT / "server")
    )
    assert built == written != set()


def test_the_demo_runs_from_the_wheel_and_keeps_its_quality(installed, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "rankline", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    bought, recommended = result.stdout.split("recently bought")[1].split("Recommended\n")
    assert re.search(r"^  \d{5}\w* +[A-Z]{3,}", bought, re.MULTILINE), "an id, then its title"
    assert len(re.findall(r"^  \d{5}\w* +\S", recommended, re.MULTILINE)) == 12
    engine = "local" if install.obstacle() else "triton"
    assert "buy-again" in result.stdout and f"on the {engine} engine" in result.stdout
    assert not list(tmp_path.iterdir())
    ndcg = {
        name: float(re.search(rf"^  {name} +\S+ +(\S+)", result.stdout, re.M)[1]) for name in STORED
    }
    for name, (stored, tolerance) in STORED.items():
        assert ndcg[name] == pytest.approx(stored, abs=tolerance), name
    assert ndcg["ranker"] > 1.06 * ndcg["buy-again"]
