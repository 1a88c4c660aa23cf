import subprocess
import sys

import numpy as np
import pytest
import torch

from rankline_contract.errors import StorageError
from rankline_server.engines.runners import open_onnx, open_torchscript

INPUTS, OUTPUTS = ["events", "widths"], ["sums", "batch"]
OPENERS = [
    ("onnx_sums/1/model.onnx", lambda path: open_onnx(path, 1)),
    ("torch_sums/1/sums.pt", lambda path: open_torchscript(path, INPUTS, OUTPUTS, 0)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("file", "open_session"), OPENERS)
def test_sessions_take_read_only_arrays_by_name(repository, file, open_session):
    events = np.frombuffer(np.arange(9).tobytes(), np.int64)
    outputs = open_session(repository / file)({"widths": np.array([[1], [2]]), "events": events})
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "sums": [[3], [33]],
        "batch": [[2], [2]],
    }


@pytest.mark.parametrize(("file", "open_session"), OPENERS)
def test_missing_and_damaged_files(repository, tmp_path, file, open_session):
    path, content = tmp_path / "model", (repository / file).read_bytes()
    with pytest.raises(StorageError, match="is missing"):
        open_session(path)
    for damaged in (b"", b"not a model", content[: len(content) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match="not a usable"):
            open_session(path)


def test_torchscript_with_one_result_and_with_the_wrong_names(models, tmp_path):
    path = tmp_path / "model.pt"
    models.save_script(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout(1.0)), path)
    output = open_torchscript(path, ["x"], ["y"], 0)({"x": np.ones((4, 2), np.float32)})["y"]
    assert output.shape == (4, 3)
    assert output.any(), "dropout is off"
    with pytest.raises(StorageError, match="takes 1 inputs"):
        open_torchscript(path, ["x", "more"], ["y"], 0)
    with pytest.raises(StorageError, match="returns 1 outputs"):
        open_torchscript(path, ["x"], ["y", "more"], 0)


def test_onnx_does_without_torch(repository):
    script = (
        "import pathlib, sys; from rankline_server.engines.runners import open_onnx;"
        "open_onnx(pathlib.Path(sys.argv[1]), 1); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, repository / OPENERS[0][0]], check=True)
