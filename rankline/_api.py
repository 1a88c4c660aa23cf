"""The functions of the Python API. Each imports only what it needs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankline_training.reading import Columns, Source

    from ._recommender import Recommender


def train(
    data: Source,
    out: str | Path,
    *,
    items: Source | None = None,
    users: Source | None = None,
    recipe: str | Path = "default",
    settings: Mapping[str, Any] | None = None,
    columns: Columns | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Path:
    """Train on an event log and return `out`, the folder of the run.

    `data`, `items` and `users` are paths, or pandas or Polars DataFrames. `settings` changes the
    recipe by dotted key, as `--set` does: `{"retrieval.epochs": 5}`.
    """
    from rankline_training.recipe import load_recipe

    chosen = load_recipe(recipe, settings)

    from rankline_training import training
    from rankline_training.progress import Progress

    return training.train(
        data,
        Path(out),
        chosen,
        items=items,
        users=users,
        columns=columns,
        resume=resume,
        progress=Progress(quiet),
    ).folder


def evaluate(run: str | Path) -> dict[str, Any]:
    """A run's test report, as `rankline evaluate --json` prints it."""
    from rankline_training.run_record import read_record

    return read_record(Path(run))["evaluation"]


def export(
    run: str | Path,
    repository: str | Path,
    *,
    format: str = "onnx",
    name: str | None = None,
    promote: bool = True,
    instances: int = 1,
    threads: int = 1,
) -> int:
    """Publish a run as the repository's next release, and return the release's number.

    Triton runs `instances` copies of each tensor model, each on `threads` threads.
    """
    from rankline_training.export import publish
    from rankline_training.export.options import ExportOptions

    options = ExportOptions(format, instances, threads)
    return publish.export(Path(run), Path(repository), options, name=name, promote=promote)


def load(repository: str | Path) -> Recommender:
    """Open the live release in this process."""
    from ._recommender import Recommender

    return Recommender(repository)
