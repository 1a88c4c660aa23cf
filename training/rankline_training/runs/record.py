"""Reads run.json. Kept apart from the models, so that showing a report needs no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rankline_contract.errors import StorageError
from rankline_contract.base.files import read_versioned_json
from rankline_contract.manifest.release import RECOMMENDER
from rankline_releases.files.runs import RUN_FILE, UNFINISHED_FILE, tighten_run

FORMAT_VERSION = 2
_PARTS = ("recipe", "data", "training", "evaluation", "settings", "models", "checksums")


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RUN_FILE
    if not path.exists():
        if (folder / UNFINISHED_FILE).exists():
            raise StorageError(f"The run in {folder} is unfinished. Train it on with --resume.")
        raise StorageError(
            f"{folder} is not a run: it has no {RUN_FILE}. Make one with `rankline train`."
        )
    tighten_run(folder)
    record = read_versioned_json(path, FORMAT_VERSION)
    if absent := [part for part in _PARTS if not isinstance(record.get(part), dict)]:
        raise StorageError(f"{path} is damaged: it lacks {', '.join(absent)}.")
    # Version 1 had recommenders alone.
    return {"kind": RECOMMENDER} | record
