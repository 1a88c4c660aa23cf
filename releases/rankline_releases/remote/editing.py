"""Promotes, rolls back, splits and prunes on a remote, without fetching its models."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankline_contract.catalogue.items import IDS_FILE
from rankline_contract.errors import RanklineError

from ..repository import Repository
from .pushing import send
from .remote import Remote
from .tracking import Tracking

_RECORDS = (".json", ".pbtxt", ".txt")


class _Outline(Repository):
    """Its large files are holes of the right size."""

    def check(self, number: int) -> None:
        """A release was checked as it was pushed, and each replica checks it again."""
        self.require(number)


@contextmanager
def editing(url: str) -> Iterator[Repository]:
    """What the block changes is committed at its end, unless another has changed the releases."""
    remote = Remote(url)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "repository")
        tracking = remote.attempt(lambda: _outline(remote, root))
        outline = _Outline.at(root)

        def commit() -> None:
            if remote.index.checksums != tracking.common:
                raise RanklineError(f"{remote.url} changed meanwhile. Look again, and repeat.")
            send(remote, outline, remote.index.erased, with_runs=False)

        try:
            yield outline
            if tracking.checksums() != tracking.common:
                remote.attempt(commit)
        except RanklineError as error:
            error.args = (str(error).replace(str(root), remote.url),)
            raise


def _outline(remote: Remote, root: Path) -> Tracking:
    remote.require_releases()
    files = remote.index.files
    records = {n: e for n, e in files.items() if n.endswith(_RECORDS) and not n.endswith(IDS_FILE)}
    remote.download(records, root)
    tracking = Tracking(root, remote.url, remote.index.checksums)
    for name, entry in files.items():
        if name not in records:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with (root / name).open("wb") as file:
                file.truncate(entry.size)
        tracking.vouch(name, entry.sha256)
    tracking.save()
    return tracking
