"""Where the tensor models compute."""

from __future__ import annotations

import ctypes

from rankline_contract.errors import ConfigError

CPU, CUDA = "cpu", "cuda"


def require_gpu() -> None:
    """It asks the driver, since importing a runtime would cost the supervisor seconds."""
    try:
        found = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        found = False
    if not found:
        raise ConfigError(
            "--device cuda needs an NVIDIA GPU, and this machine shows none. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or leave the option out."
        )
