"""Erasure without a gateway, and what the other commands do to keep erased users out."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rankline_contract.errors import ConfigError, NotPromotedError, StorageError

if TYPE_CHECKING:
    from rankline_contract.recommender.history import Erased

Say = Callable[[str], None]
_PURGE_TRIES = 30


def erase(
    *paths: str | Path,
    users: str | Iterable[str] = (),
    repository: str | Path | None = None,
    store: str | None = None,
    tombstones: str | Path | None = None,
    forget: bool = False,
) -> list[str]:
    """Erase users from runs, dumps and logs, and return what is pending: nothing, if all is done.

    The users are `users`, those erased from `repository` and its store, and those in `tombstones`,
    an erased.json. They leave `paths`, and `repository` with its store and all files that it knows.
    """
    from rankline_contract.recommender.history import read_erased, read_erased_file
    from rankline_releases.copies.registry import Copy, register
    from rankline_releases.erasure import copies
    from rankline_releases.erasure.finding import REPOSITORY, identify
    from rankline_releases.erasure.repository import latest_erasures
    from rankline_releases.remote.erasure import clear_remotes

    ids = [users] if isinstance(users, str) else list(map(str, users))
    if isinstance(repository, str) and "://" in repository:
        return _erase_remotely(repository, paths, ids, store, tombstones)
    root = None if repository is None else Path(repository)
    _check(bool(paths), ids, root, store, tombstones is not None, forget)
    found = {at: kind for path in paths for at, kind in identify(Path(path)).items()}
    given = {} if tombstones is None else read_erased_file(Path(tombstones))
    option = store or os.environ.get("RANKLINE_STORE") or None
    # In a thread, as a notebook has an event loop of its own.
    with ThreadPoolExecutor(1) as thread:
        own, pending = thread.submit(_erase_in_store, ids, root, option).result()
    erased = latest_erasures(given, own, read_erased(root) if root else {})
    roots = [at for at, kind in found.items() if kind == REPOSITORY]
    files = {at: kind for at, kind in found.items() if kind != REPOSITORY}
    if root is not None:
        roots = list(dict.fromkeys([root.resolve(), *roots]))
        if forget:
            _forget(root)
        if os.access(root, os.W_OK):
            for at, kind in files.items():
                # What a file that came from elsewhere holds is not known.
                register(root, kind, at, cleared=None)
            files = {}
    if erased:
        pending += copies.clear_each(((Copy(kind, []), at) for at, kind in files.items()), erased)
        pending += [reason for each in roots for reason in _clear(each, erased)]
        pending += [reason for each in roots for reason in clear_remotes(each, erased)]
    return pending


def _erase_remotely(
    url: str,
    paths: Iterable[str | Path],
    ids: list[str],
    store: str | None,
    listed: str | Path | None,
) -> list[str]:
    """By way of a copy, which the erasure carries on to the remote."""
    import tempfile

    from rankline_releases.remote.pulling import follow
    from rankline_releases.remote.remote import Remote

    with tempfile.TemporaryDirectory() as scratch:
        follow(Remote(url), root := Path(scratch, "repository"))
        if not (store or os.environ.get("RANKLINE_STORE")):
            raise ConfigError("Name the replicas' store with --store, or give --store none.")
        return erase(*paths, users=ids, repository=root, store=store, tombstones=listed)


def _check(
    paths: bool, ids: list[str], root: Path | None, store: str | None, listed: bool, forget: bool
) -> None:
    from rankline_contract.manifest.release import MANIFEST_FILE

    if "" in ids:
        raise ConfigError("A user's id cannot be empty.")
    if root is not None:
        if not any(root.glob(f"*/*/{MANIFEST_FILE}")):
            raise ConfigError(f"{root} is not a model repository: it has no release.")
    elif not paths or forget:
        raise ConfigError("Give --repository, or name the runs and dumps to erase from.")
    elif store is not None:
        raise ConfigError("--store goes with --repository.")
    elif not ids and not listed:
        raise ConfigError("Say whom to erase, with --user, --repository or --tombstones.")


def _erase_in_store(
    ids: list[str], root: Path | None, option: str | None
) -> tuple[dict[int, int], list[str]]:
    """Returns the tombstones of `ids` and all of the store's, and what is pending there."""
    import asyncio

    from rankline_contract.base.times import CLOCK_SKEW_SECONDS
    from rankline_contract.recommender.history import user_digest
    from rankline_releases.erasure.repository import latest_erasures
    from rankline_server import store as stores
    from rankline_server.store.erasure import OTHER_STORE_FILE

    until = int(time.time()) + CLOCK_SKEW_SECONDS
    erased = dict.fromkeys(map(user_digest, ids), until)
    if root is None or option == stores.NO_STORE:
        return erased, []
    if option is None and ids and (root / OTHER_STORE_FILE).exists():
        return erased, ["The gateway's store is not in the repository. Name it with --store."]
    if option is None and not (root / stores.DEFAULT_FILE).exists():
        return erased, []
    # Unlike the gateway, this must not create a store whose name is mistyped.
    before = stores.open_scan(option, root).tombstones()
    store = stores.open_store(stores.prepare_store(option, root, lambda _: None), 0)
    assert store is not None

    async def work() -> list[str]:
        try:
            for user in ids:
                erased.update(await store.erase(user, until))
            for _ in range(_PURGE_TRIES):
                pending = await store.tidy()
                if not any("still" in reason for reason in pending):
                    break
            return pending
        finally:
            await store.close()

    pending = asyncio.run(work())
    return latest_erasures(before, erased), pending


