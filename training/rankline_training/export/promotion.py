"""Decides whether a release that was just built goes live, and says why."""

from __future__ import annotations

from collections.abc import Callable

from rankline_contract.errors import NotPromotedError, StorageError
from rankline_contract.files import write_text
from rankline_contract.release import GATE_FILE, GATE_MARK, Release

from ..run import Run
from .findings import Finding
from .gate import compare, compare_click_models
from .provenance import Provenance
from .repository import Repository


def judge(
    repository: Repository,
    staged: Repository,
    number: int,
    run: Run | None,
    variant: str | None,
    say: Callable[[str], None],
) -> list[str]:
    """Compare the staged release with the one that it would replace, and return its clear falls."""
    now = Provenance.read_from(staged.folder(number))
    assert now is not None
    # A click model's record is enough, and a delta cannot be opened apart from its base.
    new = None
    if run is not None:
        new = Release(staged.root, staged.entry_model, number, check=False), run.log()
    try:
        rival = repository.release_of(variant) or repository.release_of(None)
        if rival is None:
            return []
        live = Release(repository.root, repository.entry_model, rival)
        findings = compare_click_models(live, now) if new is None else compare(live, now, *new)
    except StorageError as error:
        # A new export is how a damaged release is replaced.
        say(f"There is nothing to compare the new release with. {error}")
        return []
    falls = [finding.fall for finding in findings if finding.fall]
    table = _table(Finding("", f"Release {rival}", f"Release {number}"), *findings)
    say(table)
    write_text(staged.folder(number) / GATE_FILE, "\n".join([table, *falls, ""]))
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
        f"{row.name:<{width}}  {row.live:>12}  {row.new:>12}  {GATE_MARK if row.fall else ''}"
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
