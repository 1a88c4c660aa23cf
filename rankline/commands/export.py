"""`rankline export`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from ..api import functions
from .terminal import RepositoryOption, json_object, tell


def _title_option(text: str, metavar: str = "N") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Personalised titles")


def export(
    run: Annotated[Path, typer.Argument(help="The folder that `rankline train` wrote.")],
    repository: RepositoryOption,
    model_format: Annotated[str, typer.Option("--format", help="onnx or torchscript.")] = "onnx",
    promote: Annotated[bool, typer.Option(help="Make it live, unless clearly worse.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Promote it even if worse.")] = False,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Promote it to this variant, not to live.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="A prefix for the Triton models.")] = None,
    instances: Annotated[
        int | None,
        typer.Option(help="Copies of each tensor model in Triton. By default `serve` chooses."),
    ] = None,
    threads: Annotated[int, typer.Option(help="Threads of each copy.")] = 1,
    device: Annotated[str, typer.Option(help="Where Triton runs them: cpu or gpu.")] = "cpu",
    items: Annotated[
        str | None, typer.Option(metavar="FILE", help="The items to recommend, new ones included.")
    ] = None,
    users: Annotated[
        str | None, typer.Option(metavar="FILE", help="A click model's user file as it is now.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of those files, if not Unicode. Detected unless given.")
    ] = None,
    ranker: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A click model, to order the candidates.")
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(metavar="JSON", help='Its labels\' default weights: {"click": 1, "like": 5}.'),
    ] = None,
    index: Annotated[str, typer.Option(help="Search by exact, faiss, or auto by size.")] = "auto",
    recall: Annotated[float, typer.Option(help="The recall that an index is tuned to.")] = 0.97,
    int8: Annotated[bool, typer.Option("--int8", help="Store weights as 8-bit integers.")] = False,
    base: Annotated[
        bool, typer.Option("--base", help="Publish dynamic tables whole, not as a delta.")
    ] = False,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:CLASS", help="Import this class of the run's. Repeatable."),
    ] = None,
    titles: Annotated[
        Path | None, _title_option("A run of hllm-creator, to write them.", metavar="RUN")
    ] = None,
    title_clusters: Annotated[int, _title_option("Groups of like users.")] = 32,
    titles_per_item: Annotated[int, _title_option("The groups that get one for an item.")] = 3,
    titled_items: Annotated[int, _title_option("The most popular items, which get them.")] = 1_000,
) -> None:
    """Publish a run as the next release, and make it live unless it is clearly worse.

    The exit code is 3 if the release is published, but is worse or the live one is pinned.
    """
    number = functions.export(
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
        users=users,
        encoding=encoding,
        ranker=ranker,
        objective=None if objective is None else json_object(objective, "--objective"),
        titles=titles,
        title_clusters=title_clusters,
        titles_per_item=titles_per_item,
        titled_items=titled_items,
        force=force,
        variant=variant,
        model=model or (),
    )
    state, step = "now live", "serve"
    if not promote:
        state, step = "not yet live", f"releases promote {number}"
    elif variant not in (None, "live"):
        state, step = f"now variant {variant}", "variants list"
    typer.echo(f"Published release {number}, {state}.")
    unless = ", unless a server is running" if step == "serve" and number > 1 else ""
    tell(f"Next{unless}: rankline {step} --repository {shlex.quote(str(repository))}")
