"""Writes the reference pages for commands, settings and routes from the code.

python docs/generate.py            rewrites them
python docs/generate.py --check    fails if one is stale
"""

from __future__ import annotations

import argparse
import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastapi.openapi.utils import get_openapi
from typer.main import get_command

from rankline.cli import app
from rankline.commands.metavars import every_command, name_value
from rankline_server.http.replies import Problem
from rankline_server.http.routes import placements, reading, status, writing
from rankline_training.clicks.config import CLICK_MODELS, ClickRecipe
from rankline_training.config.listing import AUTOMATIC, Setting, as_yaml, in_words, settings_of
from rankline_training.recommender.config import ENCODERS, RANKERS, Ranking, Retrieval
from rankline_training.train import NAMED_RECIPES, load_recipe

FOLDER = Path(__file__).parent / "reference"
_NOTICE = "<!-- docs/generate.py writes this page from the code. Do not edit it. -->"
_ROUTERS = reading.router, writing.router, placements.router, status.api, status.probes


class Undescribed(Exception):
    pass


def _entry(name: str, facts: Iterable[str], meaning: str | None) -> str:
    if not meaning:
        raise Undescribed(f"{name} has no description in the code.")
    known = "; ".join(filter(None, facts))
    return f"- **`{name}`**{f' ({known})' if known else ''}: {meaning}"


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "Every command also takes `--help`. A command exits with code 2 after a mistake in its "
        "options or its input. The keys of `--set` are under [settings](settings.md)."
    )
    for path, command in every_command(get_command(app)):
        shown = [p for p in command.params if not p.hidden]
        for parameter in shown:
            name_value(parameter)
        yield f"{'###' if path.count(' ') > 1 else '##'} {path}"
        yield inspect.cleandoc(command.help)
        if not hasattr(command, "commands"):
            yield f"```text\n{' '.join([path, *_usage(shown)])}\n```"
        panels: dict[str | None, list[str]] = {None: []}
        for parameter in shown:
            panels.setdefault(parameter.rich_help_panel, []).append(_option(parameter))
        for title, entries in panels.items():
            yield f"{title}:" if title else ""
            yield "\n".join(entries)


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar + "..." * (parameter.nargs != 1)
    return f"{', '.join([*parameter.opts, *parameter.secondary_opts])} {parameter.metavar}".strip()


def _usage(parameters: list[Any]) -> Iterator[str]:
    for parameter in sorted(parameters, key=lambda each: each.param_type_name):
        if parameter.required:
            yield _spelling(parameter)
        elif parameter.param_type_name == "argument":
            yield f"[{_spelling(parameter)}]"
    if any(each.param_type_name == "option" and not each.required for each in parameters):
        yield "[OPTIONS]"


def _option(parameter: Any) -> str:
    default = getattr(parameter.default, "value", parameter.default)
    if isinstance(default, bool):
        default = parameter.opts[0] if default else None
    bounds = {"at least": parameter.min, "at most": parameter.max}
    facts = [
        "required" * parameter.required,
        ", ".join(f"{word} {bound}" for word, bound in bounds.items() if bound is not None),
        "" if default in (None, "") else f"default `{default}`",
        f"or set `{parameter.envvar}`" if parameter.envvar else "",
    ]
    return _entry(_spelling(parameter), facts, parameter.help)


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Change a setting with `rankline train --set KEY=VALUE`, where the value is YAML, or in a "
        "[recipe file](../guides/training.md). `rankline settings --recipe NAME` prints the "
        "settings of one recipe. An automatic value is chosen when training starts, and the run "
        "records it in `run.json`. `KEY=null` makes such a setting automatic again. "
        "The keys under `tables` are those of "
        "[dynamic tables](tables.md)."
    )
    yield "## Recipes"
    yield "A recipe is a named set of changes to the defaults on this page."
    rows = [
        f"| `{name}` | {', '.join(_changes(content)) or 'None'} |"
        for name, content in NAMED_RECIPES.items()
    ]
    yield "\n".join(["| `--recipe` | Changes |", "|---|---|", *rows])

    common = [*settings_of(load_recipe("default"))]
    yield "## Recommenders"
    yield _settings(each for each in common if not each.key.startswith(("retrieval.", "ranker")))
    for title, base, models, prefix in (
        ("Retrieval", Retrieval, ENCODERS, "retrieval."),
        ("The ranker", Ranking, RANKERS, "ranker."),
        ("Click models", ClickRecipe, CLICK_MODELS, ""),
    ):
        shared = [*settings_of(base(), prefix)]
        yield f"## {title}"
        yield _settings([*(each for each in common if f"{each.key}." == prefix), *shared])
        for name in models.built_in:
            if own := [
                s for s in settings_of(models.find(name).Config(), prefix) if s not in shared
            ]:
                yield f"### With `{models.setting}={name}`"
                yield _settings(own)
    yield "## Title models"
    yield _settings(settings_of(load_recipe("hllm-creator")))


