"""`rankline export`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from .. import _api
from .terminal import RepositoryOption, tell


def export(
    run: Annotated[Path, typer.Argument(help="The folder that `rankline train` wrote.")],
    repository: RepositoryOption,
    model_format: Annotated[str, typer.Option("--format", help="onnx or torchscript.")] = "onnx",
    promote: Annotated[bool, typer.Option(help="Make the new release the live one.")] = True,
    name: Annotated[str | None, typer.Option(help="A prefix for the Triton models.")] = None,
    instances: Annotated[int, typer.Option(help="Copies of each tensor model in Triton.")] = 1,
    threads: Annotated[int, typer.Option(help="Threads of each copy.")] = 1,
    device: Annotated[str, typer.Option(help="Where Triton runs them: cpu or gpu.")] = "cpu",
    items: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add this file's new items, untrained.")
    ] = None,
    index: Annotated[str, typer.Option(help="Search by exact, faiss, or auto by size.")] = "auto",
    recall: Annotated[float, typer.Option(help="The recall that an index is tuned to.")] = 0.97,
    int8: Annotated[bool, typer.Option("--int8", help="Store weights as 8-bit integers.")] = False,
    base: Annotated[
        bool, typer.Option("--base", help="Publish dynamic tables whole, not as a delta.")
    ] = False,
) -> None:
    """Publish a run as the next release, once its files match the trained model."""
    number = _api.export(
        run,
        repository,
        format=model_format,
        name=name,
        promote=promote,
        instances=instances,
        threads=threads,
        device=device,
        index=index,
        recall=recall,
        int8=int8,
        base=base,
        items=items,
    )
    typer.echo(f"Published release {number}" + (", now live." if promote else ", not yet live."))
    step = "serve" if promote else f"releases promote {number}"
    tell(f"Next: rankline {step} --repository {shlex.quote(str(repository))}")
