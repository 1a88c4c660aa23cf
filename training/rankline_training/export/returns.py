"""Notices an export that would undo the live release's withdrawals."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from rankline_contract.catalogue import IDS_FILE, Catalogue
from rankline_contract.errors import StorageError
from rankline_contract.files import read_json
from rankline_contract.release import Manifest

from ..reading.report import listed
from ..run import Run
from .repository import Repository


def warn_of_returns(run: Run, repository: Repository, say: Callable[[str], None]) -> None:
    # A live release that cannot be read is reported by the comparison with it.
    with suppress(StorageError):
        number = repository.release_of(None)
        if number is None or not Manifest.read(repository.folder(number)).withdrawn:
            return
        live, known = Catalogue.open(repository.folder(number)), read_json(run.folder / IDS_FILE)
        gone = {live.ids[item] for item in live.withdrawn.nonzero()[0].tolist()}
        if back := [item_id for item_id in known if item_id in gone]:
            say(
                f"Warning: without --items, this release can recommend {len(back):,} items that "
                f"release {number} had withdrawn: {listed(back, most=3)}. To keep them out, "
                "export with --items FILE."
            )
