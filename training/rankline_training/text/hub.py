"""Finds a Hugging Face model by name or folder, and loads it with no remote code and no pickle."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rankline_contract.base.files import checksum, read_json, sync
from rankline_contract.errors import ConfigError, RanklineError

CONFIG_FILE, MODULES_FILE, WEIGHTS = "config.json", "modules.json", ".safetensors"
_SUFFIXES = (".json", ".txt", ".model", WEIGHTS)
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*"]
# AutoModel would add a decoder, which a sentence encoder's files do not have.
_ENCODER_ALONE = ("t5", "mt5", "umt5")


def library(name: str = "transformers") -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise ConfigError(
            f"Text models need {name}. Install it with: pip install 'rankline[text]'"
        ) from None


@contextmanager
def explaining(problem: str, advice: str) -> Iterator[None]:
    """Keep the library quiet, and turn its failures, which share no base class, into ours."""
    logging = library().utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except RanklineError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise ConfigError(f"{problem} ({cause}). {advice}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None, weights: bool = True) -> ModelFiles:
        """A folder if there is one of that name, or else a download from the hub."""
        library()
        folder = Path(name).expanduser()
        if folder.is_dir():
            files = cls(name, folder)
            if revision not in (None, revision and files.revision):
                raise ConfigError(f"{name} does not hold revision {revision}. Set revision=null.")
            return files
        if folder.exists() or name.startswith((".", "/", "~")):
            raise ConfigError(f"{name} is not a folder. Give a model's folder or its hub name.")
        from huggingface_hub import snapshot_download

        wanted = [f"*{suffix}" for suffix in _SUFFIXES] if weights else [CONFIG_FILE]
        with explaining(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub",
            "Check the name and the connection, or download the model and give its folder.",
        ):
            found = snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES
            )
        return cls(name, Path(found), Path(found).name)

    @cached_property
    def modules(self) -> list[tuple[str, Path]]:
        """The kind and folder of each step of a sentence-transformers model, or of a plain one."""
        if not (self.folder / MODULES_FILE).exists():
            return [("Transformer", self.folder)]
        with explaining(f"The {MODULES_FILE} of {self.name} is damaged", "Fetch the model again."):
            listed = read_json(self.folder / MODULES_FILE)
            modules = [(entry["type"].split(".")[-1], Path(entry["path"])) for entry in listed]
        if any(path.is_absolute() or ".." in path.parts for _, path in modules):
            raise ConfigError(f"The {MODULES_FILE} of {self.name} points outside its folder.")
        if not modules or modules[0][0] != "Transformer":
            raise ConfigError(f"{self.name} does not begin with a Transformer. Choose another.")
        return [(kind, self.folder / path) for kind, path in modules]

    @property
    def root(self) -> Path:
        """The folder of the Transformer itself."""
        return self.modules[0][1]

    @cached_property
    def paths(self) -> list[Path]:
        folders = {self.folder, *(folder for _, folder in self.modules if folder.is_dir())}
        found = (path for folder in folders for path in folder.iterdir())
        return sorted(path for path in found if path.suffix in _SUFFIXES and path.is_file())

    @cached_property
    def digest(self) -> str:
        """Of the files' content, so that a folder that was trained further is another model."""
        sums = [(path.relative_to(self.folder).as_posix(), checksum(path)) for path in self.paths]
        return hashlib.sha256(json.dumps(sums).encode()).hexdigest()

    @property
    def revision(self) -> str:
        return self.commit or f"sha256:{self.digest}"

    def config(self) -> dict[str, Any]:
        if not (self.root / CONFIG_FILE).is_file():
            raise ConfigError(f"{self.name} has no {CONFIG_FILE}, so is not a Hugging Face model.")
        content = read_json(self.root / CONFIG_FILE)
        kind = content.get("model_type") if isinstance(content, dict) else None
        if not isinstance(kind, str) or kind not in library().CONFIG_MAPPING:
            raise ConfigError(
                f"{self.name} is of type {kind!r}, which transformers does not have, and Rankline "
                "never runs a model's own code. Upgrade transformers, or choose another model."
            )
        return content

    def load(self, config: dict[str, Any] | None = None) -> Any:
        """The model without a task's head, in float32."""
        transformers, config = library(), config or self.config()
        alone = config["model_type"] in _ENCODER_ALONE
        loader = transformers.AutoModelForTextEncoding if alone else transformers.AutoModel
        return without_pooler(self.load_with(loader, config, torch.float32))

    def load_with(self, loader: Any, config: dict[str, Any], dtype: torch.dtype) -> Any:
        with explaining(f"{self.name} cannot be loaded", "Check its files and settings."):
            self._refuse_pickles()
            model, report = loader.from_pretrained(
                self.root,
                config=build_config(config),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                output_loading_info=True,
            )
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise ConfigError(
                f"{self.name} lacks {len(missing)} of the weights that its config calls for, such "
                f"as {missing[0]}. Check its files and settings."
            )
        return model

    def tokenizer(self) -> Any:
        with explaining(f"The tokenizer of {self.name} cannot be loaded", "Check its files."):
            tokenizer = library().AutoTokenizer.from_pretrained(
                self.root, trust_remote_code=False, local_files_only=True
            )
        # With no vocabulary file, the library makes a tokenizer to which every word is unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError(f"{self.name} has no tokenizer. Save one beside the model.")
        return tokenizer

    def copy_to(
        self, folder: Path, write_weights: Callable[[Path], None] | None = None
    ) -> list[Path]:
        """Write a folder that loads as this one does, and return its files."""
        shutil.rmtree(folder, ignore_errors=True)
        for path in self.paths:
            if not (write_weights and path.parent == self.root and WEIGHTS in path.name):
                copy = folder / path.relative_to(self.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
        if write_weights:
            with explaining(f"{self.name} cannot be written to {folder}", "Check the disk."):
                write_weights(folder / self.root.relative_to(self.folder))
        written = sorted(folder.rglob("*"))
        for path in written:
            sync(path)
        return [path for path in written if path.is_file()]

    def _refuse_pickles(self) -> None:
        index, names = self.root / f"model{WEIGHTS}.index.json", [f"model{WEIGHTS}"]
        if index.exists():
            names = list(read_json(index)["weight_map"].values())
        if not all(name.endswith(WEIGHTS) and (self.root / name).is_file() for name in names):
            raise ConfigError(
                f"{self.name} has no safetensors weights, and Rankline never loads a pickle. "
                "Choose another model, or save this one again with save_pretrained."
            )


def build_config(content: dict[str, Any]) -> Any:
    """Leaves out the keys by which a config names code or other weights to load."""
    refused = ("_", "auto_map", "attn_implementation", "experts_implementation", "transformers_")
    kept = {key: value for key, value in content.items() if not key.startswith(refused)}
    return library().AutoConfig.for_model(**kept)


def without_pooler(model: Any) -> Any:
    """BERT's pooler serves classification. It would be the one part that gets no gradient."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return model
