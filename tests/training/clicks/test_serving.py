import json
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tritonclient.grpc as triton
from polars.testing import assert_frame_equal
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import rankline

BRIEFLY = "--warmup", 0, "-p", 100, "-r", 3
ODD_ROWS = [{}, {"site": "never seen", "price": 1e300, "tags": ["a", "new"]}, {"advert": None}]


@pytest.fixture(scope="module")
def rows(click_log):
    return click_log(300, seed=5).drop("click", "impression").to_dicts() + ODD_ROWS


def tensor(name, cells, kind=object):
    array = np.array(cells, kind)
    datatype = np_to_triton_dtype(array.dtype)
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


@pytest.mark.parametrize("model_format", ["onnx", "torchscript"])
@pytest.mark.parametrize("recipe", ["dlrm", "dlrm-dynamic"])
def test_a_release_scores_as_training_does(
    click_runs, offline, rows, tmp_path, recipe, model_format
):
    rankline.export(click_runs[recipe], tmp_path, format=model_format)
    model, expected = rankline.load(tmp_path), offline(click_runs[recipe], rows)
    assert model.score(rows).scores == pytest.approx(expected, abs=1e-5)
    assert model.score(rows[7:8]).scores == pytest.approx(expected[7:8], abs=1e-5)
    assert model.score(rows * 30).scores == pytest.approx(np.tile(expected, 30), abs=1e-5)
    assert model.score([]).scores == ()
    for frame in (pl.DataFrame(rows[:50]), pd.DataFrame(rows[:50])):
        assert model.score(frame).scores == pytest.approx(expected[:50], abs=1e-5)
    assert 0.05 < model.score([{}]).scores[0] < 0.8
    if model_format == "torchscript":
        with zipfile.ZipFile(tmp_path / "r1_score/1/model.pt") as archive:
            code = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".py"))
        # Triton would leave a literal device behind when it moves the model to a GPU.
        assert b"def forward" in code and b"torch.device(" not in code


