"""A real SLURM in a sandbox: the controller and login node `ctl`, and the nodes `n1` to `n3`."""

import contextlib
import os
import time

from harness import ROOT
from sandbox import Sandbox, why_no_sandbox

SLURM = ROOT / ".cache" / "slurm"
NODES = ["n1", "n2", "n3"]
# As root, SLURM would change the groups of each task, which a user namespace does not allow.
AS_USER = ["unshare", "--user", "--map-user=1", "--map-group=1"]

CONFIG = """
ClusterName=test
SlurmctldHost=ctl
SlurmUser=daemon
SlurmdUser=daemon
PluginDir={plugins}
AuthType=auth/none
CredType=cred/none
# A requeued job waits for this long.
AuthInfo=cred_expire=5
MailProg=/bin/true
MpiDefault=none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/ctl.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
NodeName=n[1-3] CPUs=2
PartitionName=main Nodes=n[1-3] Default=YES State=UP
"""


def why_no_slurm():
    return why_no_sandbox() if SLURM.is_dir() else "needs scripts/get-schedulers"


@contextlib.contextmanager
def running_slurm(folder):
    with Sandbox(folder, ["ctl", *NODES]) as sandbox:
        yield Slurm(sandbox)


class Slurm:
    def __init__(self, sandbox):
        self._sandbox = sandbox
        folder = sandbox.folder
        (plugins,) = SLURM.glob("lib/*/slurm-wlm")
        (folder / "state").mkdir()
        (folder / "spool").mkdir()
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, plugins=plugins))
        self._prefix = [
            "env",
            f"SLURM_CONF={folder}/slurm.conf",
            f"LD_LIBRARY_PATH={plugins.parent}:{plugins}",
            f"PATH={SLURM}/bin:{SLURM}/sbin:{os.environ['PATH']}",
            *AS_USER,
        ]
        for host in sandbox.address:
            sandbox.publish(host, host)
        sandbox.start_daemon("slurmctld", "ctl", *self._prefix, "slurmctld", "-D")
        for node in NODES:
            slurmd = ["slurmd", "-D", "-d", SLURM / "sbin" / "slurmstepd"]
            sandbox.start_daemon(node, node, *self._prefix, *slurmd)
        states = [*self._prefix, "sinfo", "--noheader", "--format=%T %D"]
        sandbox.wait_for(lambda: sandbox.run("ctl", *states).stdout == "idle 3\n", "idle nodes")

    def enter(self, folder, host="ctl"):
        """The prefix of a user's command that runs in that folder."""
        return [*self._sandbox.enter(host, folder), *self._prefix]

    def run(self, *command, host="ctl"):
        """Runs a short command, such as `scontrol suspend ID`, and returns its output."""
        result = self._sandbox.run(host, *self._prefix, *command)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def fail(self, node):
        """All on it ends at once. SLURM is told so, where it would take minutes to find out."""
        self._sandbox.run("ctl", "sh", "-c", f"kill -KILL $(ip netns pids {node})")
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=killed")

    def show(self, job, field):
        """A field of squeue's --Format, such as State or RestartCnt."""
        # Tests poll this, and without a pause squeue would take a core from the job.
        time.sleep(0.1)
        return self.run("squeue", "--noheader", "--states=all", "-j", job, f"--Format={field}")
