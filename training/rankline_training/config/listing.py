"""Describes a recipe's settings, for `rankline settings` and the manual.

A setting's meaning is the docstring under its field. Pydantic's `use_attribute_docstrings` would
read those at every import, and lose one wherever a subclass changes only a default.
"""

from __future__ import annotations

import ast
import inspect
import json
import textwrap
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_args, get_origin

from .base import Section

AUTOMATIC = "automatic"
# A docstring gives the rule for a value of None after this word.
_RULE = "Automatic:"
# A limit from here up only guards against overflow.
_NO_REAL_LIMIT = 10**18
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}
_SIZES = {"maxItems": "entries", "maxProperties": "entries", "maxLength": "characters"}
_TYPES = {"boolean": "true or false", "string": "text", "array": "list"}


@dataclass(frozen=True)
class Setting:
    key: str
    default: str
    allowed: str
    meaning: str


def settings_of(section: Section, prefix: str = "") -> Iterator[Setting]:
    """Every dotted key, with the value that it has in `section`."""
    kind = type(section)
    schemas = kind.model_json_schema(by_alias=False)["properties"]
    meanings = ChainMap(*(_docstrings(base) for base in kind.__mro__ if issubclass(base, Section)))
    for name, field in kind.model_fields.items():
        key, value = prefix + name, getattr(section, name)
        meaning = field.description or meanings.get(name, "")
        entry = get_args(field.annotation)[1] if get_origin(field.annotation) is dict else None
        if isinstance(value, Section):
            if meaning:
                yield Setting(key, "{}", in_words(schemas[name]), meaning)
            yield from settings_of(value, f"{key}.")
        elif isinstance(entry, type) and issubclass(entry, Section):
            for own, part in (value | {"NAME": entry()}).items():
                yield from settings_of(part, f"{key}.{own}.")
        else:
            plain = section.model_dump(mode="json", include={name})[name]
            default = AUTOMATIC if value is None and _RULE in meaning else as_yaml(plain)
            yield Setting(key, default, in_words(schemas[name]), meaning)


def as_yaml(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(value)


def in_words(schema: dict[str, Any]) -> str:
    """The values that a JSON schema allows, apart from null."""
    if "anyOf" in schema:
        choices = (in_words(each) for each in schema["anyOf"] if each.get("type") != "null")
        return " or ".join(dict.fromkeys(choices))
    if "enum" in schema or "const" in schema:
        return " or ".join(map(as_yaml, schema.get("enum") or [schema["const"]]))
    kind = schema.get("type", "object" if "$ref" in schema else "any value")
    words = _TYPES.get(kind, kind)
    inner = schema.get("items") or schema.get("additionalProperties")
    if inner and isinstance(inner, dict):
        each = in_words(inner)
        words += f" of [{each}]" if " " in each else f" of {each}" + "s" * (each != "text")
    limits = [
        f"{bound} {schema[key]:,.15g}"
        for key, bound in _BOUNDS.items()
        if schema.get(key, _NO_REAL_LIMIT) < _NO_REAL_LIMIT
    ]
    limits += [f"at most {schema[key]:,} {unit}" for key, unit in _SIZES.items() if key in schema]
    return ", ".join([words, *limits])


def _docstrings(kind: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (OSError, TypeError, SyntaxError):
        # A user's class may have no source, and its settings are still listed.
        return {}
    found = {}
    for pair in pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found
