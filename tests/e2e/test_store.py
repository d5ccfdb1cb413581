"""`dtrain store`, with PyTorch's client and against PyTorch's server."""

import os
import random
import signal
import socket
import struct
import threading
from datetime import timedelta

import psutil
import pytest
from harness import DTRAIN, PATIENCE
from torch.distributed import DistStoreError, TCPStore

GREETING = bytes.fromhex("00cef7853c")
TIMEOUT = timedelta(seconds=PATIENCE)


@pytest.fixture
def store(start):
    job = start(DTRAIN, "store")
    job.wait_for_output("\n")
    job.port = int(job.stdout.rsplit(":", 1)[1])
    return job


def client(port):
    return TCPStore("127.0.0.1", port, timeout=TIMEOUT)


def u64(number):
    return struct.pack("<q", number)


def string(data):
    return u64(len(data)) + data


class RawClient:
    """Sends a request and then a ping, so that a reply's length need not be known."""

    NONCE = b"\xde\xc0\xad\x0b"

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.sendall(GREETING)

    def ask(self, request):
        """All that arrives before the echo; None if the server closes the connection."""
        reply = bytearray()
        try:
            self.socket.sendall(request + b"\x0d" + self.NONCE)
            while not reply.endswith(self.NONCE):
                received = self.socket.recv(65536)
                if not received:
                    return None
                reply += received
        except ConnectionError:
            return None
        return bytes(reply[:-4])


def random_request(rng):
    """Leaves out the PyTorch bugs that we do not copy; see docs/reference/store.md."""

    def key(prefix=b"k"):
        return string(prefix + rng.choice([b"", b"1", b"2", b"\xff\0"]))

    def value():
        return string(rng.choice([b"", b"0", b"-5", b" 12ab", b"text", b"9223372036854775807"]))

    def several(item):
        count = rng.randrange(4)
        return u64(count) + b"".join(item() for _ in range(count))

    def any_key():
        return key(rng.choice([b"k", b"k", b"q"]))

    fields = {
        1: lambda: key() + value(),
        2: lambda: key(b"c") + value() + value(),
        3: lambda: key(rng.choice([b"k", b"c", b"q", b"b"])),
        4: lambda: key() + u64(rng.randrange(-9, 9)),
        5: lambda: several(any_key),
        6: lambda: rng.choice([several(key), u64(1) + key(b"q")]),
        7: bytes,
        8: lambda: key(rng.choice([b"k", b"k", b"c", b"q"])),
        9: lambda: key() + value(),
        10: lambda: several(any_key),
        11: lambda: several(lambda: key() + value()),
        12: bytes,
        14: lambda: key(b"q") + value(),
        15: lambda: key(b"q"),
        16: lambda: key(b"q"),
        17: bytes,
        18: lambda: key(b"b") + u64(rng.randrange(8)),
    }
    opcode = rng.choice(list(fields))
    return bytes([opcode]) + fields[opcode]()


def sorted_keys(reply):
    keys, rest = [], reply[8:]
    while rest:
        end = 8 + struct.unpack_from("<q", rest)[0]
        keys.append(rest[8:end])
        rest = rest[end:]
    return reply[:8], sorted(keys)


@pytest.mark.parametrize("seed", range(5))
def test_random_requests_get_the_replies_of_pytorchs_server(store, seed):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    theirs = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    ports = (store.port, theirs.port)
    pairs = [[RawClient(port) for port in ports] for _ in range(3)]
    waiting = [False] * len(pairs)
    rng = random.Random(seed)
    for step in range(1500):
        index = rng.randrange(len(pairs))
        # As PyTorch's client does, one that waits either goes on waiting or cancels.
        request = rng.choice([b"", b"", b"\x0c"]) if waiting[index] else random_request(rng)
        replies = [raw.ask(request) for raw in pairs[index]]
        if request == b"\x11":
            replies = [sorted_keys(reply) for reply in replies]
        assert replies[0] == replies[1], f"step {step}: {request!r}"
        waiting[index] = replies[0] == b"" and (waiting[index] or request[0] in (6, 18))
        if replies[0] is None:
            pairs[index] = [RawClient(port) for port in ports]


def test_pytorchs_python_client(store):
    first, second = client(store.port), client(store.port)
    first.set("a", "1")
    first.append("a", "0")
    assert first.add("a", 5) == 15
    assert second.compare_set("a", "15", "x") == b"x"
    first.multi_set(["b", "c"], ["2", ""])
    assert first.multi_get(["c", "b"]) == [b"", b"2"]
    assert sorted(first.list_keys()) == ["a", "b", "c"]
    assert first.delete_key("b")
    assert not first.check(["a", "b"])
    with pytest.raises(DistStoreError):
        first.wait(["b"], timedelta(milliseconds=20))

    pusher = threading.Thread(target=second.queue_push, args=("queue", "item"))
    pusher.start()
    assert first.queue_pop("queue") == b"item"
    pusher.join()


@pytest.mark.parametrize(
    ("payload", "complaint"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "not a TCPStore client"),
        (b"\0" * 64, "not a TCPStore client"),
        (b"\xff" * 64, "not a TCPStore client"),
        (b"\x03" + string(b"init/") + u64(1), "dtrain needs PyTorch 2.2 or newer"),
        (GREETING + b"\x63", "unknown opcode"),
        (GREETING + b"\x01" + u64(1 << 60), "over the limit"),
        (GREETING + b"\x06" + u64(-1), "over the limit"),
    ],
)
def test_garbage_closes_that_connection_and_is_logged(store, payload, complaint):
    bystander = client(store.port)
    with socket.create_connection(("127.0.0.1", store.port), PATIENCE) as stranger:
        stranger.sendall(payload)
        assert stranger.recv(1) == b""
    store.wait_for_output(complaint)
    assert bystander.add("still here", 1) == 1


def test_half_a_request_is_logged_and_has_no_effect(store):
    with socket.create_connection(("127.0.0.1", store.port)) as quitter:
        quitter.sendall(GREETING + b"\x01" + string(b"/key") + u64(100) + b"half")
    store.wait_for_output("inside a request")
    assert not client(store.port).check(["key"])


def test_a_peers_word_allocates_no_memory(store):
    process = psutil.Process(store.process.pid)
    honest = RawClient(store.port)
    honest.ask(b"\x01" + string(b"big") + string(os.urandom(1 << 20)))
    before = process.memory_info().vms
    greedy = [RawClient(store.port) for _ in range(101)]
    greedy[0].socket.sendall((b"\x03" + string(b"big")) * 1000)  # and never reads the replies
    for raw in greedy[1:]:
        raw.socket.sendall(b"\x01" + string(b"key") + u64(8 << 20))
    RawClient(store.port).ask(b"")
    assert process.memory_info().vms - before < 32 << 20


def test_a_client_that_reads_late_gets_every_reply(store):
    raw = RawClient(store.port)
    raw.ask(b"\x01" + string(b"big") + string(b"x" * 500_000))
    assert len(raw.ask((b"\x03" + string(b"big")) * 40)) == 40 * 500_008


def test_it_binds_only_the_address_given(start, store):
    def listening(job):
        return [tuple(c.laddr) for c in psutil.Process(job.process.pid).net_connections()]

    assert listening(store) == [("127.0.0.1", store.port)]
    other = start(DTRAIN, "store", "--host", "127.0.0.2", "--port", store.port)
    other.wait_for_output("listening")
    assert listening(other) == [("127.0.0.2", store.port)]
    other.signal(signal.SIGTERM)
    other.finish()
    assert "already in use" in start(DTRAIN, "store", "--port", store.port).finish(2).stderr
