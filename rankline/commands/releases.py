"""`rankline releases`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from rankline_contract.errors import StorageError

from .terminal import JsonOption, RepositoryOption, table

releases = typer.Typer(no_args_is_help=True, help="List releases, and choose the live one.")
_TAKEN_UP = "A server that is running switches to it by itself."


@releases.command("list")
def list_releases(repository: RepositoryOption, as_json: JsonOption = False) -> None:
    """Show every release, and which is live."""
    from rankline_contract.release import read_live
    from rankline_training.export.repository import Repository

    found, live = Repository.at(repository), read_live(repository)
    if not found.numbers():
        raise StorageError(f"{repository} has no releases. Publish one with `rankline export`.")
    rows: list[dict[str, Any]] = [
        {"release": str(number), "live": live is not None and number == live.number}
        | _describe(found.folder(number))
        for number in found.numbers()
    ]
    if as_json:
        typer.echo(json.dumps({"releases": rows}, indent=1))
        return
    lines = [
        (row["release"], row["created"], row["format"], _contents(row), _state(row)) for row in rows
    ]
    typer.echo(table([("Release", "Created", "Format", "Stages", ""), *lines]))


def _describe(folder: Path) -> dict[str, Any]:
    from rankline_contract.release import Manifest

    try:
        manifest = Manifest.read(folder)
    except StorageError as error:
        return {"created": "", "format": "", "stages": [], "error": str(error)}
    stages = list(manifest.tensor_models)
    found = {"created": manifest.created, "format": manifest.model_format, "stages": stages}
    chain = list(map(str, getattr(manifest.settings, "table_releases", ())))
    return found | ({"table_releases": chain} if chain else {})


def _contents(row: dict[str, Any]) -> str:
    stages = ", ".join(row["stages"])
    if "table_releases" not in row:
        return stages
    needed = ", ".join(row["table_releases"][:-1])
    return f"{stages} (delta on {needed})" if needed else f"{stages} (base)"


def _state(row: dict[str, Any]) -> str:
    return f"{'live' if row['live'] else ''} {row.get('error', '')}"


@releases.command()
def promote(number: Annotated[int, typer.Argument()], repository: RepositoryOption) -> None:
    """Make a release the live one, after checking its files."""
    from rankline_training.export.repository import Repository

    Repository.at(repository).promote(number)
    typer.echo(f"Release {number} is live. {_TAKEN_UP}")


@releases.command()
def rollback(repository: RepositoryOption) -> None:
    """Return to the release that was live before this one."""
    from rankline_training.export.repository import Repository

    typer.echo(f"Release {Repository.at(repository).roll_back()} is live. {_TAKEN_UP}")
