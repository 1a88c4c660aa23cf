"""A model that hangs is told from one that is slow or has a long queue."""

import asyncio
from types import SimpleNamespace

import numpy as np

from rankline_server.common.background import first_of
from rankline_server.supervisor.triton import health
from rankline_server.supervisor.triton.control import Control
from rankline_server.supervisor.triton.process import TritonProcess

# Computes for the first value, in seconds, and then sleeps for the second.
MODEL = """
import time
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        values = requests[0].inputs()[0].as_numpy()
        until = time.monotonic() + float(values[0])
        while time.monotonic() < until:
            pass
        time.sleep(float(values[1]))
        return [triton.InferenceResponse([triton.Tensor("y", values)])]
"""


def request(computing, sleeping):
    return {"x": np.float32([computing, sleeping])}


def test_only_a_hang_is_a_fault(models, tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_PROBE_SECONDS", 0.05)
    monkeypatch.setattr(health, "_SAMPLE_SECONDS", 0.1)
    models.add_echo(tmp_path, source=MODEL)

    async def main():
        control = Control(triton.grpc_url)
        release = SimpleNamespace(manifest=SimpleNamespace(entry_model="echo", number=1))
        served = SimpleNamespace(release=release)
        hosting = SimpleNamespace(control=control, served=served, probes={"echo": request(0, 0)})

        async def fault_during(*requests):
            calls = asyncio.gather(*(control.try_out("echo", inputs) for inputs in requests))
            return await first_of(health.Health(triton, hosting).fault(), calls)

        # Each keeps the probe waiting for twice as long as an idle Triton may.
        assert await fault_during(request(2, 0)) == [None]
        assert await fault_during(*[request(0, 0.1)] * 20) == [None] * 20
        assert await fault_during(request(0, 600)) == "Triton does not answer for 'echo'"
        await control.close()

    triton = TritonProcess(tmp_path, ["echo"])
    triton.start()
    try:
        asyncio.run(main())
    finally:
        triton.kill()
