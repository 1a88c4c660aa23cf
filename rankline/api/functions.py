"""The functions of the Python API. Each imports only what it needs."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankline_contract.errors import ConfigError

from .erasure import exporting_to, training_for

if TYPE_CHECKING:
    from rankline_training.reading import Columns, Source


def train(
    data: Source,
    out: str | Path,
    *,
    items: Source | None = None,
    users: Source | None = None,
    recipe: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    columns: Columns | None = None,
    resume: bool = False,
    warm_start: str | Path | None = None,
    afresh: bool = False,
    minutes: float | None = None,
    quiet: bool = False,
) -> Path:
    """Train on an event log or on labelled rows, and return `out`, the folder of the run.

    `data`, `items` and `users` are paths, or pandas or Polars DataFrames. `settings` changes the
    recipe by dotted key, as `--set` does: `{"retrieval.epochs": 5}`. `warm_start` is an earlier
    run, or a repository to continue the run of its live release. Its recipe and reading options
    apply unless others are given. With `afresh`, the models are new. `minutes` bounds the call.
    """
    started = time.monotonic()
    if minutes is not None and not minutes > 0:
        raise ConfigError(f"minutes must be above 0, not {minutes}.")

    from rankline_training.fit.budget import Budget
    from rankline_training.fit.progress import Progress
    from rankline_training.reading import Columns
    from rankline_training.runs.life_cycle import TrainingJob
    from rankline_training.train import decide

    budget = Budget() if minutes is None else Budget(started + 60 * minutes)
    job = TrainingJob(
        data, Path(out), items, users, columns or Columns(), resume, Progress(quiet), budget
    )
    earlier = None if warm_start is None else Path(warm_start)
    training, repository = decide(job, recipe, settings, earlier, afresh)
    with training_for(repository, job.out, job.progress.say):
        training()
    return job.out


def evaluate(run: str | Path) -> dict[str, Any]:
    """A run's test report, as `rankline evaluate --json` prints it."""
    from rankline_contract.manifest.release import RECOMMENDER
    from rankline_training.runs.record import read_record, served_row

    record = read_record(Path(run))
    if record.kind != RECOMMENDER:
        return record.evaluation
    return record.evaluation | {"served": served_row(record.evaluation)}


def export(
    run: str | Path,
    repository: str | Path,
    *,
    format: str = "onnx",
    name: str | None = None,
    promote: bool = True,
    instances: int | None = None,
    threads: int = 1,
    device: str = "cpu",
    index: str = "auto",
    recall: float = 0.97,
    int8: bool = False,
    base: bool = False,
    items: Source | None = None,
    users: Source | None = None,
    encoding: str | None = None,
    ranker: str | Path | None = None,
    objective: Mapping[str, Any] | None = None,
    titles: str | Path | None = None,
    title_clusters: int = 32,
    titles_per_item: int = 3,
    titled_items: int = 1_000,
    force: bool = False,
    variant: str | None = None,
    model: str | Sequence[str] = (),
    quiet: bool = False,
) -> int:
    """Publish a run as the repository's next release, and return the release's number.

    The options are those of `rankline export`. NotPromotedError says that the release is
    published, but that the live one is clearly better, or is pinned by a rollback.
    """
    from rankline_training.export import publish
    from rankline_training.export.options import ExportOptions
    from rankline_training.fit.progress import Progress

    titling = title_clusters, titles_per_item, titled_items
    options = ExportOptions(
        format, instances, threads, device, index, recall, int8, encoding, *titling
    )
    say = Progress(quiet).say
    runs = [None if folder is None else Path(folder) for folder in (titles, ranker)]
    with exporting_to(Path(repository), say):
        return publish.export(
            Path(run),
            Path(repository),
            options,
            name=name,
            promote=promote,
            base=base,
            extras=publish.Extras(items, users, runs[0], runs[1], objective),
            force=force,
            variant=variant,
            models=[model] if isinstance(model, str) else model,
            say=say,
        )


def load(repository: str | Path, store: str | None = None) -> Any:
    """Open the live release in this process, as a `Recommender` or a `ClickModel`.

    `store` is the gateway's, as for `serve`. It is read, unless it is "none".
    """
    from rankline_contract.manifest.release import CLICK, Release

    if (release := Release.live(Path(repository))).kind == CLICK:
        from .click_model import ClickModel

        return ClickModel(release, store)
    from .recommender import Recommender

    return Recommender(release, store)
