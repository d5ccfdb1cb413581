"""One launcher for many hosts, with a stand-in for ssh that runs each agent on this machine."""

import re
import signal
import subprocess
import sys

import psutil
import pytest
from harness import DTRAIN, ROOT, SMOKE, wait_until

FAKE_SSH = """#!/bin/sh
echo "$@" >> ssh-calls
case $1 in
  down) echo "ssh: connect to host down port 22: No route to host" >&2; exit 255 ;;
  rebooting) [ -e off ] && exit 255 ;;
  bare) exec sh -c "/nowhere/dtrain agent" ;;
  silent) exec sleep 1000 ;;
  future) head -c8 >/dev/null; printf '\\143\\0\\0\\0\\0\\0\\0\\0' | sh -c "$2"; exit ;;
esac
echo "Welcome to $1"
cd /
exec env -i PATH="$PATH" DTRAIN_TEST_JOB="$DTRAIN_TEST_JOB" TMPDIR="$TMPDIR" \
  CUDA_VISIBLE_DEVICES=4,5,6 sh -c "exec $2"
"""
FOREVER = "echo up; exec sleep 1000"


@pytest.fixture
def on_hosts(start, tmp_path):
    ssh = tmp_path / "fake ssh"
    ssh.write_text(FAKE_SSH)
    ssh.chmod(0o755)

    def launch_job(hosts, *arguments, **options):
        (tmp_path / "hosts").write_text(hosts)
        flags = [
            "--hostfile=hosts",
            f"--ssh-command='{ssh}'",
            "--master-addr=127.0.0.1",
            "--run-dir=run",
        ]
        return start(DTRAIN, "launch", *flags, *arguments, run_dir=tmp_path / "run", **options)

    return launch_job


def bash(script):
    return ["--no-python", "bash", "-c", script]


def test_file_order_decides_ranks_and_slots_index_the_visible_devices(on_hosts, tmp_path):
    script = "echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $CUDA_VISIBLE_DEVICES $(pwd -P)"
    job = on_hosts("me@z slots=3\nunused\na:1\n", "--exclude=z:1@unused", *bash(script)).finish()
    expected = ["0 0 0 3 4,6", "1 1 0 3 4,6", "2 0 1 3 4"]
    assert sorted(job.stdout.splitlines()) == [f"{line} {tmp_path}" for line in expected]
    assert {e["rank"]: e["host"] for e in job.events("worker_started")} == {0: "z", 1: "z", 2: "a"}
    assert sorted((tmp_path / "ssh-calls").read_text().splitlines()) == [
        f"a {DTRAIN} agent",
        f"me@z {DTRAIN} agent",
    ]
    assert job.stderr == ""


@pytest.mark.parametrize(("flags", "probe"), [(["--no-probe"], ""), ([], r"/proc/\d+/fd/\d+:")])
def test_arguments_and_variables_travel_as_data(on_hosts, flags, probe):
    nasty = "a b'; touch gone; $(id) \"\n*"
    passed = {
        "NCCL_DEBUG": nasty,
        "TORCH_HOME": "t",
        "PYTHONPATH": "p",
        "UNRELATED": "u",
        "MINE": "m",
    }
    script = 'printf "%s|" "$0" "$NCCL_DEBUG" $TORCH_HOME $PYTHONPATH $UNRELATED $MINE $GIVEN'
    flags = [*flags, "--env=MINE", "--env=GIVEN=g"]
    job = on_hosts("a", *flags, *bash(script), nasty, env=passed).finish()
    assert re.fullmatch(re.escape(f"{nasty}|{nasty}|t|") + probe + re.escape("p|m|g|"), job.stdout)


def test_rank_0_hosts_the_store_on_the_first_host_if_the_user_says_so(on_hosts, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); dist.barrier()\n"
        "print(os.environ['TORCHELASTIC_USE_AGENT_STORE'])"
    )
    asked = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    job = on_hosts("a\nb", "--no-python", sys.executable, "train.py", env=asked)
    assert job.finish().stdout == "False\n" * 2


def test_all_unfit_hosts_are_reported_together_and_no_rank_starts(on_hosts):
    hosts = "good\ndown\nbare\nsilent\nfuture\nsmall:4"
    job = on_hosts(hosts, "--rdzv-conf=join_timeout=3", *bash("echo ran")).finish(2)
    report = job.stderr[job.stderr.index("5 of 6 hosts") :].splitlines()[1:]
    signs = ["No route to host", "--remote-dtrain", "no answer", "protocol version", "no entry 3"]
    assert [line.split(":")[0].strip() for line in report] == hosts.replace(":4", "").split()[1:]
    assert all(sign in line for sign, line in zip(signs, report))
    assert job.stdout == ""


def test_a_host_lists_all_that_it_lacks(on_hosts, tmp_path):
    job = on_hosts("a", SMOKE, "data={format: idx, path: /no/data}").finish(2)
    assert "a: it has no data path '/no/data'" in job.stderr
    (tmp_path / "run").rename(tmp_path / "old")
    assert (
        "a: it has no program 'nothing'" in on_hosts("a", "--no-python", "nothing").finish(2).stderr
    )


def test_many_hosts_start_side_by_side_and_share_one_stream(on_hosts):
    lines = on_hosts("n[01-25]:2", *bash("printf '%09000d\\n' $RANK")).finish().stdout.splitlines()
    assert sorted(lines) == [f"{rank:09000}" for rank in range(50)]


