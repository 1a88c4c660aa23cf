"""Compile every kernel for an A100 and an H100, with no GPU, and print what each needs as JSON.

The public functions run on CPU tensors while launches are turned into compilations, so each kernel
is specialised exactly as in use. By default this takes each kernel's first tile at a usual size in
bfloat16. `--all` takes every tile, every dtype and the widest sizes, and takes minutes.
"""

import argparse
import json
import sys
from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import rankline_kernels as kernels
from rankline_kernels.gpu import launch

# The most that one block may ask for (CUDA C++ Programming Guide, compute capabilities).
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


def vectors(dtype, *shapes):
    return [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def attention(dtype, size):
    ids = torch.tensor([0, 4])
    inputs = vectors(dtype, *[(4, 2, size)] * 3)
    extras = {"times": torch.arange(4), "num_targets": ids[1:].clone()}
    biases = vectors(torch.float32, 4, kernels.TIME_BUCKETS)
    return kernels.jagged_hstu_attention(*inputs, ids, 4, *biases, 1.0, **extras)


def loss(dtype, size):
    ids, inputs = torch.arange(4), vectors(dtype, (4, size), (4, size))
    sampled = kernels.softmax_loss(*inputs, ids, 0.1, ids, torch.zeros(4))
    return sampled + kernels.softmax_loss(*inputs, ids, 0.1, excluded=ids.repeat(2, 1))


def norm(dtype, size):
    return kernels.norm_gate_dropout(*vectors(dtype, (4, size), (4, size)), 0.1, True)


def embedding(dtype, size):
    tables, ids = vectors(dtype, (4, size), (4, size)), torch.arange(2)
    optimizer = kernels.RowwiseAdagrad(tables, 0.1)
    return kernels.embedding_bag(tables, ids, torch.arange(3), mode="mean", optimizer=optimizer)


def dense_embedding(dtype, size):
    return kernels.embedding_bag(vectors(dtype, (4, size)), torch.tensor([[0]]))


def interaction(dtype, size):
    return kernels.dot_interaction(*vectors(dtype, (2, size // 4, size)))


# The usual size comes first. The others are the largest for each choice of tiles.
SIZES = {
    attention: (64, 128, 256),
    loss: (128, 256, 1024),
    norm: (256, 1 << 15),
    embedding: (128, 1024),
    dense_embedding: (16,),
    interaction: (128, 512),
}


def compile_instead_of_launching(architecture, compiled):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def build(kernel, *args, warmup, **kwargs):
        compiled.append(RUN(kernel, *args, warmup=True, **kwargs))

    triton.JITFunction.run = build


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    everything = parser.parse_args().all
    launch.INTERPRETED = True  # Lets CPU tensors through. The kernels keep their own setting.
    dtypes = (torch.bfloat16, torch.float16, torch.float32) if everything else (torch.bfloat16,)
    cases = [
        (operation, dtype, size)
        for (operation, sizes), dtype in product(SIZES.items(), dtypes)
        for size in (sizes if everything else sizes[:1])
    ]
    if not everything:
        cases += [(attention, torch.float32, 256), (loss, torch.float32, 128)]

    needs = defaultdict(dict)
    for architecture, tile in product(SHARED_MEMORY, range(3 if everything else 1)):
        launch.candidates = lambda tiles, tile=tile: (tiles[tile % len(tiles)],)
        compiled = []
        compile_instead_of_launching(architecture, compiled)
        with kernels.force_implementation("triton"):
            for operation, dtype, size in cases:
                operation(dtype, size).sum().backward()
        for kernel in compiled:
            assert kernel.asm["cubin"] and f"sm_{architecture}" in kernel.asm["ptx"]
            most = needs[architecture].get(kernel.name, 0)
            needs[architecture][kernel.name] = max(most, kernel.metadata.shared)
    print(json.dumps(needs, indent=1))
    if any(max(needs[chip].values()) > limit for chip, limit in SHARED_MEMORY.items()):
        sys.exit(f"A kernel needs more shared memory than there is: {SHARED_MEMORY}")


RUN = triton.JITFunction.run
if __name__ == "__main__":
    main()