def _changes(content: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _changes(value, f"{prefix}{key}.")
        else:
            yield f"`{prefix}{key}={as_yaml(value)}`"


def _settings(settings: Iterable[Setting]) -> str:
    return "\n".join(
        _entry(each.key, [each.allowed, _default(each)], each.meaning) for each in settings
    )


def _default(setting: Setting) -> str:
    return (
        "automatic by default" if setting.default == AUTOMATIC else f"default `{setting.default}`"
    )


def routes_page() -> Iterator[str]:
    routes = [route for router in _ROUTERS for route in router.routes]
    schema = get_openapi(title="Rankline", version="1", routes=routes)
    policies = {
        (route.path_format, method.lower()): route.policy
        for route in routes
        if hasattr(route, "policy")
        for method in route.methods
    }
    fields = _Fields(schema["components"]["schemas"])
    yield "# HTTP routes"
    yield (
        "Requests and replies are JSON, and a request with an unknown field is refused. In a "
        "reply, a required field is always present. A running "
        "gateway has the same schema at `/openapi.json`, and a page to try it at `/docs`. "
        "[Serving](../guides/serving.md) shows how to call it."
    )
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            title = f"{method.upper()} {path}"
            yield f"## `{title}`"
            needs = _needs(policies.get((path, method)), "requestBody" in operation)
            yield " ".join([f"{operation['summary']}.", *needs])
            yield from fields.of_operation(title, operation)
    yield "## Errors"
    yield "An error has a status of 400 or above, and a body in the form of RFC 9457."
    yield from fields.of_object("errors", Problem.model_json_schema())


def _needs(policy: Any, has_body: bool) -> Iterator[str]:
    if policy and policy.kind:
        yield f"It needs a {policy.kind} release."
    if policy and policy.writes:
        yield "It needs a write key if any keys are set."
    if has_body:
        yield f"The body may have up to {policy.max_bytes:,} bytes."


class _Fields:
    """Describes each field where it first occurs, and afterwards refers to that place."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects = objects
        self._first_at: dict[str, str] = {}

    def of_operation(self, title: str, operation: dict[str, Any]) -> Iterator[str]:
        for place in ("path", "query"):
            if given := [p for p in operation.get("parameters", ()) if p["in"] == place]:
                entries = [_entry(p["name"], [], p.get("description")) for p in given]
                yield f"In the {place}:"
                yield from self._once(title, entries)
        for heading, part in (
            ("The request has:", operation.get("requestBody", {})),
            ("The reply has:", operation["responses"]["200"]),
        ):
            body = part.get("content", {}).get("application/json", {}).get("schema", {})
            for found in self._objects_in(body):
                yield heading
                yield from self.of_object(title, found)

    def of_object(self, title: str, schema: dict[str, Any]) -> Iterator[str]:
        yield from self._once(title, self._entries(schema, ""))

    def _entries(self, schema: dict[str, Any], prefix: str) -> Iterator[str]:
        for name, field in schema["properties"].items():
            default = field.get("default")
            facts = [in_words(field), "required" * (name in schema.get("required", ()))]
            facts += [f"default `{json.dumps(default)}`"] if default else []
            yield _entry(prefix + name, facts, field.get("description"))
            for inner in self._objects_in(field):
                mark = "[]" if "items" in json.dumps(field | {"description": ""}) else ""
                yield from self._entries(inner, f"{prefix}{name}{mark}.")

    def _objects_in(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "$ref" in schema:
            yield self._objects[schema["$ref"].rpartition("/")[2]]
        for inner in filter(None, [*schema.get("anyOf", ()), schema.get("items")]):
            yield from self._objects_in(inner)

    def _once(self, title: str, entries: Iterable[str]) -> Iterator[str]:
        by_place: dict[str, list[str]] = {title: []}
        for entry in entries:
            by_place.setdefault(self._first_at.setdefault(entry, title), []).append(entry)
        lines = by_place.pop(title)
        for place, earlier in by_place.items():
            names = dict.fromkeys(
                entry.split("`")[1].split(".")[0].rstrip("[]") for entry in earlier
            )
            lines.append(f"- As for `{place}`: {', '.join(f'`{name}`' for name in names)}.")
        yield "\n".join(lines)


def pages() -> dict[Path, str]:
    makers = {"commands": commands_page, "settings": settings_page, "routes": routes_page}
    return {
        FOLDER / f"{name}.md": "\n\n".join(filter(None, [_NOTICE, *make()])) + "\n"
        for name, make in makers.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the reference pages from the code.")
    parser.add_argument("--check", action="store_true", help="only fail if a page is stale")
    check = parser.parse_args(arguments).check
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        if path.exists() and path.read_text(encoding="utf-8") == text:
            continue
        if check:
            sys.exit(f"{path.name} is stale. Run `python docs/generate.py`.")
        (draft := path.with_suffix(".tmp")).write_text(text, encoding="utf-8")
        draft.replace(path)


if __name__ == "__main__":
    main()
