import socket

import pytest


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
