"""Runs exported models on a CPU or a GPU, for the local engine and for the Triton backends."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from rankline_contract.base.arrays import Arrays
from rankline_contract.errors import ServingError, StorageError
from rankline_contract.manifest.release import Release

from ..common.devices import CPU, CUDA

Session = Callable[[Arrays], Arrays]

_ONLY_FATAL_LOGS = 4
# TF32 would move a score by more than a thousandth.
_PROVIDERS: dict[str, tuple[str, dict[str, str]]] = {
    CPU: ("CPUExecutionProvider", {}),
    CUDA: ("CUDAExecutionProvider", {"use_tf32": "0"}),
}
_NO_CUDA_PROVIDER = (
    "ONNX Runtime cannot use a GPU here. Install 'onnxruntime-gpu[cuda,cudnn]' in place of "
    "onnxruntime, or export with --format torchscript."
)


def import_runtime(model_format: str) -> Any:
    """The library that runs models of this format."""
    if model_format == "onnx":
        return import_module("onnxruntime")
    # OpenMP reads this once, as torch is imported. Its default is to spin between calls.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        return import_module("torch")
    except ImportError as error:
        raise ServingError(
            "The local engine needs torch for a TorchScript release. Install torch, or export "
            "with --format onnx."
        ) from error


def open_onnx(path: Path, threads: int, device: str = CPU) -> Session:
    """Open an ONNX file. With `threads` 0 it uses every core."""
    graph = load_onnx(path, threads, device)
    return onnx_session(graph, [output.name for output in graph.get_outputs()])


def small_models(
    release: Release, stages: Iterable[str], most_bytes: int, device: str = CPU
) -> dict[str, Session]:
    """Those of the stages that are ONNX, and no larger with their external weights."""
    if release.manifest.model_format != "onnx":
        return {}
    paths = {stage: release.model_file(stage) for stage in stages}
    return {
        stage: open_onnx(path, 1, device)
        for stage, path in paths.items()
        if sum(file.stat().st_size for file in path.parent.iterdir()) <= most_bytes
    }


def open_torchscript(
    path: Path,
    input_names: Sequence[str],
    output_names: Sequence[str],
    threads: int,
    device: str = CPU,
) -> Session:
    """Open a TorchScript file, naming its arguments and results in order.

    PyTorch has one thread count for the whole process; 0 leaves it as it is.
    """
    module = load_torchscript(path, threads, device)
    arguments, results = torchscript_signature(module)
    if (len(arguments), len(results)) != (len(input_names), len(output_names)):
        raise StorageError(
            f"{path} takes {len(arguments)} inputs and returns {len(results)} outputs, but should "
            f"take {list(input_names)} and return {list(output_names)}."
        )
    return torchscript_session(module, input_names, dict(enumerate(output_names)), device)


def load_onnx(path: Path, threads: int, device: str = CPU) -> Any:
    _require_file(path)
    onnxruntime = import_runtime("onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # A spinning pool would take the cores that the gateway and Triton need between calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Every error is raised as well.
    options.log_severity_level = _ONLY_FATAL_LOGS
    provider, settings = _PROVIDERS[device]
    if provider not in onnxruntime.get_available_providers():
        raise ServingError(_NO_CUDA_PROVIDER)
    if device != CPU:
        # It finds CUDA's libraries in their pip packages.
        onnxruntime.preload_dlls()
    try:
        graph = onnxruntime.InferenceSession(str(path), options, [provider], [settings])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise StorageError(f"{path} is not a usable ONNX model: {error}") from error
    # Where CUDA's libraries do not load, ONNX Runtime goes on with the CPU.
    if provider not in graph.get_providers():
        raise ServingError(_NO_CUDA_PROVIDER)
    graph.disable_fallback()
    return graph


def onnx_session(graph: Any, output_names: Sequence[str]) -> Session:
    run, names = graph.run, list(output_names)

    def call(inputs: Arrays) -> Arrays:
        return dict(zip(names, run(names, inputs), strict=True))

    return call


def load_torchscript(path: Path, threads: int, device: str = CPU) -> Any:
    _require_file(path)
    torch = import_runtime("torchscript")
    if device != CPU and not torch.cuda.is_available():
        raise ServingError("PyTorch cannot use a GPU here. Install one of its builds for CUDA.")
    if threads:
        torch.set_num_threads(threads)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")
            module = torch.jit.load(str(path), map_location=device)
    except (RuntimeError, ValueError, IndexError, torch.jit.Error) as error:
        raise StorageError(f"{path} is not a usable TorchScript model: {error}") from error
    if not hasattr(module, "forward"):
        raise StorageError(f"{path} has no forward method.")
    return module.eval()


def torchscript_signature(module: Any) -> tuple[dict[str, Any], list[Any]]:
    """The types of forward()'s arguments, by name, and of its results."""
    schema = module.forward.schema
    returned = schema.returns[0].type
    arguments = {argument.name: argument.type for argument in schema.arguments[1:]}
    return arguments, returned.elements() if returned.kind() == "TupleType" else [returned]


def torchscript_session(
    module: Any,
    input_names: Sequence[str],
    outputs: dict[int, str],
    device: str = CPU,
    *,
    optimize: bool = True,
) -> Session:
    """`outputs` names the wanted results by their position."""
    import torch

    forward, from_numpy, inference_mode = module.forward, torch.from_numpy, torch.inference_mode

    def call(inputs: Arrays) -> Arrays:
        arrays = [inputs[name] for name in input_names]
        # torch has no read-only tensors.
        tensors = [from_numpy(array if array.flags.writeable else array.copy()) for array in arrays]
        with inference_mode():
            results = forward(*(tensor.to(device, non_blocking=True) for tensor in tensors))
        if not isinstance(results, tuple):
            results = (results,)
        return {name: results[place].detach().cpu().numpy() for place, name in outputs.items()}

    def call_unoptimized(inputs: Arrays) -> Arrays:
        with torch.jit.optimized_execution(False):
            return call(inputs)

    # On a GPU the optimiser would compile anew for each shape, and stall requests.
    return call if optimize and device == CPU else call_unoptimized


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise StorageError(f"{path} is missing.")
