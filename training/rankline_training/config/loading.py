"""Reads a recipe by name or from YAML, and explains what is wrong with one."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from rankline_contract.errors import ConfigError

from .base import Section

Loaded = TypeVar("Loaded", bound=Section)
Named = Mapping[str, dict[str, Any]]


def load(
    kind: type[Loaded], named: Named, name_or_file: str | Path, overrides: Mapping[str, Any] | None
) -> Loaded:
    """A file extends the first of the `named` recipes, unless it names another."""
    base, given = read_recipe(name_or_file, named)
    content = _merged(named[base or next(iter(named))], given)
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        content, given = _merged(content, value), _merged(given, value)
    # A named recipe may be an earlier run's, whose choice of code is not the user's.
    sections = (part for part in (given, *given.values()) if isinstance(part, dict))
    classes = [part["model"] for part in sections if "model" in part]
    try:
        return kind.of(content, classes)
    except ValidationError as error:
        known = kind.setting_names(classes)
        raise ConfigError(" ".join(_explain(found, known) for found in error.errors())) from None


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` pairs, each value as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise ConfigError(f"--set takes KEY=VALUE, such as refit=false, not {assignment!r}.")
        overrides[key.strip()] = _parse_yaml(text, f"The value of {key}")
    return overrides


def read_recipe(name_or_file: str | Path, named: Named) -> tuple[str | None, dict[str, Any]]:
    """The named recipe that this is or extends, if it says, and its own settings."""
    if name_or_file in named:
        return str(name_or_file), {}
    try:
        content = _parse_yaml(Path(name_or_file).read_bytes(), str(name_or_file))
    except OSError as error:
        raise ConfigError(
            f"{name_or_file} is neither a recipe ({', '.join(named)}) nor a readable file "
            f"({error.strerror})."
        ) from None
    if not isinstance(content, dict):
        raise ConfigError(f"{name_or_file} must hold settings by name, such as `refit: false`.")
    if "extends" not in content:
        return None, content
    base = str(content.pop("extends"))
    if base not in named:
        raise ConfigError(f"{name_or_file} extends {base!r}; choose from {', '.join(named)}.")
    return base, content


def _parse_yaml(text: str | bytes, what: str) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{what} is not valid YAML: {' '.join(str(error).split())}") from None


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _explain(problem: Any, known: list[str]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}.".removeprefix(": ")
    similar = [name for name in known if name.endswith(f".{key}")]
    similar = similar or difflib.get_close_matches(key, known, 1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`rankline settings` lists them."
    return f"{key} is not a setting. {hint}"
