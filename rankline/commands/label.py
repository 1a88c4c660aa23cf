"""`rankline label`."""

from __future__ import annotations

import os
import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rankline_contract.errors import ConfigError

from ..api.erasure import writing_table
from .terminal import RepositoryOption, stopping_on_signals, tell


def label(
    repository: RepositoryOption,
    url: Annotated[str, typer.Option(help="An OpenAI-compatible API, such as .../v1.")],
    model: Annotated[str, typer.Option(help="The teacher's name there.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet file.")],
    users: Annotated[int, typer.Option(min=1, help="How many. Each takes two calls.")] = 5_000,
    parallel: Annotated[int, typer.Option(min=1, max=64, help="Calls at a time.")] = 4,
    resume: Annotated[bool, typer.Option("--resume", help="Add to the file.")] = False,
) -> None:
    """Have a language model write personalised titles, for training hllm-creator.

    It is sent the titles of users' items, and no ids. A key is read from RANKLINE_TEACHER_KEY.
    """
    from rankline_contract.manifest.release import CLICK, Release
    from rankline_releases.copies.registry import LABELS
    from rankline_training.fit.progress import Progress
    from rankline_training.titles import labelling
    from rankline_training.titles.teacher import KEY_VARIABLE, Teacher

    # A wrong --out is refused before it is registered. It is read again under the lock.
    labelling.earlier_labels(out, resume)
    if (release := Release.live(repository)).kind == CLICK:
        raise ConfigError(f"{repository} holds a click model, which has no users' histories.")
    with (
        closing(Teacher(url, model, os.environ.get(KEY_VARIABLE))) as teacher,
        writing_table(repository, LABELS, out, tell),
        stopping_on_signals(),
    ):
        labelling.label(release, teacher, out, users, parallel, Progress())
    step = ["rankline", "train", str(out), "--recipe", "hllm-creator", "--out", "runs/titles"]
    tell(f"Next: {shlex.join(step)}")
