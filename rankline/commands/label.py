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
    url: Annotated[
        str,
        typer.Option(
            help="The address of an OpenAI-compatible API, such as http://localhost:8000/v1."
        ),
    ],
    model: Annotated[str, typer.Option(help="The name of the language model at that API.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .parquet file to write.")],
    users: Annotated[
        int, typer.Option(min=1, help="How many users to label. Each takes two calls.", metavar="N")
    ] = 5_000,
    parallel: Annotated[
        int, typer.Option(min=1, max=64, help="How many calls to make at a time.", metavar="N")
    ] = 4,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Continue the file, after an interruption or with more --users."
        ),
    ] = False,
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
