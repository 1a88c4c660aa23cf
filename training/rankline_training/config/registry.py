"""Finds a model's class by its name, and with it the type of its settings.

A name is a built-in model's, or `package.module:Class`. Importing runs code, and a stored run may
come from anyone, so the second kind is imported only if the user has `named` it for this command.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PrivateAttr

from rankline_contract.errors import ConfigError

from .base import Optimisation


def is_own(name: str) -> bool:
    """Whether it names a user's own class."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


@dataclass(frozen=True)
class Registry:
    setting: str
    package: str
    base: str
    built_in: dict[str, str]
    """Like `base`, each is `module:Class` within `package`, and is imported on first use."""

    def find(self, name: object, named: Collection[str] = ()) -> Any:
        if isinstance(name, str) and name in self.built_in:
            return self._ours(self.built_in[name])
        if not (isinstance(name, str) and is_own(name)):
            raise ConfigError(
                f"{self.setting} is {name!r}. Choose from {', '.join(self.built_in)}, or name a "
                "class of your own as package.module:Class."
            )
        if name not in named:
            raise ConfigError(
                f"The run has the model {name}, and Rankline imports no code that only a run "
                f"names. If you trust that code, add --set {self.setting}={name}"
            )
        found, base = self._theirs(name), self._ours(self.base)
        if not _extends(found, base):
            raise ConfigError(
                f"{self.setting} is {name}, which must be a subclass of "
                f"rankline.models.{base.__name__}."
            )
        if not _extends(found.Config, base.Config):
            raise ConfigError(f"The Config of {name} must be a subclass of {base.__name__}.Config.")
        return found

    def _ours(self, place: str) -> Any:
        module, name = place.split(":")
        return getattr(import_module(f"{self.package}.{module}"), name)

    def _theirs(self, place: str) -> Any:
        module, name = place.split(":")
        # As under `python -m`, which is how --nproc starts the ranks.
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.insert(0, here)
        invalidate_caches()
        try:
            found = import_module(module)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise ConfigError(
                    f"{self.setting} is {place}, but there is no module {error.name} in the "
                    "current folder, on PYTHONPATH or installed."
                ) from None
            cause = "".join(traceback.format_exception(error, limit=-1, chain=False)[1:]).rstrip()
            raise ConfigError(f"Importing {module} for {self.setting} failed:\n{cause}") from error
        if not hasattr(found, name):
            raise ConfigError(f"{self.setting} is {place}, but {module} has no class {name}.")
        return getattr(found, name)


def _extends(found: object, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


class ModelSettings(Optimisation):
    """The settings that all models of one kind have. A model's `Config` adds its own."""

    REGISTRY: ClassVar[Registry]

    model: str
    _model_class: Any = PrivateAttr(None)

    @classmethod
    def of(cls, content: Any, named: Collection[str] = ()) -> Any:
        """`content` as the `Config` of the model that it names."""
        if not isinstance(content, dict):
            return content
        model = cls.REGISTRY.find(content.get("model", cls.model_fields["model"].default), named)
        others = content.keys() - model.Config.model_fields.keys()
        idle = {key for key in others if cls._is_idle(key, content[key])}
        config = model.Config.model_validate({k: v for k, v in content.items() if k not in idle})
        config._model_class = model
        return config

    @classmethod
    def _is_idle(cls, key: str, value: Any) -> bool:
        """Another model's setting may be there at its default, as it is in stored recipes."""
        for name in cls.REGISTRY.built_in:
            other = cls.REGISTRY.find(name).Config
            if key in other.model_fields:
                if getattr(other(**{key: value}), key) != getattr(other(), key):
                    setting = cls.REGISTRY.setting
                    raise ConfigError(
                        f"The {key} settings need --recipe {name} ({setting}={name})."
                    )
                return True
        return False

    @classmethod
    def variants(cls, named: Collection[str]) -> Iterator[Any]:
        for name in (*cls.REGISTRY.built_in, *named):
            with suppress(ConfigError):
                yield cls.REGISTRY.find(name, named).Config

    @property
    def model_class(self) -> Any:
        return self._model_class or self.REGISTRY.find(self.model)

    def arguments(self) -> dict[str, Any]:
        """What these settings offer to the model's constructor, as JSON."""
        return self.model_dump(mode="json")

    def memory_needs(self) -> dict[str, int]:
        """The fewest bytes on any data, by the settings that decide them."""
        return {}
