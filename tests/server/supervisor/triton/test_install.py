import platform
import sys

import pytest

from rankline_contract.errors import ServingError
from rankline_server.supervisor.triton import install


def test_a_missing_extra(needs_triton, monkeypatch, tmp_path):
    assert install.is_installed()
    monkeypatch.setattr(sys, "path", [])
    assert not install.is_installed()
    with pytest.raises(ServingError, match=r"pip install 'rankline\[triton-server\]'"):
        install.prepare(tmp_path)


@pytest.mark.parametrize(
    ("libc", "message"), [(("glibc", "2.4"), "has glibc 2.4"), (("", ""), "has no glibc")]
)
def test_an_old_or_missing_glibc(monkeypatch, tmp_path, libc, message):
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    with pytest.raises(ServingError, match=message):
        install.prepare(tmp_path)


def test_an_unsupported_python(needs_triton, monkeypatch, tmp_path):
    monkeypatch.setattr(install, "_PYTHON", "3.99")
    with pytest.raises(ServingError, match=r"Python 3\.99\. Use Python 3\.10 to 3\.12"):
        install.prepare(tmp_path)


def test_a_static_python(needs_triton, monkeypatch, tmp_path):
    monkeypatch.setattr(install.sysconfig, "get_config_var", lambda _: None)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(ServingError, match="statically linked"):
        install.prepare(tmp_path)


def test_environments_without_numpy_1(needs_triton, tmp_path):
    with pytest.raises(ServingError, match="not a virtual environment"):
        install.prepare(tmp_path / "workspace", tmp_path)
    packages = tmp_path / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    packages.mkdir(parents=True)
    with pytest.raises(ServingError, match="has no NumPy"):
        install.prepare(tmp_path / "workspace", tmp_path)
    (packages / "numpy-2.1.0.dist-info").mkdir()
    (packages / "numpy-2.1.0.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 2.1.0\n")
    with pytest.raises(ServingError, match=r"has NumPy 2\.1\.0.*numpy<2"):
        install.prepare(tmp_path / "workspace", tmp_path)
