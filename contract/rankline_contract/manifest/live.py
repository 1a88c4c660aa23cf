"""`live.json`: which release is live, and which variants stand beside it.

A salted hash puts each user in one of `SLOTS` slots, and a variant owns ranges of them. Bare
shares would move users from one variant to another whenever any share changed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..base.files import read_versioned_json
from ..errors import ConfigError, StorageError

FORMAT_VERSION = 2
LIVE_FILE = "live.json"
LIVE = "live"
"""The variant that is the live release. It has the slots that no other owns."""
SLOTS = 10_000

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")
_SALT = re.compile(r"[!-~]{1,64}")

Ranges = tuple[tuple[int, int], ...]
"""Each is a first slot, and the one after the last."""


@dataclass(frozen=True)
class Variant:
    number: int | None = None
    """None follows the live release."""
    slots: Ranges = ()
    """In the order in which it gained them."""

    @property
    def share(self) -> float:
        return sum(end - start for start, end in self.slots) / SLOTS


@dataclass(frozen=True)
class Live:
    entry_model: str
    number: int
    earlier: list[int]
    """Releases that were live before, oldest first."""
    variants: dict[str, Variant] = field(default_factory=dict)
    salt: str = ""
    """Empty while there is no variant."""
    held: bool = False
    """Whether a rollback has pinned the release, so that exports are not served."""

    @property
    def numbers(self) -> dict[str, int]:
        """The release of each variant, `live` first."""
        named = {name: variant.number or self.number for name, variant in self.variants.items()}
        return {LIVE: self.number} | named

    @property
    def shares(self) -> dict[str, float]:
        """The share of each variant, `live` first."""
        named = {name: variant.share for name, variant in self.variants.items()}
        return {LIVE: share_left(named)} | named

    def listing(self) -> list[dict[str, Any]]:
        """The variants as the commands and the gateway show them, `live` first."""
        shares = self.shares
        return [
            {
                "variant": name,
                "release": str(number),
                "follows_live": name == LIVE or self.variants[name].number is None,
                "share": shares[name],
            }
            for name, number in self.numbers.items()
        ]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def read_live(repository: Path) -> Live | None:
    path = repository / LIVE_FILE
    if not path.exists():
        return None
    content = read_versioned_json(path, FORMAT_VERSION)
    try:
        return _parsed(content)
    except (ConfigError, ValueError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error
    except (AttributeError, KeyError, OverflowError, TypeError) as error:
        raise StorageError(f"{path} is damaged: {error!r}") from error


def check_variant_name(name: str) -> None:
    if name.lower() == LIVE:
        raise ConfigError(
            f"The name '{LIVE}' is reserved for the live release, which takes the traffic that no "
            "variant does. Choose another, such as 'canary'."
        )
    if not _NAME.fullmatch(name):
        raise ConfigError(
            "A variant's name has up to 32 letters, digits, '_' and '-', and starts with a "
            f"letter or a digit. {name!r} will not do."
        )


def check_salt(salt: str) -> None:
    if not _SALT.fullmatch(salt):
        raise ConfigError("A salt has 1 to 64 printable ASCII characters, and no spaces.")


def share_left(named: Mapping[str, float]) -> float:
    """What these shares leave to `live`."""
    return max(SLOTS - round(sum(named.values()) * SLOTS), 0) / SLOTS


def owners_of(slots: Mapping[str, Iterable[tuple[int, int]]]) -> list[str]:
    """The variant that each slot belongs to."""
    owners = [LIVE] * SLOTS
    for name, ranges in slots.items():
        for start, end in ranges:
            if not 0 <= start < end <= SLOTS or set(owners[start:end]) != {LIVE}:
                raise ValueError(f"the slots of '{name}' overlap others or are out of range.")
            owners[start:end] = [name] * (end - start)
    return owners


def _parsed(content: dict[str, Any]) -> Live:
    variants = {}
    for name, entry in content.get("variants", {}).items():
        check_variant_name(name)
        number = None if entry["number"] is None else _release_number(entry["number"])
        variants[name] = Variant(number, tuple((start, end) for start, end in entry["slots"]))
    salt, held = content.get("salt", ""), content.get("held", False)
    if variants:
        owners_of({name: variant.slots for name, variant in variants.items()})
    if variants or salt != "":
        check_salt(salt)
    if not isinstance(held, bool):
        raise ValueError("'held' is neither true nor false.")
    earlier = [int(number) for number in content["earlier"]]
    return Live(str(content["entry_model"]), int(content["number"]), earlier, variants, salt, held)


def _release_number(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r} is not a release's number.")
    return value
