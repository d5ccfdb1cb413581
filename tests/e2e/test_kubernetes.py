"""The manifest, before a real API server and job controller.

There is no kubelet. The test plays that part: it runs each pod's own command and environment as
the first process of a host in a sandbox.
"""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, ROOT, read_json_lines
from sandbox import Sandbox, why_no_sandbox

KUBERNETES = ROOT / ".cache" / "kubernetes" / "bin"
ETCD = Path(sys.base_prefix, "bin", "etcd")
OPENSSL = Path(sys.base_prefix, "bin", "openssl")
MANIFEST = ROOT / "configs" / "kubernetes" / "job.yaml"
PODS = ["dtrain-0", "dtrain-1"]
CLIENT = {
    "clusters": [
        {
            "name": "test",
            "cluster": {
                "server": "https://127.0.0.1:6443",
                "certificate-authority": "certificates/apiserver.crt",
            },
        }
    ],
    "users": [{"name": "test", "user": {"token": "sesame"}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "current-context": "test",
}

reason = why_no_sandbox() if KUBERNETES.is_dir() else "needs scripts/get-schedulers"
pytestmark = pytest.mark.skipif(bool(reason), reason=reason or "")


class ControlPlane:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        folder = sandbox.folder
        subprocess.run([OPENSSL, "genrsa", "-out", folder / "key.pem"], check=True)
        (folder / "tokens.csv").write_text("sesame,test,test,system:masters\n")
        (folder / "client.json").write_text(json.dumps(CLIENT))
        sandbox.start_daemon("etcd", "control", ETCD, "--unsafe-no-fsync")
        sandbox.start_daemon(
            "api",
            "control",
            KUBERNETES / "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=certificates",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--service-account-issuer=test",
            "--token-auth-file=tokens.csv",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        )
        sandbox.wait_for(
            lambda: self._try("get", "namespace", "default").returncode == 0, "the API server"
        )
        sandbox.start_daemon(
            "controller",
            "control",
            KUBERNETES / "kube-controller-manager",
            "--kubeconfig=client.json",
            "--controllers=job",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def _try(self, *words):
        return self.sandbox.run(
            "control", KUBERNETES / "kubectl", "--kubeconfig=client.json", *words
        )

    def kubectl(self, *words):
        result = self._try(*words)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words))

    def environment_of(self, pod):
        def value_of(variable):
            source = variable.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                data = self.get("secret", secret["name"])["data"]
                return base64.b64decode(data[secret["key"]]).decode()
            if field := source.get("fieldRef"):
                kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field["fieldPath"]).groups()
                return pod["metadata"][kind][key]
            return variable["value"]

        return {one["name"]: value_of(one) for one in pod["spec"]["containers"][0]["env"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("kubernetes"), ["control", *PODS]) as sandbox:
        yield ControlPlane(sandbox)


@pytest.fixture(scope="module")
def pods(cluster):
    """What the job controller makes of the manifest, in order of their index."""
    cluster.kubectl("apply", "--validate=strict", "--filename", MANIFEST)
    secret = json.dumps({"stringData": {"secret": os.urandom(32).hex()}})
    cluster.kubectl("patch", "secret", "dtrain", "--patch", secret)
    service = cluster.get("service", "dtrain")
    assert service["spec"]["clusterIP"] == "None"
    selector = ",".join(f"{name}={value}" for name, value in service["spec"]["selector"].items())

    def selected():
        found = cluster.get("pods", "--selector", selector)["items"]
        return found if len(found) == len(PODS) else None

    found = cluster.sandbox.wait_for(selected, "the pods")
    assert {pod["spec"]["subdomain"] for pod in found} == {service["metadata"]["name"]}
    return sorted(found, key=lambda pod: pod["spec"]["hostname"])


@pytest.fixture
def start_pod(cluster, start, tmp_path):
    cluster.sandbox.forget_names()
    (tmp_path / "configs").symlink_to(ROOT / "configs")

    def start_container(pod, *overrides):
        (container,) = pod["spec"]["containers"]
        host = cluster.sandbox.enter(pod["spec"]["hostname"], tmp_path)
        as_first_process = ["unshare", "--pid", "--fork", "--mount-proc"]
        command = [*container["command"], *container["args"], *overrides]
        environment = {"PATH": f"{BIN}:{os.environ['PATH']}", **cluster.environment_of(pod)}
        return start(*host, *as_first_process, *command, env=environment)

    return start_container


def publish(cluster, pods):
    for pod in pods:
        host = pod["spec"]["hostname"]
        cluster.sandbox.publish(host, f"{host}.{pod['spec']['subdomain']}")


def is_live(cluster, pod):
    """Whether the pod passes its liveness probe, which comes from outside it."""
    probe = pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]
    address = cluster.sandbox.address[pod["spec"]["hostname"]]
    fetch = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=60)"
    url = f"http://{address}:{probe['port']}{probe['path']}"
    return cluster.sandbox.run("control", sys.executable, "-c", fetch, url).returncode == 0


def test_the_manifests_pods_wait_for_their_names_and_train(cluster, pods, start_pod, tmp_path):
    coordinator, member = start_pod(pods[0]), start_pod(pods[1])
    for job, pod in zip((coordinator, member), pods):
        job.wait_for(lambda pod=pod: is_live(cluster, pod), "the liveness probe")
    publish(cluster, pods)
    assert "accuracy" in coordinator.finish().stdout
    assert "warning" not in coordinator.stderr + member.finish().stderr
    events = read_json_lines(tmp_path / "runs" / "dtrain" / "events.jsonl")
    started = sorted((e["rank"], e["host"]) for e in events if e["event"] == "worker_started")
    assert (started[0][1], started[-1][1]) == tuple(PODS)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_pod_that_is_replaced_rejoins_the_job(cluster, pods, start_pod, tmp_path, lost):
    publish(cluster, pods)
    endless = ["--nproc-per-node=1", "train.epochs=100000"]
    jobs = [start_pod(pod, *endless) for pod in pods]
    jobs[0].wait_for_output("accuracy", count=2)
    jobs[lost].clean_up()
    jobs[lost] = start_pod(pods[lost], *endless)
    jobs[0].wait_for_output("resuming after step")
    jobs[0].wait_for_output("accuracy", count=jobs[0].stdout.count("accuracy") + 1)
    assert jobs[1].process.poll() is None
    events = read_json_lines(tmp_path / "runs" / "dtrain" / "events.jsonl")
    assert max(e["attempt"] for e in events if e["event"] == "worker_started") == 1
