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
    model_format: Annotated[
        str,
        typer.Option(
            "--format",
            help="The models' format: onnx or torchscript. An ONNX model must be under 2 GB, "
            "apart from a click model's table.",
        ),
    ] = "onnx",
    promote: Annotated[
        bool,
        typer.Option(help="Make the release live, unless it is clearly worse than the live one."),
    ] = True,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Promote the release even if it is worse. A rollback's pin still applies.",
        ),
    ] = False,
    variant: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Promote the release to this A/B variant, and leave the live release as it is.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="A prefix for the names of the Triton models, so that two recommenders can share "
            "a server. A repository keeps its first name.",
            metavar="PREFIX",
        ),
    ] = None,
    instances: Annotated[
        int | None,
        typer.Option(
            help="Instances of each model in Triton. By default `serve` chooses for a Triton that "
            "it starts, and any other Triton has one.",
            metavar="N",
        ),
    ] = None,
    threads: Annotated[int, typer.Option(help="Threads for each instance.", metavar="N")] = 1,
    device: Annotated[
        str, typer.Option(help="Where Triton runs the models.", metavar="cpu|gpu")
    ] = "cpu",
    items: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The catalogue as it is now. Its new items are added, and items that it lacks "
            "are withdrawn. For a click model, it replaces the item file.",
        ),
    ] = None,
    users: Annotated[
        str | None, typer.Option(metavar="FILE", help="A newer user file for a click model.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            help="The encoding of the item and user files, if they are not Unicode. It is "
            "detected unless given."
        ),
    ] = None,
    ranker: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="The run of a click model, which then orders the candidates."
        ),
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help='The default weights of that click model\'s labels, such as {"click": 1, "like": '
            "5}.",
        ),
    ] = None,
    index: Annotated[
        str,
        typer.Option(
            help="How items are searched: exactly, with a FAISS index, or as the size of the "
            "catalogue suggests.",
            metavar="exact|faiss|auto",
        ),
    ] = "auto",
    recall: Annotated[
        float,
        typer.Option(
            help="The share of exact search's results that an index is tuned to find.",
            metavar="SHARE",
        ),
    ] = 0.97,
    int8: Annotated[
        bool,
        typer.Option(
            "--int8",
            help="Store the large tables as 8-bit integers, and report the change in quality.",
        ),
    ] = False,
    base: Annotated[
        bool,
        typer.Option(
            "--base", help="Publish a click model's dynamic tables in full instead of as a delta."
        ),
    ] = False,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE:CLASS",
            help="Allow importing this class of your own, which the run names. Repeatable.",
        ),
    ] = None,
    titles: Annotated[
        Path | None,
        _title_option(
            "Write personalised titles with this run of the hllm-creator recipe.", metavar="RUN"
        ),
    ] = None,
    title_clusters: Annotated[
        int, _title_option("How many clusters of similar users to form, up to 256.")
    ] = 32,
    titles_per_item: Annotated[
        int,
        _title_option(
            "How many clusters get a written title for each item. The others see the item's own."
        ),
    ] = 3,
    titled_items: Annotated[
        int, _title_option("How many of the most popular items get written titles.")
    ] = 1_000,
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
