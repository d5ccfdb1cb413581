"""Several hosts with their own networks, through a real ssh and sshd."""

import contextlib
import shutil
import signal

import pytest
from cluster import Cluster, run, why_no_cluster
from fleet import await_copy
from harness import DTRAIN, SMOKE, wait_until
from safetensors.numpy import load_file
from workloads import WORKLOADS

pytestmark = pytest.mark.skipif(why_no_cluster() is not None, reason=str(why_no_cluster()))

SECRET = {"DTRAIN_SECRET": "open sesame"}
FIFTEEN_STEPS = [SMOKE, "train={batch_size: 50, max_steps: 15}"]


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.closing(
        Cluster(tmp_path_factory.mktemp("ssh"), ["n1", "n2", "n3", "n4"])
    ) as hosts:
        hosts.start()
        yield hosts


@pytest.fixture
def launch_on(cluster, start, tmp_path):
    def launch_job(host, *arguments, env=None):
        command = [*cluster.enter(host), DTRAIN, "launch", "--run-dir=cluster-run", *arguments]
        return start(
            *command, run_dir=tmp_path / "cluster-run", env={**cluster.environment, **(env or {})}
        )

    return launch_job


def wait_until_clean(cluster, *names):
    wait_until(lambda: not any(map(cluster.pids, names)), f"{names} to have no process")


@pytest.mark.parametrize(
    ("origin", "hosts"), [("head", "n1:2\nn2\nroot@n3 slots=1"), ("n1", "n2:2\nn1:2")]
)
def test_hosts_train_to_the_weights_of_one_node(
    cluster, launch_on, launch, tmp_path, origin, hosts
):
    (tmp_path / "hosts").write_text(hosts)
    job = launch_on(origin, "--hostfile=hosts", *FIFTEEN_STEPS).finish()
    assert job.summary["world_size"] == 4
    found, expected = (
        load_file(j.run_dir / "model.safetensors")
        for j in (job, launch(1, *FIFTEEN_STEPS).finish())
    )
    assert max(abs(found[name] - expected[name]).max() for name in expected) < 1e-4
    wait_until_clean(cluster, *cluster.address)


def test_a_coordinator_whose_own_name_does_not_resolve(cluster, launch_on):
    place = ["--nnodes=2", "--rdzv-backend=c10d"]
    nodes = [
        launch_on("n1", *place, "--rdzv-endpoint=n1-unresolvable", *FIFTEEN_STEPS, env=SECRET),
        launch_on(
            "n2", *place, f"--rdzv-endpoint={cluster.address['n1']}", *FIFTEEN_STEPS, env=SECRET
        ),
    ]
    nodes[1].process.wait()
    assert "2 ranks" in nodes[0].finish().stdout
    nodes[1].finish()


def test_nodes_die_are_cut_off_and_join_and_an_interrupt_leaves_nothing(cluster, launch_on):
    common = [
        "--nnodes=1:3",
        "--master-port=29500",
        "--rdzv-conf=last_call_timeout=0",
        SMOKE,
        "train.epochs=1e6",
    ]
    job = launch_on("head", "--hosts=n[1-3]", "--heartbeat-timeout=4", *common, env=SECRET)

    def trains_on(*sizes):
        job.wait_until_training(attempt=len(sizes) - 1)
        assert tuple(event["world_size"] for event in job.events("attempt_started")) == sizes

    trains_on(3)
    cluster.kill_everything_on("n3")
    trains_on(3, 2)

    cluster.cut_off("n2")
    trains_on(3, 2, 1)
    assert [event["host"] for event in job.events("node_lost")] == ["n3", "n2"]
    assert "lost the node n2: no heartbeat for 4 s" in job.stderr
    # Its sshd has yet to notice, so the agent has cleaned up by itself.
    wait_until(lambda: all("sshd" in name for name in cluster.names_on("n2")), "n2 to clean up")
    cluster.kill_everything_on("n2")

    newcomer = launch_on(
        "n4", f"--master-addr={cluster.address['head']}", "--nproc-per-node=2", *common, env=SECRET
    )
    trains_on(3, 2, 1, 3)

    job.signal(signal.SIGINT)
    assert job.finish(128 + signal.SIGINT).summary["restarts"] == 0
    newcomer.finish(128 + signal.SIGINT)
    wait_until_clean(cluster, *cluster.address)


def test_a_killed_launcher_leaves_nothing_on_any_host(cluster, launch_on):
    script = "setsid sleep 1000 & trap '' TERM HUP; echo up; wait"
    job = launch_on("head", "--hosts=n1,n2", "--no-python", "bash", "-c", script)
    job.wait_for_output("up", 2)
    job.signal(signal.SIGKILL)
    wait_until_clean(cluster, *cluster.address)


def test_a_node_on_a_second_address_reaches_the_store(cluster, launch_on):
    run(*cluster.enter("n2"), "ip", "address", "add", "10.77.0.102/24", "dev", "net0")
    place = ["--nnodes=2", f"--master-addr={cluster.address['n1']}"]
    nodes = [
        launch_on("n1", *place, "--node-rank=0", *FIFTEEN_STEPS, env=SECRET),
        launch_on(
            "n2", *place, "--node-rank=1", "--local-addr=10.77.0.102", *FIFTEEN_STEPS, env=SECRET
        ),
    ]
    nodes[1].process.wait()
    assert "2 ranks" in nodes[0].finish().stdout
    nodes[1].finish()


def test_a_spare_host_restores_what_rank_0s_host_took_with_it(cluster, launch_on, launch, tmp_path):
    (tmp_path / "cluster-run").mkdir()
    on_own_disk = tmp_path / "on-own-disk"
    on_own_disk.write_text(
        f"""#!/bin/sh
        disk={tmp_path}/disk-$(hostname); mkdir -p $disk
        exec unshare -m sh -c "mount --bind $disk {tmp_path}/cluster-run && exec {DTRAIN} agent"
        """
    )
    on_own_disk.chmod(0o755)
    workload = WORKLOADS["worker"]
    flags = ["--hosts=n[1-3]", "--nnodes=2", f"--remote-dtrain={on_own_disk}"]
    job = launch_on("head", *flags, *workload.arguments)
    await_copy(job)
    job.wait_for(lambda: len(job.events("node_joined")) == 3, "the spare")
    cluster.kill_everything_on("n1")
    shutil.rmtree(tmp_path / "disk-n1-unresolvable")
    await_copy(job, attempt=1)
    job.signal(signal.SIGTERM)
    saved = job.finish(143).events("checkpoint_saved")[-1]
    assert saved["host"] == "n3"
    arguments = [*workload.arguments, *workload.ending_after(saved["step"] + 3)]
    shutil.copytree(
        tmp_path / "disk-n3-unresolvable", job.run_dir, symlinks=True, dirs_exist_ok=True
    )
    ended = launch(2, "--resume", *arguments, run_dir=job.run_dir).finish()
    workload.assert_same(ended, launch(2, *arguments).finish(), 2)
