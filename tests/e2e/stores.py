"""Object stores for a mirror: a folder, and a real S3 server behind a link that can misbehave."""

import contextlib
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import uuid

import fsspec
import psutil
from harness import free_port, wait_until

KEYS = {"key": "test-access-key", "secret": "hush-hush-secret-key"}
SLOW_DOWN = (
    b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
)


def why_no_s3():
    if not shutil.which("weed"):
        return "needs SeaweedFS: scripts/test-all mirror runs this"
    return None if [*psutil.net_if_addrs()] == ["lo"] else "needs a network with only loopback"


class Folder:
    def __init__(self, folder):
        self.url, self.env = f"file://{folder}", {}
        self.fs, self.root = fsspec.filesystem("file", auto_mkdir=True), str(folder)

    def listing(self):
        self.fs.invalidate_cache()
        return sorted(one.removeprefix(f"{self.root}/") for one in self.fs.find(self.root))


class Link(socketserver.ThreadingTCPServer):
    """Every `nth` connection gets the `fault`. Requests pass at `bytes_per_second`."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.fault, self.nth, self.bytes_per_second = port, None, 1, 1e12
        self.requests = self.faults = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.port)) as server,
        ):
            threading.Thread(target=self._answer, args=(server, client), daemon=True).start()
            while block := client.recv(1 << 16):
                is_request = block.startswith(
                    (b"PUT /", b"GET /", b"POST /", b"DELETE /", b"HEAD /")
                )
                self.requests += is_request
                if is_request and self.fault and self.requests % self.nth == 0:
                    self.faults += 1
                    head = (
                        b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
                    )
                    client.sendall((head % len(SLOW_DOWN) + SLOW_DOWN) * (self.fault == "throttle"))
                    break
                time.sleep(len(block) / self.bytes_per_second)
                server.sendall(block)
            server.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _answer(server, client):
        with contextlib.suppress(OSError):
            while block := server.recv(1 << 16):
                client.sendall(block)


class Bucket(Folder):
    def __init__(self, port):
        self.link, name = Link(port), uuid.uuid4().hex
        self.fs = fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{port}", **KEYS)
        self.fs.mkdir(name)
        self.url, self.root = f"s3://{name}/run", f"{name}/run"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.link.server_address[1]}",
            "AWS_ACCESS_KEY_ID": KEYS["key"],
            "AWS_SECRET_ACCESS_KEY": KEYS["secret"],
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextlib.contextmanager
def seaweed(folder):
    """Yields the port of its S3 server."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    flags += [
        "-ip=127.0.0.1",
        "-volume.max=0",
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
    ]
    keys = {"AWS_ACCESS_KEY_ID": KEYS["key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret"]}
    with (folder / "log").open("w") as log:
        command = ["weed", "server", "-s3", f"-dir={folder}", *flags]
        server = subprocess.Popen(
            command, env={**os.environ, **keys}, stdout=log, stderr=log, cwd=folder
        )

    def is_listening():
        assert server.poll() is None, (folder / "log").read_text()[-3000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3"])) == 0

    try:
        wait_until(is_listening, "SeaweedFS")
        yield ports["s3"]
    finally:
        server.kill()
        server.wait()
