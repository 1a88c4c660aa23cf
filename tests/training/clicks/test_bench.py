import csv
import dataclasses
import io

from rankline_client.bench.reports import to_csv
from rankline_client.bench.results import Measurement, TritonTimes


def test_the_gateways_csv_counts_tensor_models_and_not_the_probed_entry_model():
    zeros = dict.fromkeys((field.name for field in dataclasses.fields(Measurement)), 0)

    def queued(model, **milliseconds):
        times = {name: TritonTimes(1, 1, ms, 0, 0, 0) for name, ms in milliseconds.items()}
        text = to_csv([Measurement(**zeros | {"triton": times})], model)
        return next(csv.DictReader(io.StringIO(text)))["Server Queue"]

    assert queued(None, ads_score=50, ads_r3_score=2) == "2000"
    assert queued(None, recommend=50, r1_retrieve=2, r1_rank=1) == "3000"
    assert queued("score", score=50, r3_score=2) == "50000"
