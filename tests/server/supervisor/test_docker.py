"""What can be checked of docker/ with no Docker engine."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[3]
DOCKER = ROOT / "docker"
KEYS = {f"RANKLINE_{name}": name for name in ("READ_KEYS", "WRITE_KEYS", "METRICS_KEY")}
HIDING = "import sys\nsys.modules.update(dict.fromkeys({!r}))\n"


@pytest.fixture
def compose_config(program):
    def run(*files, variables=KEYS):
        command = [program("docker-compose"), f"--env-file={os.devnull}", "--profile=tools"]
        command += [f"--file={DOCKER / file}" for file in ("compose.yaml", *files)]
        command += ["config", "--format=json"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


def instruction(image, name):
    """The JSON form of a Dockerfile's last instruction of this name."""
    text = (DOCKER / f"{image}.Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.findall(rf"^{name} [^[\n]*(\[.*\])$", text, re.MULTILINE)[-1])


@pytest.mark.parametrize("gpu", [False, True])
def test_compose_files_are_valid_and_open_only_loopback(compose_config, gpu):
    result = compose_config(*["compose.gpu.yaml"] * gpu)
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    published = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert set(published) == {"gateway", "prometheus"}
    assert {port["host_ip"] for ports in published.values() for port in ports} == {"127.0.0.1"}
    with_gpu = {name for name, each in services.items() if "nvidia" in str(each.get("deploy"))}
    assert with_gpu == ({"triton", "rankline"} if gpu else set())
    for service in services.values():
        binds = [v["source"] for v in service["volumes"] if v["type"] == "bind"]
        assert all(Path(source).exists() for source in binds)
        if build := service.get("build"):
            assert "\nUSER 1000" in Path(build["context"], build["dockerfile"]).read_text()


def test_only_the_gateway_shares_the_volume_of_tritons_socket(compose_config):
    result = compose_config()
    services, socket = json.loads(result.stdout)["services"], "RANKLINE_TRITON_SOCKET"
    sharing = {
        name: (volume["target"], Path(service["environment"][socket]).parent.as_posix())
        for name, service in services.items()
        for volume in service["volumes"]
        if volume["source"] == "triton"
    }
    assert sharing == dict.fromkeys(["gateway", "triton"], ("/run/triton", "/run/triton"))
    assert "RANKLINE_TRITON_KEY" not in result.stdout


def test_compose_refuses_to_start_without_keys(compose_config):
    result = compose_config(variables={})
    assert result.returncode and "put it in docker/.env" in result.stderr


def test_the_triton_image_takes_faiss_as_pyproject_does():
    (faiss,) = re.findall(r'"(faiss-cpu[^"]*)"', (ROOT / "pyproject.toml").read_text())
    assert f"'{faiss}'" in (DOCKER / "triton.Dockerfile").read_text()


def with_dependencies(requirements):
    found, waiting = set(), [Requirement(line) for line in requirements]
    while waiting:
        requirement = waiting.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found.add(key)
                needs = map(Requirement, metadata.requires(requirement.name) or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in found}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="The image has Python 3.11.")
def test_the_gateway_image_has_all_that_serving_needs_and_no_torch(
    new_site, run_site, eventually, tmp_path, monkeypatch
):
    listed = subprocess.check_output(
        [sys.executable, DOCKER / "requirements.py", "serving"], text=True
    )
    installed = with_dependencies(listed.splitlines()) | {"rankline"}
    assert not installed & {"torch", "numba"}
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not installed & set(map(canonicalize_name, owners))
    ]
    (tmp_path / "sitecustomize.py").write_text(HIDING.format(hidden))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode

    site = new_site()
    with run_site(site=site, prelude=HIDING.format(hidden)):
        assert "Engine: local" in site.log() and site.serves(1)
        commands = "releases list", "releases promote 2", "variants set old --release 1"
        for line in (*commands, "releases prune"):
            rankline = [sys.executable, "-m", "rankline", *line.split()]
            subprocess.run([*rankline, "--repository", site.root], check=True)
        eventually(lambda: site.serves(2) and site.ask(variant="old") == "1")

        port = site.server.url.rpartition(":")[2]
        check = [part.replace("8080", port) for part in instruction("gateway", "HEALTHCHECK")[1:]]
        assert subprocess.run([sys.executable, *check]).returncode == 0

        offered = site.call("/metrics")[1]
        rules = yaml.safe_load((DOCKER / "alerts.yml").read_text())["groups"][0]["rules"]
        for name in re.findall(r"rankline_\w+", " ".join(rule["expr"] for rule in rules)):
            assert re.search(rf"^(# TYPE )?{name}\b", offered, re.MULTILINE), name
