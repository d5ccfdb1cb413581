"""A real etcd, on loopback or on a host of a test's own."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

from harness import free_port

PROGRAMS = Path(sys.base_prefix, "bin")


def make_certificates(folder):
    """An authority `ca`, which has signed `server` for 127.0.0.1 and `client`, and a stranger."""

    def make(name, *more):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = [PROGRAMS / "openssl", "req", "-x509", *key, *files, *more]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    make("ca")
    make("stranger")
    for name in ("server", "client"):
        extensions = [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
        make(name, "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)


class Etcd:
    """`start` runs a command in the test's folder. With `tls` it wants a client's certificate."""

    def __init__(self, start, host="127.0.0.1", prefix=(), tls=False):
        self.endpoint = f"{host}:{free_port()}"
        url = f"{'https' if tls else 'http'}://{self.endpoint}"
        self._start = start
        self._control = [*prefix, PROGRAMS / "etcdctl", f"--endpoints={url}"]
        self._command = [
            *prefix,
            PROGRAMS / "etcd",
            f"--data-dir=etcd-{self.endpoint}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        ]
        if tls:
            self._command += ["--cert-file=server.pem", "--key-file=server.key"]
            self._command += ["--client-cert-auth", "--trusted-ca-file=ca.pem"]
            self._control += ["--cacert=ca.pem", "--cert=client.pem", "--key=client.key"]
        self.start()

    def start(self):
        self.server = self._start(*self._command)
        self.server.wait_for(
            lambda: self._ask("endpoint", "health").process.returncode == 0, "etcd"
        )

    def _ask(self, *words):
        job = self._start(*self._control, *words)
        job.process.wait()
        return job

    def put(self, key, value):
        self._ask("put", key, value)

    def count_requests(self):
        with urllib.request.urlopen(f"http://{self.endpoint}/metrics") as page:
            counts = re.findall(r"^grpc_server_started_total\S+ (\d+)", page.read().decode(), re.M)
        return sum(map(int, counts))

    def notice(self, key):
        text = self._ask("get", "--print-value-only", key).stdout
        return json.loads(text or "{}")
