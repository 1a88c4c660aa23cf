"""`make demo` and `make test` where only Python and make are installed."""

import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rankline.commands import demo

ROOT = Path(__file__).parents[2]
SKIPPING = """
import pytest

def test_absent(program):
    program("no-such-program")

def test_on_a_gpu():
    pytest.skip("needs a GPU")
"""


def script(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("getconf", "has_triton"),
    [("echo glibc 2.35", True), ("echo glibc 2.31", False), ("echo glibc 2.4", False), ("", False)],
)
@pytest.mark.parametrize(("target", "last"), [("demo", "rankline"), ("test", "pytest")])
def test_make_needs_no_other_program(program, tmp_path, getconf, has_triton, target, last):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("python", "pytest", "rankline"):
        script(tmp_path / ".venv/bin" / name, f'echo ran {name} "$@"')
    script(tmp_path / "bin/getconf", getconf)
    for name in ("awk", "date", "touch"):
        (tmp_path / "bin" / name).symlink_to(program(name))
    ended = subprocess.run(
        [program("make"), "--silent", target],
        cwd=tmp_path,
        env={"PATH": str(tmp_path / "bin")},
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.splitlines()[-1].startswith(f"ran {last}")
    assert ("triton-server" in ended.stdout) == has_triton


def test_the_declared_ranges_hold_the_pins_and_nothing_untried():
    text = (ROOT / "pyproject.toml").read_text()

    def declared(name):
        return Requirement(name + text.split(f'"{name}')[1].split('"')[0])

    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {pin.name: pin for pin in (Requirement(line) for line in lines if line[0] != "#")}
    major, minor, _ = next(iter(pins["torch"].specifier)).version.split(".")
    assert f"{major}.{minor}.0" in declared("torch").specifier
    assert f"{major}.{int(minor) + 1}.0" not in declared("torch").specifier
    for python, installs in (("3.12", True), ("3.13", False)):
        machine = {"sys_platform": "linux", "python_version": python}
        assert declared("nvidia-pytriton").marker.evaluate(machine) == installs
    # A CUDA build of torch names one version of the kernel compiler, and any other pin conflicts.
    for needed in map(Requirement, metadata.requires("torch")):
        if needed.name == "triton":
            assert next(iter(pins["triton"].specifier)).version in needed.specifier


def test_the_demo_says_why_it_runs_without_triton(command, retail_run, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(
        demo.functions, "train", lambda _, out, **__: shutil.copytree(retail_run, out)
    )
    monkeypatch.setattr(demo, "_CUSTOMER", "12348")
    monkeypatch.setattr(demo, "_TIMED_CUSTOMERS", 5)
    ended = command("demo")
    assert ended.returncode == 0 and "on the local engine" in ended.stdout
    assert "since Triton cannot run here" in ended.stderr and "glibc 2.31" in ended.stderr
    ended = command("demo", "--engine", "triton")
    assert ended.returncode == 2 and "glibc 2.31" in ended.stderr and "1/3" not in ended.stderr


@pytest.mark.parametrize(
    ("options", "outcome"), [([], "3 skipped"), (["--no-skips"], "1 failed, 1 skipped, 1 error")]
)
def test_only_ci_fails_for_what_is_absent(tmp_path, options, outcome):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_programs.py").write_text(SKIPPING)
    (tmp_path / "test_library.py").write_text("import pytest\npytest.importorskip('absent')")
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-rs", "--continue-on-collection-errors", *options],
        cwd=tmp_path,
        env=os.environ | {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert outcome in ended.stdout and "no-such-program is neither" in ended.stdout
    assert ended.returncode == bool(options)
