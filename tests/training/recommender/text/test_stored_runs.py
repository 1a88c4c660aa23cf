"""Runs of the text models keep opening. Never write the archive again.

It holds a run of each, the cache that training left, and the answers given then.
"""

import json
import tarfile
from pathlib import Path

import polars as pl
import pytest

import rankline
from rankline_training.text.encoder import TextEncoder
from rankline_training.text.hub import ModelFiles


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("run2-codes1-cache1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("recipe", ["hllm", "llm-id"])
def test_a_stored_run_takes_new_items_and_answers_as_then(stored, shop_items, tmp_path, recipe):
    then = json.loads((stored / "answers.json").read_text())
    items = pl.concat([shop_items, pl.DataFrame(then["items"])], how="diagonal_relaxed")
    rankline.export(stored / recipe, tmp_path / "repository", items=items)
    reply = rankline.load(tmp_path / "repository").rank(**then["request"])
    scores = {item.id: item.score for item in reply.items}
    assert scores == pytest.approx(then[recipe], abs=1e-4)


def test_a_stored_cache_is_read(stored):
    encoder, said = TextEncoder(ModelFiles.find(str(stored / "hllm/text_encoder")), 128), []
    encoder.vectors(["blue tea large"], stored / "cache" / "rankline" / "text", said.append)
    assert said == ["Encoding 0 item texts; 1 more were in the cache"]
