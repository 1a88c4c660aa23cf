"""What the promotion gate found when it compared a release with the one before."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rankline_contract.base.files import read_versioned_json, write_json, write_text
from rankline_contract.errors import StorageError

from .text import table

FORMAT_VERSION = 1
VERDICT_FILE = "verdict.json"
# The verdict as `export` printed it, and its mark on each clear fall.
TEXT_FILE, FALL_MARK = "gate.txt", "<- fell"


@dataclass(frozen=True)
class Finding:
    name: str
    live: str
    new: str
    fall: str | None = None
    """Why this stands in the way of promotion, if it does."""


@dataclass(frozen=True)
class Verdict:
    compared_with: int
    findings: list[Finding]
    faults: list[str]
    """Why parts of earlier releases were left out of the comparison."""

    @property
    def falls(self) -> list[str]:
        return [finding.fall for finding in self.findings if finding.fall]

    def write(self, folder: Path) -> str:
        """Returns the comparison as text."""
        rows = [["", f"Release {self.compared_with}", f"Release {folder.name}", ""]]
        rows += [[f.name, f.live, f.new, FALL_MARK if f.fall else ""] for f in self.findings]
        left_out = [f"Left out of the comparison: {fault}" for fault in self.faults]
        text = "\n".join([*left_out, table(rows, indent=0, right=(1, 2))])
        write_json(folder / VERDICT_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})
        write_text(folder / TEXT_FILE, "\n".join([text, *self.falls, ""]))
        return text

    @classmethod
    def read(cls, folder: Path) -> Verdict:
        content = read_versioned_json(path := folder / VERDICT_FILE, FORMAT_VERSION)
        try:
            findings = [Finding(**finding) for finding in content["findings"]]
            return cls(content["compared_with"], findings, content["faults"])
        except (KeyError, TypeError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error


def was_refused(folder: Path) -> bool:
    with suppress(StorageError):
        return bool(Verdict.read(folder).falls)
    # A release of Rankline 0.1.0 has only the text, and damage must not stop an export.
    return (text := folder / TEXT_FILE).exists() and FALL_MARK.encode() in text.read_bytes()