def test_one_verdict_names_the_host(on_hosts):
    job = on_hosts(
        "a:2\nb:2", "--max-restarts=1", *bash("[ $RANK = 3 ] && exit 6; sleep 1000")
    ).finish(6)
    assert job.stderr.count("root cause: rank 3 on b") == job.stderr.count("restart 1 of 1") == 1


def test_the_keyboard_and_stacks_reach_any_host(on_hosts, start, terminal, tmp_path):
    (tmp_path / "ask.py").write_text(
        "import os, time\n"
        "print('hello', input('name? ')) if os.environ['RANK'] == '1' else print('up')\n"
        "time.sleep(1000)"
    )
    job = on_hosts("a:1\nb:1", "ask.py", **terminal.popen_options())
    terminal.wait_for("1]:name?")
    terminal.type("Ada\n")
    terminal.wait_for("hello Ada")
    terminal.wait_for("0]:up")
    stacks = start(DTRAIN, "stacks", job.run_dir).finish().stdout
    assert stacks == f'ranks 0-1:\n  File "{tmp_path}/ask.py", line 3 in <module>\n'


def test_stdin_and_user_signals_reach_remote_ranks(on_hosts):
    script = (
        "trap 'echo signalled; exit' USR1; echo $RANK read $(cat); while :; do sleep 0.05; done"
    )
    job = on_hosts("a:1\nb:2", "--stdin-rank=2", *bash(script), stdin=subprocess.PIPE)
    job.process.stdin.write(b"hello")
    job.process.stdin.close()
    job.wait_for_output("read", 3)
    job.signal(signal.SIGUSR1)
    assert job.finish().stdout.count("signalled") == 3
    assert "2 read hello" in job.stdout


def test_remote_ranks_see_the_launchers_terminal(on_hosts, terminal):
    terminal.finish(on_hosts("a\nb", *bash("[ -t 1 ] && echo yes"), **terminal.popen_options()))
    assert sorted(terminal.screen()) == ["", "[default0]:yes", "[default1]:yes"]


def test_a_killed_launcher_leaves_nothing_and_no_process_list_shows_the_job(on_hosts):
    secrets = {"DTRAIN_SECRET": "sesame", "TOKEN": "hush"}
    job = on_hosts("a\nb", "--env=TOKEN", *bash(FOREVER), env=secrets)
    job.wait_for_output("up", 2)
    shown = str([process.cmdline() for process in job.processes()])
    assert ("agent" in shown, "hush" in shown, "sesame" in shown) == (True, False, False)
    job.signal(signal.SIGKILL)
    wait_until(lambda: not job.processes(), "every process to end")


def test_a_model_predicts_on_several_hosts(on_hosts, predict):
    table = ROOT / "configs" / "pendulum.csv"
    on_hosts("a slots=2\nb\n", ROOT / "configs" / "table.yaml", "train.epochs=2").finish()
    hosts = ["--hostfile=hosts", "--ssh-command='./fake ssh'", "--master-addr=127.0.0.1"]
    shared, alone = (
        [float(row["prediction"]) for row in predict(*flags, "run", table)] for flags in (hosts, [])
    )
    assert (len(shared), shared) == (150, pytest.approx(alone, rel=1e-5))


def test_localhost_needs_no_ssh_and_a_dry_run_asks_no_host(start):
    job = start(DTRAIN, "launch", "--hosts=localhost:2", SMOKE, "train.epochs=1").finish()
    assert "2 ranks" in job.stdout
    plan = start(DTRAIN, "launch", "--dry-run", "--hosts=n[1-2].invalid:2", SMOKE).finish().stdout
    assert (plan.count("\nWORLD_SIZE=4"), plan.count("ssh -T")) == (4, 2)


def kill_agent_of(job, rank, attempt=0):
    keeper = psutil.Process(job.pid_of(rank, attempt)).parent()
    keeper.parent().kill()


def hosts_of(job, attempt):
    job.pid_of(0, attempt), job.pid_of(1, attempt)
    started = [event for event in job.events("worker_started") if event["attempt"] == attempt]
    return [event["host"] for event in sorted(started, key=lambda event: event["rank"])]


def test_a_spare_host_replaces_a_lost_one_which_is_dialled_again(on_hosts, tmp_path):
    script = "until [ -e done ]; do sleep 0.05; done"
    job = on_hosts("rebooting\nb\nspare\ndown\n", "--nnodes=2", *bash(script))
    assert hosts_of(job, attempt=0) == ["rebooting", "b"]
    job.wait_for(lambda: len(job.events("node_joined")) == 3, "the spare")
    job.wait_for_output("down is not ready, and will be dialled again: ssh: connect")
    (tmp_path / "off").touch()
    kill_agent_of(job, rank=0)
    assert hosts_of(job, attempt=1) == ["spare", "b"]
    job.wait_for_output("rebooting is not ready")
    (tmp_path / "off").unlink()
    job.wait_for_output("rebooting has joined, and stands by as a spare")
    kill_agent_of(job, rank=1, attempt=1)
    assert hosts_of(job, attempt=2) == ["spare", "rebooting"]
    (tmp_path / "done").touch()
    assert job.finish().summary["restarts"] == 0


def test_without_a_spare_a_restart_waits_for_the_host(on_hosts, tmp_path):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 1000"
    job = on_hosts("a\nb\n", "--max-restarts=1", *bash(script))
    kill_agent_of(job, rank=1)
    assert job.finish().summary["restarts"] == 1
    assert hosts_of(job, attempt=1) == ["a", "b"]
