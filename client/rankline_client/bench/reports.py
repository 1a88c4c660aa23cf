"""Results as a table for people, and as perf_analyzer's CSV."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from rankline_contract.manifest.release import ENTRY_MODELS

from .results import Measurement
from .target import printable

_LATENCIES = ("p50", "p90", "p95", "p99")
_TENSOR_MODEL = re.compile(r"(^|_)r[0-9]+_[a-z]+$")
_TRITON_COLUMNS = {
    "Server Queue": "queue_ms",
    "Server Compute Input": "compute_input_ms",
    "Server Compute Infer": "compute_infer_ms",
    "Server Compute Output": "compute_output_ms",
}


def level_table(result: Measurement, with_head: bool) -> Table:
    """One level's row. Levels are shown as they end, so each column has a least width."""
    latencies = {name: getattr(result, f"{name}_ms") for name in (*_LATENCIES, "max")}
    cells = {
        "Concurrency" if result.request_rate is None else "Rate/s": f"{_level(result):g}",
        "Answers/s": f"{result.throughput:,.1f}",
        **{f"{name} ms": f"{ms:,.2f}" if ms < math.inf else "-" for name, ms in latencies.items()},
        "Errors": f"{result.errors:,}",
        "Fallbacks": f"{result.fallbacks:,}",
        "Wrong": f"{result.wrong:,}",
    }
    columns = (Column(head, justify="right", min_width=max(len(head), 8)) for head in cells)
    table = Table(*columns, box=None, padding=(0, 0, 0, 1), show_header=with_head)
    table.add_row(*cells.values())
    return table


def triton_table(result: Measurement) -> Table:
    """Triton's breakdown for each model that worked."""
    table = Table.grid(padding=(0, 0, 0, 4), pad_edge=True)
    for model, times in result.triton.items():
        table.add_row(
            Text(printable(model)),
            f"queue {times.queue_ms:.2f}, input {times.compute_input_ms:.2f}, infer "
            f"{times.compute_infer_ms:.2f}, output {times.compute_output_ms:.2f} ms; "
            f"batch {times.batch_size:.1f}",
        )
    return table


def to_csv(results: Sequence[Measurement], model: str | None) -> str:
    """perf_analyzer's columns, units and order of rows, then columns of our own.

    `model` is the Triton model that was driven, or None for the gateway.
    """
    rows = [_csv_row(r, model) for r in sorted(results, key=lambda result: result.throughput)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _csv_row(result: Measurement, model: str | None) -> dict[str, object]:
    # An entry model's time includes that of the models that it calls. The gateway calls those
    # itself, so what the entry model did then was for others, such as the health probe.
    models = [
        times
        for name, times in result.triton.items()
        if (name == model if model else not _is_entry_model(name))
    ]
    server = {
        column: sum(getattr(times, field) for times in models)
        for column, field in _TRITON_COLUMNS.items()
    }
    return {
        "Concurrency" if result.request_rate is None else "Request Rate": f"{_level(result):g}",
        "Inferences/Second": round(result.throughput, 3),
        # Requests are encoded before the clock starts, and replies decoded after it stops.
        "Client Send": 0,
        "Network+Server Send/Recv": _microseconds(max(result.mean_ms - sum(server.values()), 0)),
        **{column: _microseconds(ms) for column, ms in server.items()},
        "Client Recv": 0,
        **{f"{name} latency": _microseconds(getattr(result, f"{name}_ms")) for name in _LATENCIES},
        "Avg latency": _microseconds(result.mean_ms),
        "Errors": result.errors,
        "Fallbacks": result.fallbacks,
        "Wrong": result.wrong,
    }


def _is_entry_model(name: str) -> bool:
    return name.endswith(tuple(ENTRY_MODELS.values())) and not _TENSOR_MODEL.search(name)


def _microseconds(ms: float) -> int | None:
    return round(ms * 1000) if ms < math.inf else None


def _level(result: Measurement) -> float:
    return result.request_rate or result.concurrency or 0
