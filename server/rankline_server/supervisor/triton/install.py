"""Finds the Triton binary in the `nvidia-pytriton` wheel and lays out what it needs to run."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import rankline_contract
import rankline_server
from rankline_contract.errors import ServingError
from rankline_server.common.devices import CPU

from . import DEVICE_VARIABLE, ENTRY_BACKEND

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"
_OLDEST_GLIBC = (2, 35)
_ALTERNATIVES = "Or serve with `--engine local`, or with `--triton-url` and NVIDIA's container."
_BACKENDS = {
    "onnxruntime": ("rankline_server.supervisor.triton.backends.onnx_backend", "OnnxBackend"),
    "pytorch": ("rankline_server.supervisor.triton.backends.torch_backend", "TorchBackend"),
    ENTRY_BACKEND: ("rankline_server.supervisor.triton.backends.entry_backend", "EntryBackend"),
}
_BACKEND_MODEL = """\
import sys

sys.path += [path for path in {paths!r} if path not in sys.path]

from {module} import {name} as TritonPythonModel
"""


def is_installed() -> bool:
    """Whether the `triton-server` extra is present. `prepare` says if it cannot run."""
    return _find_server() is not None


def obstacle() -> str | None:
    """Why Triton's pip build cannot run here, if it cannot."""
    try:
        _usable_server()
        _require_numpy_1(_own_import_paths())
        _shared_python()
    except ServingError as error:
        return str(error)
    return None


def prepare(
    workspace: Path, environment: Path | None = None, device: str = CPU
) -> tuple[Path, dict[str, str]]:
    """Fill `workspace` with `backends/` and the rest; return the binary and its variables.

    Python models import from the virtual environment `environment`, by default this process's.
    The tensor backends always import from this process's.
    """
    server = _usable_server()
    own_paths = model_paths = _in_ascii(_own_import_paths(), workspace / "own-imports")
    if environment is not None:
        model_paths = _in_ascii([_site_packages(environment)], workspace / "model-imports")
    _require_numpy_1(model_paths)

    python_backend = workspace / "backends" / "python"
    # Triton refuses a library that is a link out of the backend folder.
    shutil.copytree(server / "backends" / "python", python_backend)
    _link(python_backend / _STUB, server / "python_backend_stubs" / _PYTHON / _STUB)
    _link(workspace / "libraries", server.parent.parent / "nvidia_pytriton.libs")
    for backend, (module, name) in _BACKENDS.items():
        model = _BACKEND_MODEL.format(paths=own_paths, module=module, name=name)
        _write(workspace / "backends" / backend / "model.py", model)
    interpreter = workspace / "python"
    _lay_out_interpreter(interpreter, model_paths)

    variables = {
        "OPENBLAS_NUM_THREADS": "1",
        **{key: value for key, value in os.environ.items() if not key.startswith("PYTHON")},
        "PATH": _search_path("PATH", os.defpath, interpreter / "bin"),
        "LD_LIBRARY_PATH": _search_path(
            "LD_LIBRARY_PATH", "", interpreter / "lib", workspace / "libraries"
        ),
        DEVICE_VARIABLE: device,
    }
    if device == CPU:
        # Otherwise Triton would take memory on each GPU.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return server / "bin" / "tritonserver", variables


def _find_server() -> Path | None:
    # Importing pytriton would take seconds.
    package = importlib.util.find_spec("pytriton")
    for folder in (package and package.submodule_search_locations) or ():
        if Path(folder, "tritonserver", "bin", "tritonserver").is_file():
            return Path(folder, "tritonserver").resolve()
    return None


def _usable_server() -> Path:
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        found = f"glibc {version}" if library == "glibc" else "no glibc"
        raise ServingError(
            "Triton's pip build needs Linux with glibc 2.35 or newer (Ubuntu 22.04, Debian 12), "
            f"and this system has {found}. Use a newer system. {_ALTERNATIVES}"
        )
    server = _find_server()
    if server is None and sys.version_info >= (3, 13):
        raise ServingError(
            f"Triton's pip build needs NumPy 1, which ends at Python 3.12, and this is Python "
            f"{_PYTHON}. Use Python 3.10 to 3.12. {_ALTERNATIVES}"
        )
    if server is None:
        raise ServingError(
            "Triton Inference Server is not installed. Run "
            f"`pip install 'rankline[triton-server]'`. {_ALTERNATIVES}"
        )
    if not (server / "python_backend_stubs" / _PYTHON / _STUB).is_file():
        raise ServingError(
            f"Triton's pip build does not support Python {_PYTHON}. Use Python 3.10 to 3.12. "
            f"{_ALTERNATIVES}"
        )
    return server


def _own_import_paths() -> list[str]:
    # An editable install may reach our packages through an import hook, not through sys.path.
    homes = [Path(package.__path__[0]).parent for package in (rankline_contract, rankline_server)]
    return list(dict.fromkeys(str(path.absolute()) for path in (*map(Path, sys.path), *homes)))


def _site_packages(environment: Path) -> str:
    folder = environment.absolute() / "lib" / f"python{_PYTHON}" / "site-packages"
    if not folder.is_dir():
        raise ServingError(f"{environment} is not a virtual environment of Python {_PYTHON}.")
    return str(folder)


def _require_numpy_1(paths: list[str]) -> None:
    numpy = next(iter(importlib.metadata.distributions(name="numpy", path=paths)), None)
    if numpy is None or not numpy.version.startswith("1."):
        found = f"NumPy {numpy.version}" if numpy else "no NumPy"
        raise ServingError(
            f"Triton's pip build needs NumPy 1 (with NumPy 2 it returns empty tensors), and the "
            f"environment has {found}. Run `pip install 'numpy<2'`. {_ALTERNATIVES}"
        )


def _lay_out_interpreter(folder: Path, import_paths: list[str]) -> None:
    """Make a virtual environment of this interpreter that imports from exactly these paths.

    Triton's embedded Python takes its environment from the first `python3` on PATH.
    """
    executable = Path(sys.executable).resolve()
    library = _shared_python()
    _link(folder / "bin" / "python3", executable)
    _link(folder / "lib" / library.name, library)
    _write(
        folder / "pyvenv.cfg", f"home = {executable.parent}\ninclude-system-site-packages = false\n"
    )
    _write(
        folder / "lib" / f"python{_PYTHON}" / "site-packages" / "rankline.pth",
        "".join(f"import site; site.addsitedir({path!r})\n" for path in import_paths),
    )


def _shared_python() -> Path:
    name = f"libpython{_PYTHON}.so.1.0"
    configured = Path(sysconfig.get_config_var("LIBDIR") or sys.base_prefix)
    architecture = sysconfig.get_config_var("MULTIARCH") or ""
    # A relocated Python (uv, conda) may record a folder from the machine that built it.
    for folder in (configured, configured / architecture, Path(sys.base_prefix, "lib")):
        if (folder / name).is_file():
            return folder / name
    raise ServingError(
        f"Triton needs {name}, which this statically linked Python lacks. Install it "
        f"(`apt install libpython{_PYTHON}`), or use a Python built with --enable-shared. "
        f"{_ALTERNATIVES}"
    )


def _in_ascii(paths: list[str], links: Path) -> list[str]:
    """From Python 3.11, Triton's interpreter ignores the locale and takes file names as ASCII."""
    spellings = list(paths)
    for place, path in enumerate(paths):
        if not path.isascii():
            spellings[place] = str(links / str(place))
            _link(links / str(place), Path(path))
    return spellings


def _search_path(variable: str, default: str, *first: Path) -> str:
    return os.pathsep.join(filter(None, (*map(str, first), os.environ.get(variable, default))))


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
