"""A launcher on each node, as under torchrun, srun and mpirun. The nodes are loopback addresses."""

import contextlib
import signal
import socket
import threading
import urllib.request

import pytest
from harness import DTRAIN, PATIENCE, SMOKE, free_port, wait_until
from safetensors.numpy import load_file

PLACE = "echo $TORCHELASTIC_RESTART_COUNT: $RANK of $WORLD_SIZE"
UNTIL_DONE = f"{PLACE}; until [ -e done ]; do sleep 0.05; done"
SECRET = {"DTRAIN_SECRET": "open sesame"}


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def static(shell, port):
    def launch_node(node_rank, script, *flags, nodes=2, ranks=1, env=SECRET):
        place = [f"--nnodes={nodes}", f"--node-rank={node_rank}", f"--master-port={port}"]
        return shell(ranks, script, *place, *flags, env=env)

    return launch_node


@pytest.fixture
def elastic(shell, port):
    def launch_node(nodes, script, *flags):
        place = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
        tuning = "--rdzv-conf=last_call_timeout=0"
        return shell(1, script, f"--nnodes={nodes}", *place, tuning, *flags, env=SECRET)

    return launch_node


def test_uneven_nodes_train_as_one_node_does(launch, start, port, tmp_path):
    arguments = [SMOKE, "train={batch_size: 50, max_steps: 15}"]
    expected = load_file(launch(1, *arguments).finish().run_dir / "model.safetensors")
    shared = [
        DTRAIN,
        "launch",
        "--nnodes=2",
        f"--master-port={port}",
        "--run-dir=shared",
        *arguments,
    ]
    nodes = [
        start(*shared, f"--node-rank={n}", f"--nproc-per-node={n + 1}", env=SECRET) for n in (1, 0)
    ]
    assert ["3 ranks" in node.finish().stdout for node in nodes] == [False, True]
    found = load_file(tmp_path / "shared" / "model.safetensors")
    assert max(abs(found[name] - expected[name]).max() for name in expected) < 1e-4


def test_waiting_nodes_say_who_is_missing_and_give_up(static):
    early = static(2, "true", nodes=3)
    early.wait_for_output("waiting for the coordinator")
    coordinator = static(0, "true", "--rdzv-conf=join_timeout=4", nodes=3).finish(1)
    assert "2 of 3 nodes joined" in coordinator.stderr
    assert "missing: node rank 1" in early.finish(1).stderr
    assert coordinator.summary["root_cause"]["kind"] == "rendezvous"


def test_a_node_that_disagrees_is_refused_and_the_job_goes_on(static, launch, port):
    coordinator = static(0, PLACE, "--rdzv-id=a")
    for stranger, reason in [
        (lambda: static(1, PLACE, "--rdzv-id=b"), "belongs to another job"),
        (lambda: static(1, PLACE, "--rdzv-id=a", nodes=3), "(--nnodes) is 3"),
        (lambda: static(1, PLACE, "--rdzv-id=a", env={"DTRAIN_SECRET": "guess"}), "secrets differ"),
        (lambda: static(1, PLACE, "--rdzv-id=a", env={}), "secrets differ"),
        (
            lambda: static(0, PLACE, "--rdzv-id=a", "--rdzv-conf=is_host=0"),
            "rank 0 is already taken",
        ),
        (
            lambda: launch(
                1,
                "--nnodes=2",
                "--node-rank=1",
                f"--master-port={port}",
                "--rdzv-id=a",
                SMOKE,
                env=SECRET,
            ),
            "config differs",
        ),
    ]:
        refused = stranger().finish(2)
        assert (refused.stdout, reason in refused.stderr) == ("", True)
        coordinator.wait_for_output(reason)
    assert static(1, PLACE, "--rdzv-id=a").finish().stdout == "0: 1 of 2\n"
    coordinator.finish()


