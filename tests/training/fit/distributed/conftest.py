import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

_DEADLINE = 400


class Job:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def finish(self):
        code = self.process.wait(_DEADLINE)
        assert code == 0, self.log.read_text()
        return self.log.read_text()

    def wait_for(self, path):
        deadline = time.monotonic() + _DEADLINE
        while not path.exists():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)

    def outlive(self, *processes):
        """An orphan stays a zombie where nothing reaps it, as in many containers."""
        deadline = time.monotonic() + _DEADLINE
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)

    def rank(self, number):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if child.environ().get("RANK") == str(number))


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    """Runs `python -m ...` with its ranks on loopback, and leaves none of them behind."""

    @contextlib.contextmanager
    def start(*arguments):
        log = tmp_path_factory.mktemp("job") / "log"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with log.open("w") as file:
            command = [sys.executable, "-m", *map(str, arguments)]
            process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        try:
            yield Job(process, log)
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    # A rank may be ending by itself.
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
            process.wait()

    return start


@pytest.fixture(scope="session")
def torchrun():
    """The arguments that start one agent of a new job."""

    def arguments(ranks, nodes=1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"
        sizes = f"--nnodes={nodes}", f"--nproc-per-node={ranks}"
        return (
            "torch.distributed.run",
            *sizes,
            "--rdzv-backend=c10d",
            meeting,
            "--local-addr=127.0.0.1",
        )

    return arguments
