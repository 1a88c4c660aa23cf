"""The cache of encoded texts, among other writers and after killed ones."""

import subprocess
import sys

import numpy as np
import pytest

from rankline_training.text.cache import VectorCache

WRITER = """
import sys, pathlib, numpy as np
from rankline_training.text.cache import VectorCache
cache = VectorCache(pathlib.Path(sys.argv[1]), "m", sys.exit)
for start in range(0, int(sys.argv[2]), 200):
    numbers = np.arange(start, start + 200)
    cache.put(list(map(str, numbers)), np.repeat(numbers[:, None], 256, 1))
    print(start + 200, flush=True)
"""


def test_writers_share_it_and_a_killed_one_leaves_only_whole_vectors(tmp_path):
    killed, other = (
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, count], stdout=subprocess.PIPE)
        for count in ("20000", "2000")
    )
    with killed, other:
        for _ in range(15):
            written = int(killed.stdout.readline())
        killed.kill()
        assert other.wait(120) == 0
    found = VectorCache(tmp_path, "m", pytest.fail).get([str(n) for n in range(20_000)], 256)
    assert len(found) >= written == 3000
    assert all((vector == int(text)).all() for text, vector in found.items())


@pytest.mark.parametrize("blocked", ["cache", "cache/m.v1.sqlite"])
def test_one_that_cannot_be_used_is_reported_once_and_passed_over(tmp_path, blocked):
    (tmp_path / blocked).parent.mkdir(exist_ok=True)
    (tmp_path / blocked).write_text("not a database " * 20)
    said = []
    cache = VectorCache(tmp_path / "cache", "m", said.append)
    cache.put(["a"], np.ones((1, 2)))
    assert cache.get(["a"], 2) == {}
    assert len(said) == 1 and "without the text cache" in said[0]
