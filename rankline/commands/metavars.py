"""Makes `--help` name each option's value, where Typer would show its Python type."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from typer.core import TyperGroup


def every_command(command: Any, path: str = "rankline") -> Iterator[tuple[str, Any]]:
    """Each command and group, after the words that call it."""
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from every_command(inner, f"{path} {name}")


def name_value(parameter: Any) -> None:
    """Unless it has a metavar, `--time-zone` takes a ZONE."""
    if parameter.param_type_name == "argument":
        parameter.metavar = parameter.metavar or parameter.name.upper()
        # Typer has no setting for the column beside an argument's name.
        parameter.display_type_rich = lambda ctx: None
    elif parameter.is_flag:
        parameter.metavar = ""
    elif parameter.metavar is None:
        parameter.metavar = max(parameter.opts, key=len).rpartition("-")[2].upper()


class WithMetavars(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for _, command in every_command(self):
            for parameter in command.get_params(ctx):
                name_value(parameter)
        return super().parse_args(ctx, args)
