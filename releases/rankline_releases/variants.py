"""Changes to the variants of a `Live`, none of which moves more users than it must."""

from __future__ import annotations

import secrets
from dataclasses import replace

from rankline_contract.errors import ConfigError
from rankline_contract.manifest.live import (
    LIVE,
    SLOTS,
    Live,
    Ranges,
    Variant,
    check_salt,
    check_variant_name,
    owners_of,
)

# Each may name a release of its own, which every worker loads and which labels its metrics.
MOST_VARIANTS = 16


def pointed(live: Live, name: str, number: int | None) -> Live:
    """A new variant starts with no traffic. The first one also makes the salt."""
    check_variant_name(name)
    if name not in live.variants and len(live.variants) >= MOST_VARIANTS:
        raise ConfigError(
            f"There are {MOST_VARIANTS} variants, which is the most. Remove one with "
            "`rankline variants remove`."
        )
    variant = replace(live.variants.get(name, Variant()), number=number)
    return replace(live, variants=live.variants | {name: variant}, salt=live.salt or new_salt())


def with_share(live: Live, name: str, share: float) -> Live:
    """A variant gains slots from `live` alone, and gives back first those that it gained last."""
    variant, wanted = _named(live, name), _slot_count(share)
    owned = [slot for start, end in variant.slots for slot in range(start, end)]
    owners = owners_of({key: each.slots for key, each in live.variants.items()})
    available = owned + [slot for slot, owner in enumerate(owners) if owner == LIVE]
    if wanted > len(available):
        raise ConfigError(
            f"The other variants leave a share of {len(available) / SLOTS:g} at most, so "
            f"'{name}' cannot have {share:g}. Lower another's share first."
        )
    resized = replace(variant, slots=_as_ranges(available[:wanted]))
    return replace(live, variants=live.variants | {name: resized})


def without(live: Live, name: str) -> Live:
    """The salt goes with the last one, so that the next experiment draws other users."""
    _named(live, name)
    others = {key: each for key, each in live.variants.items() if key != name}
    return replace(live, variants=others, salt=live.salt if others else "")


def salted(live: Live, salt: str) -> Live:
    check_salt(salt)
    return replace(live, salt=salt)


def new_salt() -> str:
    return secrets.token_hex(8)


def _named(live: Live, name: str) -> Variant:
    check_variant_name(name)
    if name not in live.variants:
        known = f"There are: {', '.join(live.variants)}." if live.variants else "There are none."
        raise ConfigError(f"There is no variant '{name}'. {known}")
    return live.variants[name]


def _slot_count(share: float) -> int:
    if not 0 <= share <= 1:
        raise ConfigError(f"A share is a fraction from 0 to 1, such as 0.05 for 5%, not {share:g}.")
    if share and not round(share * SLOTS):
        raise ConfigError(f"The smallest share is {1 / SLOTS:g}, and {share:g} is less.")
    return round(share * SLOTS)


def _as_ranges(slots: list[int]) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for slot in slots:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == slot else slot
        ranges.append((start, slot + 1))
    return tuple(ranges)
