"""What the overview shows: the releases' verdicts, and the traffic of all workers."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import Release
from rankline_releases.triton_config import CONFIG_FILE
from rankline_releases.verdict import TEXT_FILE, Verdict, was_refused
from rankline_server.telemetry.metrics import merged

_OWN_ROUTES = ("/console", "/v1/releases", "/v1/placements", "other")
_MOST_TEXT = 64 << 10


def history_of(live: Release) -> dict[str, Any]:
    """When it went live, and which releases the gate refused."""
    entry, since = live.repository / live.manifest.entry_model, None
    # That file is written when, and only when, another release goes live.
    with suppress(OSError):
        since = (entry / CONFIG_FILE).stat().st_mtime
    refused = [folder.name for folder in entry.glob("[0-9]*") if was_refused(folder)]
    return {"live_since": since, "refused": refused}


def verdict_of(sibling: Release, name: str) -> dict[str, Any] | None:
    """What the gate found when it compared this release with the one that was live."""
    folder = sibling.repository / sibling.manifest.entry_model / name
    with suppress(StorageError):
        return asdict(Verdict.read(folder)) | {"release": name, "refused": was_refused(folder)}
    # A release of Rankline 0.1.0 has only the text.
    with suppress(OSError), (folder / TEXT_FILE).open(encoding="utf-8", errors="replace") as file:
        return {"release": name, "refused": was_refused(folder), "text": file.read(_MOST_TEXT)}
    return None


def latest_verdict(live: Release) -> dict[str, Any] | None:
    entry = live.repository / live.manifest.entry_model
    numbers = [int(folder.name) for folder in entry.glob("*") if folder.name.isdecimal()]
    return verdict_of(live, str(max(numbers, default=live.name)))


def traffic(metrics: Path) -> dict[str, Any]:
    """Totals since the start. `seconds` counts the answers that took at most each bound."""
    routes: dict[str, Any] = defaultdict(
        lambda: {"requests": 0, "failed": 0, "refused": 0, "seconds": defaultdict(int)}
    )
    fallbacks = 0.0
    for name, labels, value, *_ in (each for family in merged(metrics) for each in family.samples):
        if name == "rankline_fallbacks_total":
            fallbacks += value
        elif labels.get("route", "other").startswith(_OWN_ROUTES):
            continue
        elif name == "rankline_request_seconds_bucket":
            routes[labels["route"]]["seconds"][labels["le"]] += value
        elif name == "rankline_requests_total":
            route, status = routes[labels["route"]], int(labels["status"])
            route["requests"] += value
            if status >= 400:
                route["failed" if status >= 500 else "refused"] += value
    return {"routes": routes, "fallbacks": fallbacks}