def _forget(root: Path) -> None:
    from rankline_releases.copies.registry import changing_copies
    from rankline_releases.copies.survey import survey

    with changing_copies(root) as copies:
        for copy, path in survey(root, copies)[0]:
            copy.forgotten = path is None


def _clear(root: Path, erased: Erased) -> list[str]:
    from rankline_contract.recommender.history import read_erased
    from rankline_releases.erasure import copies
    from rankline_releases.erasure.repository import latest_erasures, scrub
    from rankline_releases.files.repository import tighten_repository

    tighten_repository(root)
    pending = []
    try:
        scrub(root, erased)
    except StorageError as error:
        pending.append(str(error))
    try:
        return pending + copies.clear(root, latest_erasures(erased, read_erased(root)))
    except (OSError, StorageError) as error:
        return [*pending, str(error)]


def catch_up(repository: Path, say: Say, also: Erased | None = None) -> None:
    """Apply the repository's erasures, some of which may have come while a command ran."""
    from rankline_contract.recommender.history import read_erased
    from rankline_releases.erasure.repository import latest_erasures

    if erased := latest_erasures(read_erased(repository), also or {}):
        for reason in _clear(repository, erased):
            say(f"Warning: an erasure is pending. {reason}")


@contextmanager
def exporting_to(repository: Path, say: Say) -> Iterator[None]:
    """A run that is published is cleared of the users who were erased before."""
    try:
        yield
    except NotPromotedError:
        catch_up(repository, say)
        raise
    catch_up(repository, say)


@contextmanager
def training_for(repository: Path | None, out: Path, say: Say) -> Iterator[None]:
    """A run that continues a repository is within its erasures' reach from the start."""
    from rankline_contract.base.files import write_text
    from rankline_releases.copies.registry import RUN, register
    from rankline_releases.files.runs import NIGHTLY_FILE, RUN_FILE

    # Training refuses a finished run, which is somebody else's.
    if repository is None or os.environ.get("RANK", "0") != "0" or (out / RUN_FILE).exists():
        yield
        return
    with _or_warn(repository, out, say):
        register(repository, RUN, out)
    yield
    with _or_warn(repository, out, say):
        register(repository, RUN, out, nightly=True)
        note = "Delete this file to keep the run from `rankline releases prune --runs`.\n"
        write_text(out / NIGHTLY_FILE, note)
    catch_up(repository, say)


@contextmanager
def writing_table(repository: Path, kind: str, out: Path, say: Say) -> Iterator[None]:
    """Enter it before reading what the dump or the predictions are made from."""
    from rankline_contract.base.files import flocked
    from rankline_contract.recommender.history import read_erased_file
    from rankline_releases.copies.registry import DUMP, WRITING_LOCK_FILE, register
    from rankline_releases.erasure.tables import TOMBSTONES_SUFFIX

    # An earlier file may be there until the end, so its start holds until then.
    started, registered = int(time.time()), False
    with ExitStack() as held:
        with _or_warn(repository, out, say):
            held.enter_context(flocked(repository / WRITING_LOCK_FILE, shared=True))
            register(repository, kind, out)
            registered = True
        yield
        if registered:
            register(repository, kind, out, started=started)
    if registered:
        # The store's erasures reach this copy of the repository even if no gateway serves it.
        beside = out.with_name(out.name + TOMBSTONES_SUFFIX)
        catch_up(repository, say, read_erased_file(beside) if kind == DUMP else None)


@contextmanager
def _or_warn(repository: Path, out: Path, say: Say) -> Iterator[None]:
    try:
        yield
    except (OSError, StorageError) as error:
        say(
            f"Warning: {repository} cannot record {out}, so erasures do not reach it. Name it to "
            f"`rankline erase`. {error}"
        )
