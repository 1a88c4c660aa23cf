"""Decides whether a release that was just built goes live, and says why."""

from __future__ import annotations

from collections.abc import Callable

from rankline_contract.errors import NotPromotedError, StorageError
from rankline_contract.files import write_text
from rankline_contract.release import Release

from ..run import Run
from .findings import Finding
from .gate import compare
from .repository import Repository

VERDICT_FILE = "gate.txt"


def judge(
    repository: Repository,
    staged: Repository,
    number: int,
    run: Run | None,
    variant: str | None,
    say: Callable[[str], None],
) -> list[str]:
    """Compare the staged release with the one that it would replace, and return its clear falls."""
    log = None if run is None else run.log()
    try:
        rival = repository.release_of(variant) or repository.release_of(None)
        if rival is None:
            return []
        live = Release(repository.root, repository.entry_model, rival)
        findings = compare(live, Release(staged.root, staged.entry_model, number, check=False), log)
    except StorageError as error:
        # A new export is how a damaged release is replaced.
        say(f"There is nothing to compare the new release with. {error}")
        return []
    falls = [finding.fall for finding in findings if finding.fall]
    table = _table(Finding("", f"Release {rival}", f"Release {number}"), *findings)
    say(table)
    write_text(staged.folder(number) / VERDICT_FILE, "\n".join([table, *falls, ""]))
    return falls


def promote(repository: Repository, number: int, variant: str | None, falls: list[str]) -> None:
    by_hand = f"releases promote {number}"
    if variant is not None:
        by_hand = f"variants set {variant} --release {number}"
    if falls:
        advice = f"If that is expected, run `rankline {by_hand}`, or export with --force."
        raise NotPromotedError(number, falls, advice)
    if not repository.advance(number, variant):
        advice = f"Run `rankline {by_hand}`, or `rankline releases resume` for later exports."
        raise NotPromotedError(number, ["A rollback holds the live release."], advice)


def _table(*rows: Finding) -> str:
    width = max(len(row.name) for row in rows)
    lines = (
        f"{row.name:<{width}}  {row.live:>12}  {row.new:>12}{'  <- fell' if row.fall else ''}"
        for row in rows
    )
    return "\n".join(lines)
