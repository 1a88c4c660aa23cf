"""The base of every model. A run stores its arguments and weights, to build it again."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from rankline_contract.errors import ConfigError

from .checkpoint import read_tensors

ParameterGroups = list[tuple[list[nn.Parameter], float]]


class Model(nn.Module):
    Config: ClassVar[Any]
    """The type of its settings."""
    arguments: dict[str, Any]

    @classmethod
    def build(cls, offered: dict[str, Any]) -> Any:
        """The constructor gets those of the settings and the data's sizes that it names."""
        arguments = cls.taken_from(offered)
        model = cls(**arguments)
        model.arguments = arguments
        return model

    @classmethod
    def taken_from(cls, offered: dict[str, Any]) -> dict[str, Any]:
        signature = inspect.signature(cls)
        arguments = {name: offered[name] for name in signature.parameters if name in offered}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise ConfigError(
                f"The constructor of {cls.__name__} is {error}. Declare it in the class's Config, "
                f"or take one of: {', '.join(sorted(offered))}."
            ) from None
        return arguments

    def load_weights(self, path: Path) -> None:
        try:
            self.load_state_dict(read_tensors(path)[0])
        except RuntimeError as error:
            raise ConfigError(
                f"The weights in {path} do not fit {type(self).__name__}, whose code or settings "
                f"must have changed since. {' '.join(str(error).split())}"
            ) from None

    def grew_to(self, **sizes: int) -> None:
        self.arguments |= {name: size for name, size in sizes.items() if name in self.arguments}

    def parameter_groups(self) -> ParameterGroups:
        """The parameters, each group with its share of the learning rate."""
        return [(list(self.parameters()), 1.0)]
