"""Builds a release beside the repository, checks it, and moves it in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankline_contract.base.files import sync
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.live import LIVE, check_variant_name
from rankline_contract.manifest.release import CLICK, REQUESTS_FILE, Manifest
from rankline_contract.recommender.history import read_erased
from rankline_contract.recommender.titles import TITLES_FILE
from rankline_releases.copies.survey import RANKER_PROVENANCE_FILE
from rankline_releases.erasure.runs import erase_user_rows
from rankline_releases.files.repository import EXPORT_LOCK_FILE, tighten_repository
from rankline_releases.pruning.runs import adopt_run
from rankline_releases.repository import Repository

from ..config.registry import is_own
from ..reading import Source
from ..recommender.run import Run
from ..runs.provenance import Provenance
from ..runs.record import TITLES, read_record
from ..runs.stored import StoredRun
from ..titles.run import TitleRun
from .gate import promotion
from .offer import offering
from .options import ExportOptions
from .recommender import leave_out, stage_recommender
from .staging import Staged
from .titles import stage_titles

if TYPE_CHECKING:
    from .second_stage import SecondStage


@dataclass(frozen=True)
class Extras:
    """What a release takes in besides its run."""

    items: Source | None = None
    users: Source | None = None
    titles: Path | None = None
    ranker: Path | None = None
    objective: Mapping[str, Any] | None = None


def export(
    run_folder: Path,
    root: Path,
    options: ExportOptions,
    *,
    name: str | None = None,
    promote: bool = True,
    base: bool = False,
    extras: Extras,
    force: bool = False,
    variant: str | None = None,
    models: Collection[str] = (),
    say: Callable[[str], None],
) -> int:
    """Publish the next release and return its number. `models` are classes to import."""
    if (kind := read_record(run_folder).kind) == TITLES:
        raise ConfigError(
            f"{run_folder} is a title model. Export a recommender with --titles {run_folder}."
        )
    repository = Repository.at(root, name, kind)
    variant = _checked_variant(variant, promote, repository)
    stored, stage = _open(run_folder, kind, extras, models)
    run = stored if isinstance(stored, Run) else None
    if options.model_format != "onnx" or options.int8:
        stored.require_classes("--int8" if options.int8 else f"--format {options.model_format}")
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot make the folder {root}: {error.strerror}.") from error
    with repository.locked(EXPORT_LOCK_FILE), repository.scratch() as scratch:
        repository = Repository.at(root, name, kind)
        staged = Repository(Path(scratch), repository.prefix, repository.kind)
        number = repository.next_number()
        building = Staged(staged, number, options, say, base)
        Provenance.of(run_folder, stored.record, root).write_to(building.entry)
        manifest = stage(building, repository)
        falls = promotion.judge(repository, staged, number, run, variant, say)
        with repository.locked():
            if run is not None:
                leave_out(building, manifest, read_erased(root))
            if manifest.users_file:
                erase_user_rows(staged.root / manifest.users_file, read_erased(root))
            _move_in(staged, repository, manifest)
            for folder in filter(None, (run_folder, extras.ranker)):
                adopt_run(folder, root, say)
            if promote:
                promotion.promote(repository, number, variant, [] if force else falls)
    return number


def _checked_variant(variant: str | None, promote: bool, repository: Repository) -> str | None:
    if variant is None or variant == LIVE:
        return None
    check_variant_name(variant)
    if not promote:
        raise ConfigError("Give --variant or --no-promote, not both.")
    if repository.release_of(None) is None:
        raise ConfigError(
            "A variant needs a live release beside it. First export without --variant."
        )
    return variant


def _open(
    folder: Path, kind: str, extras: Extras, models: Collection[str]
) -> tuple[StoredRun, Callable[[Staged, Repository], Manifest]]:
    """The run, and what writes its release."""
    if extras.objective is not None and extras.ranker is None:
        raise ConfigError("--objective weighs the labels of a --ranker. Give that too.")
    if kind == CLICK and (extras.titles or extras.ranker):
        raise ConfigError("--titles and --ranker go with a recommender, and this is a click model.")
    if kind != CLICK and extras.users is not None and extras.ranker is None:
        raise ConfigError("--users gives a click model its user rows, and this export has none.")
    if kind == CLICK:
        # Only click models need Numba, which is slow to import.
        from ..clicks.data.side_files import SideSources
        from ..clicks.run import ClickRun
        from .click import stage_click

        clicks = ClickRun.open(folder, models)
        return clicks, partial(stage_click, clicks, SideSources(extras.users, extras.items))
    creator = None if extras.titles is None else _open_titles(extras.titles, models)
    ranker, named = None, set(creator.named if creator else ())
    if extras.ranker is not None:
        from .second_stage import SecondStage

        ranker = SecondStage(extras.ranker, extras.objective, extras.users, models)
        named |= set(ranker.run.named)
    run = Run.open(folder, set(models) - named)
    return run, partial(_stage_recommender, run, extras.items, creator, ranker)


def _open_titles(folder: Path, models: Collection[str]) -> TitleRun:
    if (record := read_record(folder)).kind != TITLES:
        raise ConfigError(f"--titles takes a run of hllm-creator, and {folder} is a {record.kind}.")
    run = TitleRun.open(folder, {record.recipe["model"]} & {*filter(is_own, models)})
    run.require_classes("Writing titles")
    return run


def _stage_recommender(
    run: Run,
    items: Source | None,
    creator: TitleRun | None,
    ranker: SecondStage | None,
    staged: Staged,
    repository: Repository,
) -> Manifest:
    with offering(run, items, repository, staged) as offered:
        erased = read_erased(repository.root)
        if creator is not None:
            stage_titles(creator, offered, erased, staged)
        elif (repository.folder(staged.number - 1) / TITLES_FILE).exists():
            staged.say("The last release has personalised titles. Without --titles, this has none.")
        if ranker is not None:
            return stage_recommender(
                offered, staged, erased, **ranker.stage(offered, staged, repository)
            )
        if (repository.folder(staged.number - 1) / RANKER_PROVENANCE_FILE).exists():
            staged.say("The last release has a click model. Without --ranker, this has none.")
        return stage_recommender(offered, staged, erased)


def _move_in(staged: Repository, repository: Repository, manifest: Manifest) -> None:
    """A release exists once the entry model's folder does, so its parts go before that."""
    for path in staged.root.rglob("*"):
        sync(path)
    for name in (*manifest.tensor_models.values(), *manifest.personal_files):
        (staged.root / name).replace(repository.root / name)
    entry = repository.folder(manifest.number)
    entry.parent.mkdir(exist_ok=True)
    sync(repository.root)
    staged.folder(manifest.number).replace(entry)
    sync(entry.parent)
    # An erasure tells whose a sample is by a release's histories.
    (staged.root / REQUESTS_FILE).replace(repository.root / REQUESTS_FILE)
    tighten_repository(repository.root)
    sync(repository.root)
