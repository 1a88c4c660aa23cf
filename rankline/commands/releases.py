"""`rankline releases`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import StorageError
from rankline_releases.text import table

from .remote import pull, push
from .terminal import AnyRepositoryOption, JsonOption, open_repository
from .variants import PINNED, variant_table

if TYPE_CHECKING:
    from rankline_contract.manifest.live import Live

releases = typer.Typer(no_args_is_help=True, help="List, promote, prune and publish releases.")
_TAKEN_UP = "A server that is running switches to it by itself."
_LIFTED = "The pin is lifted, so the next export can go live."


@releases.command("list")
def list_releases(repository: AnyRepositoryOption, as_json: JsonOption = False) -> None:
    """Show every release, which is live, and which the variants serve."""
    from rankline_contract.manifest.live import read_live

    with open_repository(repository) as found:
        live = read_live(found.root)
        rows: list[dict[str, Any]] = [
            {"release": str(number), "live": live is not None and number == live.number}
            | _describe(
                found.folder(number), f"{repository.rstrip('/')}/{found.entry_model}/{number}"
            )
            for number in found.numbers()
        ]
    if not rows:
        raise StorageError(f"{repository} has no releases. Publish one with `rankline export`.")
    variants, held = (live.listing(), live.held) if live else ([], False)
    if as_json:
        typer.echo(json.dumps({"releases": rows, "variants": variants, "held": held}, indent=1))
        return
    lines = [
        (row["release"], row["created"], row["format"], _contents(row), _state(row, variants))
        for row in rows
    ]
    typer.echo(table([("Release", "Created", "Format", "Stages", ""), *lines]))
    if held:
        typer.echo(PINNED)


def _describe(folder: Path, shown: str) -> dict[str, Any]:
    from rankline_contract.manifest.release import Manifest
    from rankline_releases.verdict import TEXT_FILE, was_refused

    try:
        manifest = Manifest.read(folder)
    except StorageError as error:
        return {"created": "", "format": "", "stages": [], "error": str(error)}
    stages = list(manifest.tensor_models)
    found = {"created": manifest.created, "format": manifest.model_format, "stages": stages}
    if was_refused(folder):
        found["gate"] = f"failed the gate: see {shown}/{TEXT_FILE}"
    chain = list(map(str, getattr(manifest.settings, "table_releases", ())))
    return found | ({"table_releases": chain} if chain else {})


def _contents(row: dict[str, Any]) -> str:
    stages = ", ".join(row["stages"])
    if "table_releases" not in row:
        return stages
    needed = ", ".join(row["table_releases"][:-1])
    return f"{stages} (delta on {needed})" if needed else f"{stages} (base)"


def _state(row: dict[str, Any], variants: list[dict[str, Any]]) -> str:
    uses = [
        each["variant"] + (f" {100 * each['share']:g}%" if len(variants) > 1 else "")
        for each in variants
        if each["release"] == row["release"]
    ]
    return (
        f"{', '.join(uses)} {row.get('error', '')}"
        if uses
        else row.get("error") or row.get("gate", "")
    )


@releases.command()
def promote(
    number: Annotated[int, typer.Argument(help="The release, as `releases list` shows it.")],
    repository: AnyRepositoryOption,
) -> None:
    """Make a release the live one, after checking its files. This lifts a rollback's pin."""
    with open_repository(repository) as found:
        before, after = found.promote(number), found.live()
    typer.echo(f"Release {number} is live. {_TAKEN_UP}")
    if before is not None and before.held:
        typer.echo(_LIFTED)
    if before is not None and before.variants:
        typer.echo(variant_table(after))


@releases.command()
def rollback(repository: AnyRepositoryOption) -> None:
    """Return to the release that was live before this one, and pin it against exports."""
    from rankline_contract.manifest.live import read_live

    with open_repository(repository) as found, found.locked():
        before = read_live(found.root)
        number = found.roll_back()
        after = found.live()
    typer.echo(f"Release {number} is live. {_TAKEN_UP}\n{PINNED}")
    if before is not None and before.variants:
        _tell_of_variants(before, after)


def _tell_of_variants(before: Live, after: Live) -> None:
    for name, variant in before.variants.items():
        if variant != after.variants[name]:
            typer.echo(
                f"The variant '{name}' named release {before.number} too, and now follows the live "
                "one. It keeps its users."
            )
    typer.echo(variant_table(after))


@releases.command()
def resume(repository: AnyRepositoryOption) -> None:
    """Lift a rollback's pin. What is served stays as it is until the next export."""
    with open_repository(repository) as found:
        was_pinned = found.resume()
    typer.echo(_LIFTED if was_pinned else "No release is pinned.")


@releases.command("prune")
def prune_releases(
    repository: AnyRepositoryOption,
    keep: Annotated[
        int,
        typer.Option(
            metavar="N", help="How many of the newest releases to keep in any case, at least 1."
        ),
    ] = 7,
    runs: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Also delete the runs in DIR that were warm-started from this repository and "
            "whose releases have been pruned.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be deleted, and delete nothing.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete old releases, apart from those that are served, needed, or next for a rollback."""
    from rankline_releases.pruning.releases import prune

    with open_repository(repository) as found:
        pruned = prune(found, keep, dry_run, runs)
    if as_json:
        content = {
            "kept": {str(number): reasons for number, reasons in pruned.kept.items()},
            "removed": list(map(str, pruned.removed)),
            "leftovers": list(map(str, pruned.leftovers)),
            "runs_kept": {str(run): why for run, why in pruned.runs.items() if why},
            "runs_removed": [str(run) for run, why in pruned.runs.items() if not why],
            "freed_bytes": pruned.freed_bytes,
            "dry_run": dry_run,
        }
        typer.echo(json.dumps(content, indent=1))
        return
    fate = "would be removed" if dry_run else "removed"
    fates = dict.fromkeys(pruned.removed, fate)
    fates |= {number: f"kept: {', '.join(reasons)}" for number, reasons in pruned.kept.items()}
    rows = [(f"Release {number}", fates[number]) for number in sorted(fates)]
    rows += [(path.name, f"{fate}: left by interrupted work") for path in pruned.leftovers]
    rows += [(f"Run {r.name}", f"kept: {why}" if why else fate) for r, why in pruned.runs.items()]
    typer.echo(table(rows))
    if pruned.removed or pruned.leftovers or None in pruned.runs.values():
        typer.echo(f"{'It would free' if dry_run else 'Freed'} {pruned.freed_bytes / 1e6:,.1f} MB.")
    else:
        typer.echo("There is nothing to remove.")


releases.command()(push)
releases.command()(pull)
