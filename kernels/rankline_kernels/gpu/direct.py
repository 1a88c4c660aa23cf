"""Eager calls that go around the dispatcher, which costs more than a short kernel does.

torch.compile, fake tensors and other dispatch modes still get the registered operators.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def dispatcher_needed() -> bool:
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def eager_or_registered(
    registered: Callable[..., Any],
    forward: Callable[..., Any],
    remember: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """`forward`, `remember` and `backward` are the plain functions behind `registered`."""

    def run(ctx: Any, *inputs: Any) -> Any:
        output = forward(*inputs)
        remember(ctx, inputs, output)
        return output

    passes = {
        "forward": staticmethod(run),
        "backward": staticmethod(torch.autograd.function.once_differentiable(backward)),
    }
    function: Any = type(forward.__name__, (torch.autograd.Function,), passes)
    direct = function.apply

    def call(*inputs: Any) -> Any:
        return registered(*inputs) if dispatcher_needed() else direct(*inputs)

    return call
