"""The chart, before Helm and a real API server, and its pods' commands as plain processes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import yaml

import rankline
from rankline_releases.remote.editing import editing
from rankline_releases.remote.pushing import push
from rankline_releases.remote.remote import Remote
from rankline_server.common.ports import free_port
from rankline_server.supervisor.triton import install, keeper

DOCKER = Path(__file__).parents[3] / "docker"
EVERYTHING = "nightly.enabled=true", "serviceMonitor.enabled=true", "serviceMonitor.labels.a=b"
SHIPPER = {
    "name": "shipper",
    "image": "shipper",
    "volumeMounts[0].name": "settings",
    "volumeMounts[0].mountPath": "/settings",
    "securityContext.allowPrivilegeEscalation": "false",
    "securityContext.capabilities.drop[0]": "ALL",
}
EVERYTHING += tuple(f"sidecars[0].{key}={value}" for key, value in SHIPPER.items())
EVERYTHING += "volumes[0].name=settings", "volumes[0].configMap.name=shipper"
GPU = "triton.gpu=true", "nightly.gpu=true", "autoscaling.enabled=false", "env.AWS_REGION=x"
# The operator's own has a schema too.
MONITOR_KIND = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": yaml.safe_load("""
        group: monitoring.coreos.com
        scope: Namespaced
        names: {kind: ServiceMonitor, plural: servicemonitors}
        versions:
          - name: v1
            served: true
            storage: true
            schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
    """),
}


@pytest.fixture(scope="module")
def helm(program, tmp_path_factory):
    def run(verb, *values, url="s3://shop/models"):
        command = [program("helm"), *verb.split(), DOCKER / "helm", f"--set-string=url={url}"]
        command += [f"--set={value}" for value in values]
        home = {"HOME": str(tmp_path_factory.getbasetemp())}
        return subprocess.run(command, env=home, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def rendered(helm):
    def render(*values, **options):
        result = helm("template shop", *values, **options)
        assert result.returncode == 0, result.stderr
        return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}

    return render


@pytest.fixture(scope="module")
def api(program, eventually, tmp_path_factory):
    folder, (client, peer, port) = tmp_path_factory.mktemp("api"), (free_port() for _ in range(3))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text("token,admin,admin,system:masters\n")
    etcd = [program("etcd"), f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--{use}-client-urls=http://127.0.0.1:{client}" for use in ("listen", "advertise")]
    server = [program("kube-apiserver"), f"--etcd-servers=http://127.0.0.1:{client}"]
    server += ["--bind-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=."]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file=tokens", "--service-cluster-ip-range=10.0.0.0/24"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += ["--service-account-issuer=test"]
    keys = {"Authorization": "Bearer token"}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in (etcd, server):
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
        address = f"https://127.0.0.1:{port}"
        http = stack.enter_context(
            httpx.Client(base_url=address, headers=keys, verify=False, timeout=30)
        )

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/readyz").is_success

        eventually(is_ready)
        http.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=MONITOR_KIND)
        eventually(lambda: http.get("/apis/monitoring.coreos.com/v1/servicemonitors").is_success)
        yield http


@pytest.mark.parametrize("values", [(), EVERYTHING, EVERYTHING + GPU], ids=["plain", "all", "gpu"])
def test_helm_and_the_api_server_accept_it(helm, rendered, api, values):
    assert helm("lint --strict", *values).returncode == 0
    objects, namespace = rendered(*values), f"test-{len(values)}"
    strictest = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
    api.post("/api/v1/namespaces", json={"metadata": {"name": namespace, "labels": strictest}})

    def create(content):
        root = "api" if content["apiVersion"] == "v1" else "apis"
        kinds = re.sub("y$", "ie", content["kind"].lower()) + "s"
        path = f"/{root}/{content['apiVersion']}/namespaces/{namespace}/{kinds}"
        return api.post(path, json=content, params={"fieldValidation": "Strict"})

    pod = objects["Deployment"]["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": pod["spec"]}
    for content in (*objects.values(), pod):
        reply = create(content)
        assert reply.status_code == 201 and "warning" not in reply.headers, reply.text
    assert ("nvidia.com/gpu" in str(pod)) == ("--device=cuda" in str(pod)) == (GPU[0] in values)
    sidecars = [each["restartPolicy"] for each in pod["spec"]["initContainers"]]
    assert sidecars == ["Always"] * (2 if values else 1)
    pod["spec"]["securityContext"]["runAsUser"] = 0
    assert "runAsUser=0" in create(pod | {"metadata": {"name": "root"}}).text


def test_it_needs_a_url_and_an_empty_list_of_clients_lets_nobody_in(helm, rendered):
    assert "Set url" in helm("template shop", url="").stderr
    policy = rendered("networkPolicy.clients=null", "networkPolicy.monitors=null")["NetworkPolicy"]
    assert policy["spec"]["ingress"] is None


def as_process(container, secret, folder):
    """Its command and environment as the kubelet makes them, with its mounts inside `folder`."""

    def local(text):
        text = re.sub(r"(^|=)/(data|run|tmp)\b", rf"\1{folder}/\2", text)
        return text.replace("0.0.0.0", "127.0.0.1").replace("/usr/local/bin", str(DOCKER))

    def expanded(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables[m[1]] if m[1] else "$", local(text))

    variables = dict(secret) if "envFrom" in container else {}
    for each in container["env"]:
        key = each.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
        variables[each["name"]] = secret[key] if key else expanded(each["value"])
    for mount in container["volumeMounts"]:
        if mount["mountPath"] != "/dev/shm":
            Path(local(mount["mountPath"])).mkdir(parents=True, exist_ok=True)
    variables["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.defpath))
    command = [*container["command"], *container.get("args", ())]
    return list(map(expanded, command)), variables | {"OMP_NUM_THREADS": "1"}


def test_the_pod_serves_and_the_nightly_job_replaces_its_release(
    rendered, needs_triton, start_redis, tiny_runs, ring_log, eventually, tmp_path
):
    url, port, metrics = (tmp_path / "bucket").as_uri(), free_port(), free_port()
    rankline.export(tiny_runs[1], tmp_path / "first")
    push(Remote(url), tmp_path / "first", with_runs=True)
    ports = (
        f"gateway.port={port}",
        f"triton.grpcPort={free_port()}",
        f"triton.metricsPort={metrics}",
    )
    objects = rendered(*ports, "gateway.workers=1", "nightly.enabled=true", url=url)
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    secret = {f"RANKLINE_{name}": name for name in ("READ_KEYS", "WRITE_KEYS", "METRICS_KEY")}
    secret["RANKLINE_STORE"] = start_redis().url

    def call(path, key, body=None):
        method, headers = "POST" if body else "GET", {"Authorization": f"Bearer {key}"}
        return httpx.request(method, f"http://127.0.0.1:{port}{path}", json=body, headers=headers)

    def passes(probe, port):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{probe['httpGet']['path']}").is_success

    with contextlib.ExitStack() as stack:
        # A socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workspace = Path(tempfile.mkdtemp(prefix="pod-triton-"))
        stack.callback(keeper.remove_files, workspace)
        binary, image = install.prepare(workspace)
        command, variables = as_process(pod["initContainers"][0], secret, folder)
        variables |= image | {"PATH": image["PATH"] + os.pathsep + str(binary.parent)}
        # What NVIDIA's image has built in.
        command += [f"--backend-directory={workspace}/backends", "--pinned-memory-pool-byte-size=0"]
        command += [f"--backend-config=python,shm-region-prefix-name={workspace.name}"]
        triton = subprocess.Popen(command, env=variables, start_new_session=True)
        stack.callback(triton.wait)
        stack.callback(os.killpg, triton.pid, signal.SIGKILL)
        eventually(lambda: passes(pod["initContainers"][0]["startupProbe"], metrics))

        command, variables = as_process(pod["containers"][0], secret, folder)
        gateway = subprocess.Popen(command, env=variables)
        stack.callback(gateway.kill)
        eventually(lambda: gateway.poll() or passes(pod["containers"][0]["startupProbe"], port))
        assert passes(pod["containers"][0]["livenessProbe"], port)
        assert call("/metrics", "none").status_code == 401
        assert "rankline_remote_stale_seconds" in call("/metrics", "METRICS_KEY").text
        ask = {"user_id": "u1"}
        assert call("/v1/recommend", "READ_KEYS", ask).json()["source"] == "model"

        now = int(time.time())
        events = [
            {"user_id": f"new-{user}", "item_id": item.replace("i", "b"), "time": now - 999 + row}
            for row, (user, item, _) in enumerate(ring_log(20, 35, seed=1).rows())
        ]
        call("/v1/events", "WRITE_KEYS", {"events": events}).raise_for_status()
        job = objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]
        command, variables = as_process(job, secret, night := tmp_path / "night")
        done = subprocess.run(command, env=variables, cwd=night / "data", capture_output=True)
        assert done.returncode in (0, 3), done.stderr.decode()
        # So little data may fail the gate.
        with editing(url) as remote:
            remote.promote(2)
        eventually(lambda: call("/v1/recommend", "READ_KEYS", ask).json()["release"] == "2")
        assert "degraded" not in call("/v1/recommend", "READ_KEYS", ask).json()
        gateway.terminate()
        assert gateway.wait(60) == 0
    (remote := Remote(url)).refresh()
    assert len(remote.index.runs) == 2
