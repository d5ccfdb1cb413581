"""Signals and survivors. `finish` fails if any process of the job is left."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from cluster import Cluster, why_no_cluster
from harness import PROGRAMS, SMOKE, is_alive, wait_until

# Each rank leaves a plain child, and a double-forked one in its own session that ignores SIGTERM.
BREED = """
    sleep 1000 &
    (setsid bash -c 'trap "" TERM; touch ready$RANK; while :; do sleep 1000; done' &)
    until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.01; done
    echo up
"""
IDLE = "while :; do sleep 0.05; done"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("exit 0", 0), ("[ $RANK = 0 ] && exit 3; wait", 3)],
    ids=["success", "failure"],
)
def test_nothing_outlives_the_job_and_other_jobs_are_untouched(shell, ending, status):
    bystander = shell(1, "setsid sleep 1000 & echo up; exec sleep 1000")
    bystander.wait_for_output("up")
    before = bystander.processes()
    job = shell(2, BREED + ending, "--shutdown-timeout=1").finish(status)
    assert "left behind" in job.stderr
    assert all(map(is_alive, before))


def test_nothing_outlives_a_signal(shell):
    job = shell(2, BREED + "wait", "--shutdown-timeout=0.5")
    job.wait_for_output("up", 2)
    job.signal(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)


@pytest.mark.parametrize("victim", ["launcher", "process group", "keeper"])
def test_nothing_outlives_a_sigkill(shell, victim):
    job = shell(2, BREED + "trap '' TERM; wait", "--shutdown-timeout=1000", start_new_session=True)
    job.wait_for_output("up", 2)
    keeper = psutil.Process(job.pid_of(0)).ppid()
    os.kill(
        {"launcher": job.process.pid, "process group": -job.process.pid, "keeper": keeper}[victim],
        9,
    )
    wait_until(lambda: not job.processes(), "every process to end")
    job.finish(1 if victim == "keeper" else -signal.SIGKILL)


def kill_the_keeper(job):
    """Returns what the ranks had started."""
    job.wait_for_output("up", 2)
    keeper = psutil.Process(job.pid_of(0)).parent()
    below = keeper.children(recursive=True)
    assert (keeper.name(), len(below) >= 6) == ("dtrain-keeper", True)
    keeper.kill()
    return below


def test_nothing_outlives_the_keeper_of_a_listed_host(shell):
    job = shell(2, BREED + "wait", "--hosts=localhost:2")
    kill_the_keeper(job)
    job.finish(1)


@pytest.mark.skipif(why_no_cluster() is not None, reason=str(why_no_cluster()))
def test_nothing_outlives_the_keeper_of_a_host_behind_ssh(shell, tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("ssh"), ["n1"])) as hosts:
        hosts.start()
        place = {"prefix": hosts.enter("head"), "env": hosts.environment}
        job = shell(2, BREED + "wait", "--hosts=n1:2", **place)
        below = kill_the_keeper(job)
        job.finish(1)
        assert not any(map(is_alive, below))
        wait_until(lambda: not hosts.pids("n1"), "the host to have no process")


@pytest.fixture
def as_pid_1(start):
    """Words that start a command as the first process of a container."""
    words = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if start(*words, "true").process.wait() != 0:
        pytest.skip("needs PID namespaces")
    return words


def first_process(job):
    return job.wait_for(psutil.Process(job.process.pid).children, "the container")[0]


def test_as_pid_1_orphans_are_reaped_and_signals_reach_the_ranks(shell, start, as_pid_1):
    script = f"trap 'echo asked' USR1; trap 'echo saved; exit' TERM; echo up; {IDLE} 2>/dev/null"
    job = shell(2, script, prefix=as_pid_1)
    job.wait_for_output("up", 2)
    init = first_process(job)
    before = set(init.children())
    # As after `kubectl exec`, the orphan does not descend from the keeper.
    enter = ["nsenter", f"--target={init.pid}", "--user", "--pid", "--preserve-credentials"]
    assert start(*enter, "sh", "-c", "sleep 1000 &").process.wait() == 0
    (orphan,) = set(init.children()) - before
    orphan.kill()
    wait_until(lambda: not orphan.is_running(), "the orphan to be reaped")
    init.send_signal(signal.SIGUSR1)
    job.wait_for_output("asked", 2)
    init.terminate()
    assert job.finish(128 + signal.SIGTERM).stdout.count("saved") == 2


def test_as_pid_1_the_status_is_kept_and_a_signal_needs_no_handler(shell, as_pid_1):
    shell(2, "exit 7", prefix=as_pid_1).finish(7)
    job = shell(1, f"echo up; {IDLE}", "--signals-to-handle=SIGINT", prefix=as_pid_1)
    job.wait_for_output("up")
    first_process(job).terminate()
    job.finish(128 + signal.SIGTERM)


@pytest.mark.skipif(os.geteuid() != 0, reason="this user has no privileges to drop")
def test_cleaning_up_needs_no_privileges(shell):
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
    shell(2, BREED, "--shutdown-timeout=0.2", prefix=drop).finish()


def test_a_killed_launcher_takes_its_template_and_forked_ranks_along(launch):
    job = launch(2, SMOKE, "train.epochs=100000")
    job.wait_for_output("step 1/")
    job.signal(signal.SIGKILL)
    wait_until(lambda: not job.processes(), "every process to end")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_ranks_get_the_signal_and_time_to_save(shell, number):
    script = f"trap 'sleep 0.3; echo saved; exit' {number.name}; echo up; {IDLE} 2>/dev/null"
    job = shell(2, script, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    job.wait_for_output("up", 2)
    job.signal(number)
    assert job.finish(128 + number).stdout.count("saved") == 2
    assert len(job.stderr.splitlines()) == 1


def test_the_grace_period_also_applies_after_a_failure(shell):
    script = (
        f"trap '' TERM; touch $RANK; [ $RANK = 0 ] && {IDLE}; until [ -e 0 ]; do :; done; exit 4"
    )
    job = shell(2, script, "--shutdown-timeout=0.2").finish(4)
    assert "rank 0 did not end within 0.2 s" in job.stderr


def test_a_second_ctrl_c_kills_at_once(shell):
    job = shell(2, BREED + f"trap '' INT TERM; echo deaf; {IDLE}", "--shutdown-timeout=1000")
    job.wait_for_output("deaf", 2)
    job.signal(signal.SIGINT)
    job.wait_for_output("stopping on SIGINT")
    time.sleep(0.05)  # any sooner counts as the same key press
    job.signal(signal.SIGINT)
    job.finish(128 + signal.SIGINT)


def test_user_signals_reach_the_ranks_but_not_their_children(shell, tmp_path):
    script = """
        trap 'echo got 1' USR1; trap 'echo got 2' USR2
        sleep 1000 &
        echo up
        until [ -e done ]; do sleep 0.05; done
        kill $!; wait $!; [ $? = 143 ]
    """
    job = shell(2, script)
    job.wait_for_output("up", 2)
    for number in "12":
        job.signal(getattr(signal, f"SIGUSR{number}"))
        job.wait_for_output(f"got {number}", 2)
    (tmp_path / "done").touch()
    job.finish()


def test_our_worker_trains_on_through_a_user_signal(launch):
    job = launch(2, SMOKE, "train.epochs=10")
    job.wait_for_output("step 1/")
    job.signal(signal.SIGUSR1)
    job.finish()


def test_a_listed_user_signal_ends_the_job(shell):
    job = shell(
        2, f"trap 'echo saved; exit' USR1; echo up; {IDLE}", "--signals-to-handle=SIGTERM,SIGUSR1"
    )
    job.wait_for_output("up", 2)
    job.signal(signal.SIGUSR1)
    assert job.finish(128 + signal.SIGUSR1).stdout.count("saved") == 2


def test_nohup_is_respected(shell, tmp_path):
    job = shell(2, "trap 'exit' USR1; kill -HUP $$; echo up; " + IDLE, prefix=["nohup"])
    job.wait_for_output("up", 2)
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)
    job.finish()


def test_a_rank_starts_with_a_clean_slate(launch):
    def printed(*command):
        prefix = ["prlimit", "--nofile=777:", "env", "--default-signal", "--ignore-signal=INT"]
        return launch(1, "--no-python", *command, prefix=prefix).finish().stdout.split()

    # Not through a shell, which blocks signals while it starts a command.
    masks = printed("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status")
    assert masks == ["SigBlk:", "0" * 16, "SigIgn:", "0" * 16]
    assert printed("sh", "-c", "ls /proc/$$/fd; ulimit -n") == ["0", "1", "2", "777"]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_200_restarts_leak_nothing(python, tmp_path, method):
    source = """
        import os, signal, subprocess, time
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if os.environ["RANK"] == "0":
            time.sleep(1000)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        if attempt in (20, 220):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            print("measure", attempt)
            signal.sigwait([signal.SIGUSR2])
        raise RuntimeError("x" * 2000)
    """
    flags = ["--max-restarts=220", "--max-backoff=0", "--start-method", method]
    job = python(2, source, *flags, light=True)

    def measure(attempt):
        job.wait_for_output(f"measure {attempt}\n")
        launcher = psutil.Process(job.process.pid)
        everyone = [launcher, *launcher.children(recursive=True)]
        ranks = {job.pid_of(0, attempt), job.pid_of(1, attempt)}
        lasting = [p for p in everyone if p.pid not in ranks and p.ppid() not in ranks]
        found = (
            len(everyone),
            [(p.num_fds(), p.num_threads()) for p in lasting],
            sum(p.memory_info().data for p in lasting),
        )
        os.kill(job.pid_of(1, attempt), signal.SIGUSR2)
        return found

    early, late = measure(20), measure(220)
    assert late[:2] == early[:2]
    assert late[2] - early[2] < 512 << 10
    job.finish(1)


def test_a_restarted_ddp_job_never_meets_a_dead_peers_address(launch):
    job = launch(2, "--max-restarts=2", PROGRAMS / "faulty_ddp.py", "1:raise:2").finish()
    assert job.summary["restarts"] == 1
