"""`rankline variants`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import ConfigError
from rankline_releases.text import table

from .report import report
from .terminal import AnyRepositoryOption, JsonOption, open_repository

if TYPE_CHECKING:
    from rankline_contract.manifest.live import Live

variants = typer.Typer(no_args_is_help=True, help="Split traffic among releases, and compare them.")
TAKEN_UP = "A server that is running follows by itself."
PINNED = (
    "A rollback pins the live release: exports are not served until `rankline releases resume`."
)
_RANDOM = "random"

NameArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="The variant's name, such as canary.")
]


@variants.command("set")
def set_variant(
    name: NameArgument,
    repository: AnyRepositoryOption,
    release: Annotated[
        str | None,
        typer.Option(
            metavar="N|live",
            help="The release that the variant serves. `live` follows the live release, which "
            "makes an A/A test.",
        ),
    ] = None,
    share: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The variant's share of the users, from 0 to 1. A new variant starts with 0.",
        ),
    ] = None,
    salt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT|random",
            help="Reassign all users to the variants, using this salt for the hash.",
        ),
    ] = None,
) -> None:
    """Add a variant, or change its release or share. What is not given stays as it is."""
    from rankline_contract.manifest.live import check_variant_name
    from rankline_releases import variants as edits

    check_variant_name(name)
    number = _release_number(release)

    def edit(live: Live) -> Live:
        if release is not None:
            live = edits.pointed(live, name, number)
        elif name not in live.variants:
            raise ConfigError(
                f"There is no variant '{name}' yet. Give it a release with --release N, or "
                "--release live for an A/A test."
            )
        if share is not None:
            live = edits.with_share(live, name, share)
        if salt is not None:
            live = edits.salted(live, edits.new_salt() if salt == _RANDOM else salt)
        return live

    with open_repository(repository) as found:
        # More users must not be sent to a damaged release, but they can always be taken off one.
        current = found.live().variants.get(name)
        if release is None and current and share is not None and share > current.share:
            checked = current.number
        else:
            checked = number
        before, after = found.change(edit, check=checked)
    typer.echo(variant_table(after))
    if before.salt not in ("", after.salt):
        typer.echo("The salt is new, so all users are reassigned.")
    if not after.variants[name].share:
        typer.echo(f"Only requests that name '{name}' reach it, until it has a --share.")
    typer.echo(TAKEN_UP if after != before else "Nothing has changed.")


@variants.command()
def remove(name: NameArgument, repository: AnyRepositoryOption) -> None:
    """Remove a variant. Its users return to the live release, and no others move."""
    from rankline_releases.variants import without

    with open_repository(repository) as found:
        _, after = found.change(lambda live: without(live, name))
    typer.echo(f"{variant_table(after)}\n{TAKEN_UP}")


@variants.command("list")
def list_variants(repository: AnyRepositoryOption, as_json: JsonOption = False) -> None:
    """Show each variant's release and share."""
    with open_repository(repository) as found:
        live = found.live()
    if as_json:
        content: dict[str, Any] = {"variants": live.listing(), "salt": live.salt, "held": live.held}
        typer.echo(json.dumps(content, indent=1))
        return
    typer.echo(variant_table(live))
    typer.echo(f"Salt: {live.salt}" if live.variants else "Add one with `rankline variants set`.")
    if live.held:
        typer.echo(PINNED)


variants.command()(report)


def variant_table(live: Live) -> str:
    rows = [("Variant", "Release", "Share")]
    for row in live.listing():
        note = " (follows live)" if row["follows_live"] and row["variant"] in live.variants else ""
        rows.append((row["variant"], row["release"] + note, f"{100 * row['share']:g}%"))
    return table(rows)


def _release_number(release: str | None) -> int | None:
    from rankline_contract.manifest.live import LIVE

    if release is None or release == LIVE:
        return None
    try:
        return int(release)
    except ValueError:
        raise ConfigError(f"--release takes a number or '{LIVE}', not {release!r}.") from None
