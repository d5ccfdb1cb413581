"""Nodes die, reboot and are cut off at random. scripts/soak runs this with many more losses."""

import contextlib
import glob
import os
import random
import time

import pytest
from cluster import Cluster, why_no_cluster
from etcd import Etcd
from fleet import Fleet, last_attempt
from harness import wait_until
from workloads import WORKLOADS, assert_no_bit_changed

pytestmark = pytest.mark.skipif(why_no_cluster() is not None, reason=str(why_no_cluster()))
LOSSES = int(os.environ.get("DTRAIN_TEST_LOSSES", "6"))
SEED = int(os.environ.get("DTRAIN_TEST_SEED", "1"))
HOSTS = ["n1", "n2", "n3"]


class Job:
    """Two nodes and a spare, each on a network and a disk of its own."""

    def __init__(self, start, folder, cluster, workload):
        self._cluster = cluster
        self._etcd = Etcd(start, cluster.address["head"], cluster.enter("head"))
        flags = ["--heartbeat-timeout=3", f"--max-restarts={2 * LOSSES}", "--shutdown-timeout=2"]
        self.fleet = Fleet(start, folder, *flags, *workload.arguments, etcd=self._etcd)
        self.nodes = {}
        for host in HOSTS:
            self.boot(host)

    def boot(self, host, disk=None):
        self.nodes[host] = self.fleet.add(prefix=self._cluster.enter(host), disk=disk)

    def has_checkpoint_without(self, host):
        others = (node.run_dir for name, node in self.nodes.items() if name != host)
        patterns = ("checkpoints/*/manifest.json", "copies/*/*/manifest.json")
        return any(glob.glob(f"{run}/{pattern}") for run in others for pattern in patterns)

    def leader(self):
        """Its host, or None."""
        addresses = self._etcd.notice(f"/dtrain/{self.fleet.name}/notice").get("addresses")
        return next((host for host in HOSTS if addresses == [self._cluster.address[host]]), None)

    def wait_for(self, condition, what):
        def is_met():
            for node in self.fleet.nodes:
                assert node.process.poll() is None, f"a node ended before {what}:\n{node.stderr}"
            leader = self.leader()
            return leader and condition(self.nodes[leader])

        wait_until(is_met, what)

    def await_event(self, names, host, since):
        def has_come(leader):
            events = [event for name in names for event in leader.events(name)]
            return any(one["host"].startswith(host) and one["time"] > since for one in events)

        self.wait_for(has_come, f"{names} of {host}")

    def await_copy(self):
        def has_copy(leader):
            failed, copied = (
                {event["attempt"] for event in leader.events(name)}
                for name in ("attempt_failed", "copy_ready")
            )
            return last_attempt(leader) in copied - failed

        self.wait_for(has_copy, "a copy of the state")


@pytest.mark.timeout(300 + 30 * LOSSES)
@pytest.mark.parametrize("kind", os.environ.get("DTRAIN_TEST_WORKLOADS", "worker").split())
def test_random_losses_of_nodes_change_no_bit(start, launch, tmp_path_factory, tmp_path, kind):
    dice = random.Random(SEED)
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("ssh"), HOSTS)) as cluster:
        cluster.start()
        job = Job(start, tmp_path, cluster, WORKLOADS[kind])
        for host in HOSTS:
            job.await_event(["node_joined"], host, since=0)
        job.wait_for(lambda leader: leader.events("checkpoint_copied"), "a checkpoint")
        faults = []
        for loss in range(LOSSES):
            # The moment is the test's input. Most come before the job has trained again.
            if loss % 5 == 4:
                job.await_copy()
            time.sleep(dice.uniform(0, 0.5))
            leader = job.leader()
            host = leader if loss % 2 == 0 else dice.choice(HOSTS)
            fault = ("wiped", "cut off", "rebooted")[loss % 3]
            if fault == "wiped" and not job.has_checkpoint_without(host):
                fault = "rebooted"
            since = time.time()
            if fault == "cut off":
                cluster.cut_off(host)
                job.await_event(["node_lost", "coordinator_replaced"], host, since)
                time.sleep(dice.uniform(0, 1))
                cluster.reconnect(host)
            else:
                job.fleet.lose(job.nodes[host], keeps_disk=fault == "rebooted")
                time.sleep(dice.uniform(0, 1))
                job.boot(host, job.nodes[host].run_dir.parent)
            job.await_event(["node_joined"], host, since)
            faults.append((fault, host == leader))
        job.await_copy()
        coordinator = job.nodes[job.leader()]
        assert_no_bit_changed(launch, WORKLOADS[kind], coordinator, ranks=2)
    attempts = [event["attempt"] for event in coordinator.events("attempt_started")]
    assert attempts == list(range(len(attempts)))
    assert len(coordinator.events("coordinator_replaced")) >= sum(was for _, was in faults) > 0
    print(f"{kind}:", {one: faults.count(one) for one in set(faults)}, len(attempts), "attempts")
