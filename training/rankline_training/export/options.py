"""The choices of one export."""

from __future__ import annotations

from dataclasses import dataclass

from rankline_contract.errors import ConfigError
from rankline_contract.manifest.release import MODEL_FILES

_MOST_CLUSTERS = 256


@dataclass(frozen=True)
class ExportOptions:
    model_format: str = "onnx"
    instances: int | None = None
    threads: int = 1
    device: str = "cpu"
    index: str = "auto"
    """How items are searched: `exact`, `faiss`, or `auto` to choose by the catalogue's size."""
    recall: float = 0.97
    """The share of exact search's items that an index is tuned to find."""
    int8: bool = False
    encoding: str | None = None
    """Of the item file, if it is not Unicode."""
    title_clusters: int = 32
    titles_per_item: int = 3
    titled_items: int = 1_000
    """The most popular get titles."""

    def __post_init__(self) -> None:
        if self.model_format not in MODEL_FILES:
            formats = " or ".join(MODEL_FILES)
            raise ConfigError(f"The format is {formats}, not {self.model_format!r}.")
        if self.threads < 1 or (self.instances is not None and self.instances < 1):
            raise ConfigError("instances and threads must be at least 1.")
        if self.device not in ("cpu", "gpu"):
            raise ConfigError(f"The device is cpu or gpu, not {self.device!r}.")
        if self.index not in ("auto", "exact", "faiss"):
            raise ConfigError(f"The index is auto, exact or faiss, not {self.index!r}.")
        if not 0.5 <= self.recall <= 1:
            raise ConfigError(f"recall must be between 0.5 and 1, not {self.recall}.")
        if min(self.title_clusters, self.titles_per_item, self.titled_items) < 1:
            raise ConfigError(
                "title_clusters, titles_per_item and titled_items must be at least 1."
            )
        if self.title_clusters > _MOST_CLUSTERS:
            raise ConfigError(f"title_clusters is at most {_MOST_CLUSTERS}.")