def test_another_program_is_refused_or_with_an_id_warned_of(static):
    coordinator = static(0, "echo 1")
    assert "runs another program" in static(1, "echo 100").finish(2).stderr
    coordinator.wait_for_output("give every node the same --rdzv-id")
    for node in [static(1, "echo 1"), coordinator]:
        assert node.finish().stdout == "1\n"
    for node in [static(rank, f"echo {rank}", "--rdzv-id=a") for rank in (0, 1)]:
        assert "runs another program" in node.finish().stderr


def test_nodes_that_share_a_home_make_one_secret_and_keep_others_out(static, tmp_path):
    home = {"HOME": str(tmp_path / "home"), "XDG_CONFIG_HOME": None}
    nodes = [static(rank, "true", nodes=8, env=home) for rank in range(7)]
    nodes[0].wait_for(lambda: len(nodes[0].events("node_joined")) == 7, "the nodes")
    (secret,) = (tmp_path / "home" / ".config" / "dtrain").iterdir()
    assert (secret.stat().st_mode & 0o777, len(secret.read_text()) > 32) == (0o600, True)

    remedy = "give every node the same ~/.config/dtrain/secret"
    for count, flags in enumerate([[], ["--no-secret"]], start=1):
        assert remedy in static(7, "true", *flags, nodes=8, env={}).finish(2).stderr
        nodes[0].wait_for_output(remedy, count)
    for node in [*nodes, static(7, "true", nodes=8, env=home)]:
        node.finish()

    secret.chmod(0o644)
    assert "chmod 600" in static(0, "true", env=home).finish(2).stderr
    homeless = {**home, "HOME": str(secret)}
    assert "--no-secret" in static(0, "true", env=homeless).finish(2).stderr
    static(0, "true", nodes=1, env=homeless).finish()


def test_the_secret_is_neither_sent_nor_given_to_the_ranks(static, port, tmp_path):
    (tmp_path / "secret").write_text("open sesame\n")
    overheard = []

    def relay(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                overheard.append(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    coordinator = static(0, "env")
    coordinator.wait_for_output("waiting")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        member = static(
            1, "env", f"--master-port={proxy.getsockname()[1]}", "--secret-file=secret", env={}
        )
        with proxy.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=relay, args=(far, near))
            back.start()
            relay(near, far)
            back.join()
    assert "sesame" not in coordinator.finish().stdout + member.finish().stdout
    assert socket.gethostname().encode() in b"".join(overheard)
    assert b"sesame" not in b"".join(overheard)


@pytest.mark.parametrize(
    "greeting",
    [
        bytes.fromhex("00cef7853c0d01020304"),
        b"cmd=initack pmiid=0\ncmd=finalize\n",
        b"GET /a/b HTTP/1.1\r\n\r\n",
    ],
    ids=["c10d", "pmi", "horovod"],
)
def test_the_store_admits_only_the_jobs_nodes(static, port, greeting):
    def answers(source):
        with socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0)) as client:
            client.sendall(greeting)
            return client.recv(4) != b""

    coordinator = static(0, UNTIL_DONE)
    static(1, UNTIL_DONE, "--local-addr=127.0.0.2").wait_for_output("1 of 2")
    assert [answers(f"127.0.0.{n}") for n in (1, 2, 3)] == [True, True, False]
    coordinator.wait_for_output("not the address of one of the job's nodes")


def test_failures_on_both_nodes_cost_one_restart_and_give_one_verdict(static):
    script = """
        [ $TORCHELASTIC_RESTART_COUNT = 0 ] && exit 1
        [ $RANK = 3 ] && exit 9
        sleep 1000
    """
    nodes = [static(n, script, "--max-restarts=1", ranks=2) for n in (0, 1)]
    for node in nodes:
        summary = node.finish(9).summary
        assert (summary["restarts"], summary["root_cause"]["rank"]) == (1, 3)
        assert "root cause: rank 3" in node.stderr


