"""Prints Rankline's dependencies for one purpose: `serving`, or `gpu-check`."""

import re
import sys
from pathlib import Path

import tomllib

LEFT_OUT = {
    "serving": {
        "fastexcel",
        "llvmlite",
        "lmdb",
        "matplotlib",
        "numba",
        "onnx",
        "tensorboardX",
        "torch",
    },
    # A GPU's machine has its own torch.
    "gpu-check": {"torch"},
}
EXTRAS = {"serving": [], "gpu-check": ["triton-server"]}

purpose = sys.argv[1]
text = (Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8")
project = tomllib.loads(text)["project"]
lines = project["dependencies"]
lines += [line for extra in EXTRAS[purpose] for line in project["optional-dependencies"][extra]]
names = [re.split(r"[^\w.-]", line)[0] for line in lines]
if stale := LEFT_OUT[purpose].difference(names):
    raise SystemExit(f"pyproject.toml no longer lists {sorted(stale)}. Update LEFT_OUT.")
kept = [line for name, line in zip(names, lines, strict=True) if name not in LEFT_OUT[purpose]]
print(*kept, sep="\n")