@pytest.mark.parametrize(
    ("recipe", "model_format"), [("dlrm", "onnx"), ("dlrm-dynamic", "torchscript")]
)
def test_http_grpc_and_bench_through_triton(
    click_runs, offline, rows, serve, command, tmp_path, recipe, model_format
):
    rankline.export(click_runs[recipe], tmp_path, format=model_format)
    real, columns = rows[: -len(ODD_ROWS)], rankline.load(tmp_path).columns
    expected = offline(click_runs[recipe], rows)

    def cells(names):
        return [["" if row[n] is None else str(row[n]) for n in names] for row in real]

    with (
        serve(tmp_path, "--engine", "triton") as server,
        rankline.Client(server.url) as http,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        assert http.score(rows).scores == pytest.approx(expected, abs=1e-5)
        named = [
            tensor("rows", cells(columns[::-1])),
            tensor("columns", [columns[::-1]] * len(real)),
        ]
        words = [name for name in columns if name != "price"]
        texts = np.array(cells(words), "S").T[None, :, :, None].copy().view(np.uint8)
        typed = [
            tensor("columns", [["price", *words]]),
            tensor("numbers", [[[row["price"] for row in real]]], np.float64),
            tensor("texts", texts, np.uint8),
        ]
        shared = grpc.infer(
            "score",
            [tensor("columns", [["price"]]), typed[1], tensor("context", [['{"site": "s3"}']])],
        )
        alike = offline(click_runs[recipe], [{"price": row["price"], "site": "s3"} for row in real])
        assert shared.as_numpy("scores")[:, 0] == pytest.approx(alike, abs=1e-5)
        for inputs in ([tensor("rows", cells(columns))], named, typed):
            result = grpc.infer("score", inputs)
            assert result.as_numpy("scores")[:, 0] == pytest.approx(expected[: len(real)], abs=1e-5)
            assert result.as_numpy("release")[0, 0] == b"1"
        with pytest.raises(InferenceServerException, match="in this order"):
            grpc.infer("score", [tensor("rows", [["1"]])])
        with pytest.raises(InferenceServerException, match="Did you mean 'site'"):
            grpc.infer("score", [tensor("rows", [["1"]]), tensor("columns", [["sight"]])])
        outputs = "--json", "-f", tmp_path / "bench.csv"
        for url in (server.url, f"grpc://{server.grpc_url}"):
            result = command(
                "bench", "--repository", tmp_path, "-u", url, "-b", 8, *BRIEFLY, *outputs
            )
            assert result.returncode == 0, result.stderr
            (found,) = json.loads(result.stdout)["results"]
            answers = round(found["throughput"] * found["seconds"])
            assert found["errors"] == 0 and answers % 8 == 0
            assert answers >= 4 * (found["requests"] - 4), "throughput counts rows"
        infer = found["triton"].get("score", {}).get("compute_infer_ms", 0)
        assert pl.read_csv(outputs[-1])["Server Compute Infer"].item() == round(infer * 1000)


def test_predict_keeps_the_rows_and_adds_a_score(click_runs, click_log, offline, command, tmp_path):
    rankline.export(click_runs["dlrm"], tmp_path / "repository")
    log = click_log(100, seed=9).drop("click")
    log.write_csv(tmp_path / "in.csv")
    options = ["predict", "--repository", tmp_path / "repository", "--out", tmp_path / "out.csv"]
    assert command(*options, tmp_path / "in.csv").returncode == 0
    found = pl.read_csv(tmp_path / "out.csv")
    assert_frame_equal(found.drop("score"), log)
    assert found["score"].to_numpy() == pytest.approx(
        offline(click_runs["dlrm"], log.to_dicts()), abs=1e-5
    )
    assert "rows to score" in command(*options).stderr
    assert "score" in command(*options[:-1], tmp_path / "again.csv", tmp_path / "out.csv").stderr


def test_the_table_lies_outside_the_onnx_file(click_runs, tmp_path):
    rankline.export(click_runs["dlrm"], tmp_path)
    rows = json.loads((click_runs["dlrm"] / "run.json").read_text())["data"]["table_rows"]
    table = tmp_path / "r1_score/1/model.onnx/table.bin"
    assert table.stat().st_size == rows * 17 * 4
    table.write_bytes(bytes(rows * 17 * 4))
    with pytest.raises(rankline.RanklineError, match=r"table\.bin is damaged"):
        rankline.load(tmp_path)


def test_a_repository_holds_one_kind_of_model(click_runs, retail_run, tmp_path):
    rankline.export(click_runs["dlrm"], tmp_path, name="ads")
    assert rankline.export(click_runs["dlrm-dynamic"], tmp_path) == 2
    assert (tmp_path / "ads_score/2").is_dir() and (tmp_path / "ads_r2_score").is_dir()
    with pytest.raises(rankline.RanklineError, match="holds a click model"):
        rankline.export(retail_run, tmp_path)


def test_predict_takes_reading_options_and_a_name(click_runs, offline, command, tmp_path):
    rankline.export(click_runs["dlrm"], tmp_path / "repository")
    row = {"site": "Юг", "advert": "a1", "visitor": "u1", "tags": "a", "price": "3", "score": "9"}
    (tmp_path / "in.txt").write_text(f"{'~'.join(row)}\n{'~'.join(row.values())}\n", "cp1251")
    predict = "predict", tmp_path / "in.txt", "--repository", tmp_path / "repository"
    options = "--out", tmp_path / "out.parquet", "--delimiter", "~", "--encoding", "cp1251"
    assert "--score-column" in command(*predict, *options).stderr
    assert command(*predict, *options, "--score-column", "chance").returncode == 0
    (found,) = pl.read_parquet(tmp_path / "out.parquet").to_dicts()
    chance = found.pop("chance")
    assert found == row and row.pop("score")
    assert chance == pytest.approx(offline(click_runs["dlrm"], [row])[0], abs=1e-5)
