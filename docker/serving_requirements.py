"""Prints what the gateway's image installs: Rankline's dependencies, less those of training."""

import re
from pathlib import Path

import tomllib

TRAINING_ONLY = {
    "fastexcel",
    "llvmlite",
    "lmdb",
    "matplotlib",
    "numba",
    "onnx",
    "tensorboardX",
    "torch",
}

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
by_name = {re.split(r"[^\w.-]", line)[0]: line for line in project["project"]["dependencies"]}
if stale := TRAINING_ONLY - by_name.keys():
    raise SystemExit(f"pyproject.toml no longer lists {sorted(stale)}. Update TRAINING_ONLY.")
print(*(line for name, line in by_name.items() if name not in TRAINING_ONLY), sep="\n")
