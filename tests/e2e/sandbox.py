"""Hosts on a bridge, inside a user namespace. It needs no root, and nothing in it outlives it.

Each host has its own name and network stack. All share this machine's files and processors.
"""

import os
import shutil
import subprocess

from harness import wait_until

NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork"]
NAMESPACES += ["--mount-proc", "--kill-child"]

BOOT = """
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
ip link add bridge0 up type bridge
while (($#)); do
  ip netns add $1
  ip link add to-$1 up master bridge0 type veth peer name net0 netns $1
  printf '%s\\n' 'link set lo up' "address add $2/24 dev net0" 'link set net0 up' |
    nsenter --net=/run/netns/$1 ip -batch -
  shift 2
done
touch booted
# As the namespace's first process, this shell reaps all orphans.
sleep infinity &
wait
"""


def why_no_sandbox():
    if not shutil.which("ip"):
        return "needs ip"
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        return "user namespaces are not allowed here"
    return None


class Sandbox:
    def __init__(self, folder, hosts):
        self.folder = folder
        self.address = {name: f"10.78.0.{n}" for n, name in enumerate(hosts, start=1)}
        self._daemons = {}
        self.forget_names()

    def __enter__(self):
        words = [word for pair in self.address.items() for word in pair]
        until_we_end = ["setpriv", "--pdeathsig=KILL"]
        self._spawn("init", [*until_we_end, *NAMESPACES, "bash", "-ec", BOOT, "-", *words])
        self.wait_for((self.folder / "booted").exists, "the namespaces")
        return self

    def __exit__(self, *_):
        self._daemons["init"].kill()
        for daemon in self._daemons.values():
            daemon.wait()

    def forget_names(self):
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n")

    def publish(self, host, name):
        """From now on that name resolves to the host."""
        with (self.folder / "hosts").open("a") as hosts:
            hosts.write(f"{self.address[host]} {name}\n")

    def enter(self, host, folder):
        """The prefix of a command that runs in that folder on that host."""
        own = f"/proc/{self._daemons['init'].pid}/ns"
        namespaces = [f"--user={own}/user", f"--mount={own}/mnt", f"--pid={own}/pid_for_children"]
        return [
            *["nsenter", "--preserve-credentials", *namespaces],
            *["nsenter", f"--net=/run/netns/{host}", "unshare", "--uts"],
            *["sh", "-c", f'hostname {host} && cd "$0" && exec "$@"', folder],
        ]

    def start_daemon(self, name, host, *command):
        self._spawn(name, [*self.enter(host, self.folder), *command])

    def _spawn(self, name, command):
        with (self.folder / f"{name}.log").open("w") as log:
            self._daemons[name] = subprocess.Popen(command, **self._options(stdout=log, stderr=log))

    def run(self, host, *command):
        words = [*self.enter(host, self.folder), *map(str, command)]
        return subprocess.run(words, **self._options(capture_output=True, text=True))

    def _options(self, **more):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        return {"cwd": self.folder, "env": environment, "stdin": subprocess.DEVNULL, **more}

    def wait_for(self, condition, what):
        def met_or_dead():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, (self.folder / f"{name}.log").read_text()[-5000:]
            return condition()

        return wait_until(met_or_dead, what)
