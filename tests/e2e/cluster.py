"""Hosts in network namespaces, each with a real sshd. This machine's own is untouched."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import psutil
from harness import wait_until

SSHD = "/usr/sbin/sshd"
NFT = "/usr/sbin/nft"


def why_no_cluster():
    missing = [tool for tool in (SSHD, NFT, "ssh", "ssh-keygen", "ip") if not shutil.which(tool)]
    if missing:
        return f"needs {', '.join(missing)}"
    if (
        os.geteuid() != 0
        or subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode
    ):
        return "network namespaces are not allowed here"
    return None


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, **options
    ).stdout


class Cluster:
    """`head` has the bridge. The hosts' own names resolve nowhere, and ssh knows them by alias."""

    def __init__(self, folder, names):
        self._folder = folder
        self._prefix = f"dtrain-{uuid.uuid4().hex[:8]}-"
        self._namespaces = []
        self._servers = {}
        self.address = {name: f"10.77.0.{n}" for n, name in enumerate(["head", *names], start=1)}

    def start(self):
        self._write_ssh_files()
        for name, address in self.address.items():
            run("ip", "netns", "add", self._prefix + name)
            self._namespaces.append(name)
            self._ip(name, "link set lo up")
            if name == "head":
                self._ip(name, "link add net0 type bridge")
            else:
                self._ip(
                    "head",
                    f"link add to-{name} type veth peer name net0 netns {self._prefix}{name}",
                )
                self._ip("head", f"link set to-{name} master net0 up")
            self._ip(name, f"address add {address}/24 dev net0")
            self._ip(name, "link set net0 up")
        for name in self._namespaces[1:]:
            self._start_sshd(name)

    def _ip(self, name, command):
        run("ip", "-n", self._prefix + name, *command.split())

    def _write_ssh_files(self):
        folder = self._folder
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
            f"StrictModes no\nUsePAM yes\nPasswordAuthentication no\nSetEnv HOME={folder}\n"
        )
        aliases = "".join(
            f"Host {name}\n HostName {address}\n" for name, address in self.address.items()
        )
        (folder / "ssh_config").write_text(
            f"{aliases}Host *\n IdentityFile {folder}/user_key\n"
            f" UserKnownHostsFile {folder}/known_hosts\n"
        )
        # The real ssh, reading our file in place of ~/.ssh/config.
        (folder / "ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n'
        )
        (folder / "ssh").chmod(0o755)
        self.environment = {"PATH": f"{folder}:{os.environ['PATH']}"}

    def _start_sshd(self, name):
        Path("/run/sshd").mkdir(exist_ok=True)
        log = self._folder / f"{name}.log"
        log.touch()
        command = [*self.enter(name), SSHD, "-D", "-E", log, "-f", self._folder / "sshd_config"]
        self._servers[name] = subprocess.Popen(command)
        wait_until(lambda: "listening" in log.read_text(), f"the sshd of {name}")

    def enter(self, name):
        """The prefix of a command that runs on that host."""
        rename = f'hostname {name}-unresolvable && exec "$@"'
        return [
            "ip",
            "netns",
            "exec",
            self._prefix + name,
            "unshare",
            "--uts",
            "sh",
            "-c",
            rename,
            "-",
        ]

    def pids(self, name):
        """All that runs on that host, but for its sshd."""
        found = set(map(int, run("ip", "netns", "pids", self._prefix + name).split()))
        return found - {server.pid for server in self._servers.values()}

    def names_on(self, name):
        pids = self.pids(name)
        return [p.info["name"] for p in psutil.process_iter(["name"]) if p.pid in pids]

    def kill_everything_on(self, name):
        for pid in self.pids(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def cut_off(self, name):
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} net0 drop; }}\n"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        run(*self.enter(name), NFT, "-f", "-", input=f"table inet cut {{\n{chains}}}\n")

    def reconnect(self, name):
        run(*self.enter(name), NFT, "delete", "table", "inet", "cut")

    def close(self):
        for server in self._servers.values():
            server.kill()
            server.wait()
        for name in self._namespaces:
            self.kill_everything_on(name)
            run("ip", "netns", "delete", self._prefix + name)
