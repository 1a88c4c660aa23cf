import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankline_kernels


def test_every_kernel_compiles_for_a100_and_h100(device):
    if device != "cpu":
        pytest.skip("the other tests compile for the GPU at hand")
    # A process of its own, because Triton chooses between interpreter and compiler on import.
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    folder = Path(rankline_kernels.__file__).parent / "gpu"
    source = "".join(path.read_text() for path in folder.glob("*.py") if path.stem != "tiles")
    kernels = set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", source))
    needs = json.loads(result.stdout)
    assert set(needs["80"]) == set(needs["90"]) == kernels
