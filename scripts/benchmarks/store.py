"""Our store beside PyTorch's libuv server, under the same native clients."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measure import DTRAIN, ROOT, Row, interleave

PYTORCH_SERVER = """
import resource, signal, socket, torch
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
port = listener.getsockname()[1]
store = torch.distributed.TCPStore(
    "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
)
print(f"listening on 127.0.0.1:{port}", flush=True)
signal.pause()
"""


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Yields the port."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().strip().rpartition(":")[2]
        finally:
            server.terminate()


def microseconds_per_client(port: str, clients: int, rounds: int, request: str) -> float:
    command = [str(ROOT / "build" / "bin" / "store-load"), port, str(clients), str(rounds), request]
    return float(subprocess.run(command, check=True, capture_output=True).stdout) / clients


def run(rounds: int) -> Iterator[Row]:
    with (
        serving([DTRAIN[0], "store"]) as ours,
        serving([sys.executable, "-c", PYTORCH_SERVER]) as theirs,
    ):
        for work, clients, repeats, request in (
            ("Store: one `add`, among 64 clients", 64, 1000, "add"),
            ("Store: a barrier of 1,024 clients, per client", 1024, 50, "barrier"),
        ):
            sides = [
                functools.partial(microseconds_per_client, port, clients, repeats, request)
                for port in (ours, theirs)
            ]
            yield Row(work, "µs", 1, *interleave(rounds, *sides))