def test_the_store_outlives_the_coordinators_own_ranks(static, tmp_path):
    script = r"""
        [ $RANK = 0 ] && exit
        until grep -q worker_exited run0/events.jsonl; do sleep 0.01; done
        exec 3<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT
        printf '\0\xce\xf7\x85\x3c\x0dpong' >&3
        head -c4 <&3
    """
    coordinator, member = static(0, script), static(1, script)
    assert member.finish().stdout == "pong"
    coordinator.finish()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_node_is_named_and_its_ranks_are_killed(static, fate):
    coordinator, member = (static(n, UNTIL_DONE, "--heartbeat-timeout=3") for n in (0, 1))
    member.wait_for_output("1 of 2")
    member.signal(fate)
    cause = coordinator.finish(1).summary["root_cause"]
    assert (cause["rank"], cause["kind"]) == (1, "node_lost")
    wait_until(
        lambda: {p.pid for p in member.processes()} <= {member.process.pid}, "its ranks to end"
    )


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_coordinator_gets_one_line(static, fate):
    script = f"trap '' TERM; {UNTIL_DONE}"
    coordinator, member = (static(n, script, "--heartbeat-timeout=3") for n in (0, 1))
    member.wait_for_output("1 of 2")
    before = member.stderr
    coordinator.signal(fate)
    (line,) = member.finish(1).stderr.removeprefix(before).splitlines()
    assert "lost the coordinator" in line


def test_a_signal_to_one_node_of_a_fixed_job_stops_all(static):
    nodes = [static(n, f"trap 'echo saved; exit' TERM; {UNTIL_DONE}") for n in (0, 1)]
    for node in nodes:
        node.wait_for_output("of 2")
    nodes[1].signal(signal.SIGTERM)
    assert all("saved" in node.finish(128 + signal.SIGTERM).stdout for node in nodes)


def test_a_replacement_can_take_a_lost_nodes_place(static, tmp_path):
    coordinator, member = (static(n, UNTIL_DONE, "--max-restarts=1") for n in (0, 1))
    member.wait_for_output("0: 1 of 2")
    member.signal(signal.SIGKILL)
    coordinator.wait_for_output("restart 1 of 1")
    (tmp_path / "done").touch()
    assert static(1, UNTIL_DONE).finish().stdout == "1: 1 of 2\n"
    coordinator.finish()


def test_growing_and_shrinking_spend_no_restart(elastic, tmp_path):
    first = elastic("1:3", UNTIL_DONE)
    first.wait_for_output("0: 0 of 1")
    second = elastic("1:3", UNTIL_DONE)
    first.wait_for_output("1: 0 of 2")
    third = elastic("1:3", UNTIL_DONE)
    third.wait_for_output("2: 2 of 3")
    second.signal(signal.SIGKILL)
    third.wait_for_output("3: 1 of 2")
    third.signal(signal.SIGTERM)
    third.finish(128 + signal.SIGTERM)
    first.wait_for_output("4: 0 of 1")
    (tmp_path / "done").touch()
    assert first.finish().summary["restarts"] == 0


def test_c10d_has_no_use_for_a_node_rank_and_so_takes_any(elastic):
    nodes = [elastic("2", PLACE, "--node-rank=7") for _ in range(2)]
    assert sorted(node.finish().stdout for node in nodes) == ["0: 0 of 2\n", "0: 1 of 2\n"]


def test_one_node_waits_for_its_name_and_answers_health_checks(shell, runs, port, tmp_path):
    hosts, switch = tmp_path / "etc-hosts", tmp_path / "etc-nsswitch.conf"
    hosts.write_text("127.0.0.1 localhost\n")
    switch.write_text("hosts: files\n")
    mounts = f"mount --bind {hosts} /etc/hosts && mount --bind {switch} /etc/nsswitch.conf"
    own_names = ["unshare", "-rm", "sh", "-c", mounts + ' && exec "$@"', "-"]
    health = {"TORCHELASTIC_HEALTH_CHECK_PORT": str(port)}
    job = shell(1, UNTIL_DONE, "--master-addr=pod-0.service", prefix=own_names, env=health)
    job.wait_for_output("waiting up to 10 min 00 s for the coordinator's name 'pod-0.service'")
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=PATIENCE).status == 200
    with hosts.open("a") as file:
        file.write("127.0.0.2 pod-0.service\n")
    (tmp_path / "done").touch()
    assert job.finish().stdout == "0: 0 of 1\n"
