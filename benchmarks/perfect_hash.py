"""`/v1/score` on dynamic tables, with their perfect hash and with NumPy's binary search.

python -m benchmarks.perfect_hash
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import polars as pl

import rankline
from rankline_client.bench import HttpTarget, Method, answers, sweep
from rankline_contract.manifest.release import Release

from . import click_data
from .servers import HEADERS, rankline_server

ROUNDS = 9
_METHOD = Method(warmup_ms=100, measurement_interval_ms=300, max_trials=3)
# The gateway imports this as it starts. Rows are put in the order of their keys, as they would be
# stored, so that the search costs no extra step.
_BINARY_SEARCH = """\
from rankline_contract import served_tables
from rankline_contract.served_tables.layers import Layer

opened = Layer._map

def sort(self, *arguments):
    opened(self, *arguments)
    order = self.keys.argsort()
    for name in ("keys", "earned", "first_order", "_starts", "_ends"):
        setattr(self, name, getattr(self, name)[order])

Layer._map, Layer.place = sort, lambda self, keys: self.keys[:-1].searchsorted(keys)
served_tables.scramble = lambda keys: keys
"""


def compare(folder: Path, rows: int) -> None:
    log, repository = folder / "log.tsv", folder / "repository"
    click_data.write_tsv(log, rows, most=10_000_000)
    settings = {"epochs": 1, "tables.sparse_base_threshold": 0}
    run = rankline.train(log, folder / "run", recipe="dlrm-dynamic", settings=settings, quiet=True)
    rankline.export(run, repository, quiet=True)
    scorer = Release.live(repository).scorer
    print(f"{len(scorer.tables):,} rows in the tables")
    sample = pl.read_csv(log, separator="\t", has_header=False, n_rows=51_200, infer_schema=False)
    cells = [dict(zip(scorer.schema.columns, row[1:], strict=True)) for row in sample.iter_rows()]
    (folder / "sitecustomize.py").write_text(_BINARY_SEARCH)
    with ExitStack() as stack:
        servers = [stack.enter_context(rankline_server(repository, "local"))]
        with mock.patch.dict(os.environ, PYTHONPATH=str(folder)):
            servers.append(stack.enter_context(rankline_server(repository, "local")))
        for size in (1, 256):
            bodies = [{"rows": cells[start : start + size]} for start in range(0, len(cells), 256)]
            targets = [HttpTarget(f"{s.url}/v1/score", bodies, headers=HEADERS) for s in servers]
            expected, ratios = answers(targets[0]), []
            for _ in range(ROUNDS):
                ours, plain = (
                    sweep(target, concurrency=[8], method=_METHOD, expected=expected)[0]
                    for target in targets
                )
                assert not (ours.errors or plain.errors or plain.wrong)
                ratios.append(ours.throughput / plain.throughput)
            print(
                f"{size} rows a request: the perfect hash serves {statistics.median(ratios):.2f} "
                f"times as many ({min(ratios):.2f} to {max(ratios):.2f})"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the click log")
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), parser.parse_args().rows)


if __name__ == "__main__":
    main()
