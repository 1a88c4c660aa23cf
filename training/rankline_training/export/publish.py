"""Builds a release beside the repository, checks it, and moves it in."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from datetime import datetime, timezone
from pathlib import Path

import rankline_contract
from rankline_contract.catalogue import ARRAYS_FILE, IDS_FILE
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.files import checksum, sync, write_json
from rankline_contract.release import MANIFEST_FILE, MODEL_FILES, REQUESTS_FILE, Manifest

from ..run import HISTORY_FILE, Run
from .artifacts import check_parity, write_artifact
from .configs import CONFIG_FILE, write_tensor_config
from .repository import Repository
from .samples import load_test_data, record_calls, sample_histories


def export(
    run_folder: Path,
    root: Path,
    *,
    model_format: str = "onnx",
    name: str | None = None,
    promote: bool = True,
    instances: int = 1,
    threads: int = 1,
) -> int:
    """Publish the next release and return its number."""
    if model_format not in MODEL_FILES:
        raise ConfigError(f"The format is {' or '.join(MODEL_FILES)}, not {model_format!r}.")
    if min(instances, threads) < 1:
        raise ConfigError("instances and threads must be at least 1.")
    run = Run.open(run_folder)
    repository = Repository.at(root, name)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot make the folder {root}: {error.strerror}.") from error
    with repository.locked(), _staging_folder(root.resolve()) as scratch:
        repository = Repository.at(root, name)
        staged = Repository(Path(scratch), repository.prefix)
        number = repository.next_number()
        manifest = _stage(run, staged, number, model_format, instances, threads)
        _move_in(staged, repository, manifest)
        if promote:
            repository.promote(number)
    return number


def _staging_folder(root: Path) -> tempfile.TemporaryDirectory[str]:
    # Triton takes every folder in the repository for a model, and a rename cannot leave a mount.
    beside = os.access(root.parent, os.W_OK) and not os.path.ismount(root)
    parent, prefix = root.parent if beside else root, f".{root.name}.staging-"
    for abandoned in parent.iterdir():
        if abandoned.name.startswith(prefix):
            shutil.rmtree(abandoned, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent)


def _stage(
    run: Run, staged: Repository, number: int, model_format: str, instances: int, threads: int
) -> Manifest:
    eager, histories = run.eager(), sample_histories(run.snapshot())
    stem, pipeline = f"{staged.prefix}r{number}", eager.pipeline
    tensor_models = {stage: f"{stem}_{stage}" for stage in eager.graphs}
    for stage, calls in record_calls(eager, histories).items():
        folder = staged.root / tensor_models[stage]
        path = folder / "1" / MODEL_FILES[model_format]
        path.parent.mkdir(parents=True)
        write_artifact(eager.graphs[stage], stage, calls[0], path)
        check_parity(stage, path, calls, pipeline.catalogue.vectors)
        write_tensor_config(folder, model_format, stage, calls[0], instances, threads)

    entry = staged.folder(number)
    shutil.copytree(
        Path(rankline_contract.__file__).parent,
        entry / rankline_contract.__name__,
        ignore=shutil.ignore_patterns("__pycache__", "py.typed"),
    )
    shutil.copyfile(Path(__file__).with_name("entry_model.py"), entry / "model.py")
    for file in (IDS_FILE, ARRAYS_FILE):
        shutil.copyfile(run.folder / file, entry / file)
    # Configs stay open to tuning by hand, and histories to erasure.
    fixed = sorted(p for p in staged.root.rglob("*") if p.is_file() and p.name != CONFIG_FILE)
    manifest = Manifest(
        number=number,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        model_format=model_format,
        entry_model=staged.entry_model,
        tensor_models=tensor_models,
        history_file=f"{stem}.history",
        settings=pipeline.settings,
        checksums={path.relative_to(staged.root).as_posix(): checksum(path) for path in fixed},
    )
    write_json(entry / MANIFEST_FILE, manifest.to_json())
    shutil.copyfile(run.folder / HISTORY_FILE, staged.root / manifest.history_file)
    requests = json.dumps(load_test_data(histories, pipeline), separators=(",", ":"))
    (staged.root / REQUESTS_FILE).write_text(requests, encoding="utf-8")
    return manifest


def _move_in(staged: Repository, repository: Repository, manifest: Manifest) -> None:
    """The entry model's folder goes last: a release exists once that does."""
    for path in staged.root.rglob("*"):
        sync(path)
    for name in (*manifest.tensor_models.values(), manifest.history_file, REQUESTS_FILE):
        (staged.root / name).replace(repository.root / name)
    entry = repository.folder(manifest.number)
    entry.parent.mkdir(exist_ok=True)
    sync(repository.root)
    staged.folder(manifest.number).replace(entry)
    sync(entry.parent)
