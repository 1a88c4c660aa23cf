"""A model that gives NaN has failed, however it is asked."""

import json
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_contract.base.files import checksum
from rankline_contract.errors import ServingError

FORMATS = Path(__file__).parents[2] / "formats"
MODEL, SPOILT, SOUND = "r1_retrieve/1/model.onnx", "i7", "i8"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A release whose scores are NaN for any history with one item in it."""
    folder = tmp_path_factory.mktemp("not-finite")
    with tarfile.open(FORMATS / "run2-release3-history2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    rankline.export(folder / "run", root := folder / "spoilt", quiet=True)
    entry, model = root / "recommend/1", onnx.load(root / MODEL)
    (table,) = (t for t in model.graph.initializer if t.name == "encoder.input.items.weight")
    weights = onnx.numpy_helper.to_array(table).copy()
    weights[json.loads((entry / "items.json").read_text()).index(SPOILT)] = np.nan
    table.CopyFrom(onnx.numpy_helper.from_array(weights, table.name))
    onnx.save(model, root / MODEL)
    manifest = json.loads((entry / "manifest.json").read_text())
    manifest["checksums"][MODEL] = checksum(root / MODEL)
    (entry / "manifest.json").write_text(json.dumps(manifest))
    return root


def test_in_python(root):
    recommender = rankline.load(root)
    with pytest.raises(ServingError, match="not a finite number"):
        recommender.recommend(history=[SPOILT])
    assert recommender.recommend(history=[SOUND]).source == "model"


def test_in_a_batch_job_which_then_writes_nothing(root, command, tmp_path):
    ended = command("predict", "--repository", root, "--out", tmp_path / "mailing.csv")
    assert ended.returncode == 2 and "not a finite number" in ended.stderr
    assert not list(tmp_path.iterdir())


def test_over_http_and_grpc(root, serve):
    def over_grpc(item):
        history = triton.InferInput("history", [1, 1], "BYTES")
        return grpc.infer("recommend", [history.set_data_from_numpy(np.array([[item]], object))])

    with (
        serve(root, "--engine", "triton") as server,
        rankline.Client(server.url) as http,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        with pytest.raises(triton.InferenceServerException, match="not a finite number"):
            over_grpc(SPOILT)
        assert np.isfinite(over_grpc(SOUND).as_numpy("scores")).all()
        failed, sound = (http.recommend(history=[item]) for item in (SPOILT, SOUND))
        assert (failed.source, failed.degraded) == ("popular", ("model",))
        assert (sound.source, sound.degraded) == ("model", ())
