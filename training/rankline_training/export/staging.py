"""A release while it is being built, outside the repository."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import rankline_contract
from rankline_contract.base.arrays import Arrays
from rankline_contract.base.files import checksum, write_json, write_text
from rankline_contract.manifest.release import MANIFEST_FILE, MODEL_FILES, REQUESTS_FILE, Manifest
from rankline_releases.erasure.runs import write_private_arrays
from rankline_releases.repository import Repository
from rankline_releases.triton_config import CONFIG_FILE

from .options import ExportOptions

_ENTRY_MODEL = """\
import os
import sys

# The release's own copy of the code comes first, so Triton needs no Rankline installed.
sys.path.insert(0, os.path.dirname(__file__))
sys.dont_write_bytecode = True

from rankline_contract.entry_model import TritonPythonModel
"""


@dataclass(frozen=True)
class Staged:
    repository: Repository
    """Laid out like the real one, with this release alone."""
    number: int
    options: ExportOptions
    say: Callable[[str], None]
    base: bool = False
    """Whether dynamic tables must go out whole."""

    @property
    def stem(self) -> str:
        return f"{self.repository.prefix}r{self.number}"

    @property
    def entry(self) -> Path:
        """The entry model's folder, for whatever the pipeline reads."""
        folder = self.repository.folder(self.number)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def model_file(self, stage: str) -> Path:
        folder = self.repository.root / f"{self.stem}_{stage}" / "1"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / MODEL_FILES[self.options.model_format]

    def seal(
        self,
        settings: Any,
        requests: Any,
        history: Arrays | None = None,
        users: Arrays | None = None,
        borrowed: Mapping[str, str] | None = None,
        **facts: Any,
    ) -> Manifest:
        """Add the pipeline's code, and record the checksum of everything written so far.

        `borrowed` has the checksums of earlier releases' files that this one reads. `facts` are
        further fields of the manifest.
        """
        root = self.repository.root
        shutil.copytree(
            Path(rankline_contract.__file__).parent,
            self.entry / rankline_contract.__name__,
            ignore=shutil.ignore_patterns("__pycache__", "py.typed"),
        )
        (self.entry / "model.py").write_text(_ENTRY_MODEL)
        # Configs stay open to tuning by hand, and histories to erasure.
        fixed = sorted(p for p in root.rglob("*") if p.is_file() and p.name != CONFIG_FILE)
        own = {path.relative_to(root).as_posix(): checksum(path) for path in fixed}
        manifest = Manifest(
            number=self.number,
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            model_format=self.options.model_format,
            entry_model=self.repository.entry_model,
            tensor_models={},
            users_file=f"{self.stem}.users" if users else "",
            history_file=f"{self.stem}.history" if history else "",
            settings=settings,
            checksums={**(borrowed or {}), **own},
            kind=self.repository.kind,
            **facts,
        )
        manifest.tensor_models.update({stage: f"{self.stem}_{stage}" for stage in manifest.inputs})
        write_json(self.entry / MANIFEST_FILE, manifest.to_json())
        if users:
            write_private_arrays(root / manifest.users_file, users)
        self.write_personal(manifest, requests, history)
        return manifest

    def write_personal(self, manifest: Manifest, requests: Any, history: Arrays | None) -> None:
        """Triton reads neither file, so it may run as any user."""
        root = self.repository.root
        if history:
            write_private_arrays(root / manifest.history_file, history)
        write_text(root / REQUESTS_FILE, json.dumps(requests, separators=(",", ":")), private=True)
