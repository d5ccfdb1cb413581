"""Standard streams: pipes, terminals, slow and absent readers, and torchrun's log options."""

import os
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from harness import DTRAIN, wait_until

MEBIBYTE = 1 << 20
SPEAK = "echo out$RANK; echo err$RANK >&2"


def test_a_line_of_a_mebibyte_arrives_whole_and_a_longer_one_is_marked(python):
    source = f"""
        import os
        digit = os.environ["RANK"].encode()
        for size in ({MEBIBYTE}, {MEBIBYTE + 1024}):
            for _ in range(size // 1024):
                os.write(1, digit * 1024)
            os.write(1, b"\\n")
    """
    lines = python(3, source).finish().stdout.splitlines()
    expected = [
        line
        for digit in "012"
        for line in (digit * MEBIBYTE, digit * MEBIBYTE + " [dtrain: line continues]", digit * 1024)
    ]
    assert sorted(map(hash, lines)) == sorted(map(hash, expected))


def test_lines_stay_whole_when_both_streams_share_a_pipe(python):
    source = """
        import os, sys
        for _ in range(300):
            print("o" * 9000, os.environ["RANK"])
            print("e" * 9000, os.environ["RANK"], file=sys.stderr)
    """
    job = python(3, source, "--tee=3", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = job.process.stdout.read().decode().splitlines()
    job.finish()
    assert len(lines) == 1800
    assert set(lines) == {f"[default{r}]:{c * 9000} {r}" for r in range(3) for c in "oe"}


def test_any_bytes_pass_unchanged(launch, tmp_path):
    data = os.urandom(200_000) + b"\xff\r"
    (tmp_path / "data").write_bytes(data)
    assert launch(1, "--no-python", "cat", "data").finish().stdout_bytes == data


def is_blocked_writing(pid):
    with open(f"/proc/{pid}/io") as counters:
        written = counters.read()
    return psutil.Process(pid).status() == psutil.STATUS_SLEEPING and written


def wait_until_blocked(job, rank):
    """Until the rank sleeps, and its count of written bytes has stood still for a while."""
    seen = []

    def stands_still():
        seen.append(is_blocked_writing(job.pid_of(rank)))
        return seen[-1] and seen[-30:] == [seen[-1]] * 30

    wait_until(stands_still, "the rank to block")


def test_a_slow_reader_loses_nothing_and_is_no_hang(launch):
    job = launch(2, "--hang-timeout=0.2", "--no-python", "seq", 1_000_000, stdout=subprocess.PIPE)
    wait_until_blocked(job, 0)
    assert psutil.Process(job.process.pid).memory_info().rss < 16 * MEBIBYTE
    assert len(job.process.stdout.read().splitlines()) == 2_000_000
    assert job.finish().stderr == ""


@pytest.mark.parametrize("ending", ["failure", "signal"])
def test_a_blocked_stdout_does_not_stall_supervision(launch, ending):
    job = launch(2, "--shutdown-timeout=1", "--no-python", "yes", stdout=subprocess.PIPE)
    wait_until_blocked(job, 1)
    os.kill(job.pid_of(1) if ending == "failure" else job.process.pid, signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert job.summary["status"] == ("failed" if ending == "failure" else "stopped")
    assert "nothing reads stdout" in job.stderr


def test_a_flood_without_newlines_neither_stalls_nor_grows(shell):
    job = shell(2, "exec cat /dev/zero", "--log-dir=/dev/null", stdout=subprocess.DEVNULL)
    launcher = psutil.Process(job.process.pid)
    wait_until(lambda: launcher.io_counters().write_chars > 300 * MEBIBYTE, "the flood")
    assert launcher.memory_info().rss < 32 * MEBIBYTE
    os.kill(job.pid_of(1), signal.SIGKILL)
    assert job.finish(128 + signal.SIGKILL).summary["root_cause"]["rank"] == 1


@pytest.mark.parametrize("sink", ["closed pipe", "/dev/full"])
def test_output_that_cannot_be_written_is_reported_and_logged(launch, sink):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe, open("/dev/full", "wb") as full:
        job = launch(2, "--no-python", "seq", 100_000, stdout=full if sink == "/dev/full" else pipe)
    assert "lost 1177790 bytes of output" in job.finish().stderr
    assert (job.run_dir / "logs/attempt_0/1/stdout.log").read_text().endswith("\n100000\n")


def test_a_log_that_cannot_be_written_does_not_stop_the_job(launch):
    job = launch(
        1, "--no-python", "seq", 100_000, prefix=["prlimit", "--fsize=4096"], stdout=subprocess.PIPE
    )
    assert job.process.stdout.read().endswith(b"\n100000\n")
    assert "the rest of this log is lost" in job.finish().stderr


def test_python_runs_without_the_probe_where_files_must_be_tiny(launch):
    flags = ["--max-restarts=1", "--no-python", sys.executable, "-c", "print(42)"]
    job = launch(1, *flags, prefix=["prlimit", "--fsize=4096"]).finish()
    assert job.stdout == "42\n"
    assert "without the probe, since `ulimit -f`" in job.stderr


@pytest.mark.parametrize(
    ("flags", "reader"), [([], 0), (["--stdin-rank=2"], 2), (["--stdin-rank=none"], -1)]
)
def test_stdin_goes_to_one_rank(shell, flags, reader):
    job = shell(3, "echo $RANK $(wc -l)", *flags, stdin=subprocess.PIPE)
    job.process.communicate(b"line\n" * 1000)
    assert sorted(job.finish().stdout.splitlines()) == [
        f"{r} {1000 * (r == reader)}" for r in range(3)
    ]


DEBUGGED = """
    import os
    secret = 6 * 7
    if os.environ["RANK"] == "0":
        breakpoint()
    print("done", os.environ["RANK"])
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_pdb_works_on_a_terminal(python, terminal, method):
    job = python(2, DEBUGGED, "--start-method", method, light=True, **terminal.popen_options())
    terminal.wait_for("[default1]:done 1")
    wait_until(lambda: terminal.screen()[-1] == "[default0]:(Pdb)", "the prompt")
    terminal.type("p secret\n")
    terminal.wait_for("42")
    terminal.type("c\n")
    terminal.finish(job)
    assert "[default0]:(Pdb) p secret" in terminal.screen()


def test_pdbs_prompt_shows_in_a_pipe(python):
    job = python(2, DEBUGGED, stdin=subprocess.PIPE)
    job.wait_for_output("(Pdb) ")
    job.process.communicate(b"p secret\nc\n")
    assert "42" in job.finish().stdout


def test_the_terminal_gets_its_echo_back(shell, terminal):
    terminal.finish(shell(1, "stty -echo; kill -KILL $$", **terminal.popen_options()), 137)
    assert termios.tcgetattr(terminal.slave)[3] & termios.ECHO


def test_ranks_see_a_terminal_and_follow_its_width(python, terminal):
    source = """
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print("\\x1b[31mred\\x1b[0m", sys.stderr.isatty(), os.get_terminal_size().columns)
        signal.sigwait([signal.SIGWINCH])
        for percent in (10, 50, 100):
            print(f"\\r{percent}% of {os.get_terminal_size().columns}", end="", file=sys.stderr)
    """
    job = python(2, source, **terminal.popen_options())
    for rank in "01":
        terminal.wait_for(f"[default{rank}]:red True 109")
    terminal.resize(61)
    terminal.finish(job)
    assert "\x1b[31mred" in terminal.raw()
    assert sorted(terminal.screen()[2:]) == ["", "[default0]:100% of 50", "[default1]:100% of 50"]


def test_redirects_and_tee_with_torchruns_layout(shell, tmp_path):
    job = shell(3, SPEAK, "--log-dir=logs", "--rdzv-id=job7", "-r", "0:3,1:1", "-t", "0:1").finish()
    assert sorted(job.stdout.split()) == ["[default0]:out0", "out2"]
    assert sorted(job.stderr.split()) == ["err1", "err2"]
    (attempt,) = tmp_path.glob("logs/job7_*/attempt_0")
    assert (attempt / "0" / "stderr.log").read_text() == "err0\n"
    assert (attempt / "1" / "stdout.log").read_text() == "out1\n"


def test_redirected_logs_are_kept_and_named(start, tmp_path):
    job = start(DTRAIN, "launch", "--redirects=3", "--no-python", "echo", "hello").finish()
    (log,) = tmp_path.glob("tmp/*/logs/attempt_0/0/stdout.log")
    assert (job.stdout, log.read_text()) == ("", "hello\n")
    assert str(log.parents[2]) in job.stderr


def test_filters_and_the_prefix_template(shell):
    flags = [
        "--tee=3",
        "--role=coach",
        "--local-ranks-filter=0,2",
        "--duplicate-stdout-filters=t2,a,,b",
    ]
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name} ${rank}> "}
    job = shell(3, SPEAK + "; [ $RANK != 0 ] || echo a,b", *flags, env=template).finish()
    assert sorted(job.stdout.splitlines()) == ["<coach 0> a,b", "<coach 0> out0", "<coach 2> out2"]
    logs = job.run_dir / "logs" / "attempt_0"
    assert sorted((logs / "filtered_stdout.log").read_text().splitlines()) == [
        "<coach 0> a,b",
        "<coach 2> out2",
    ]
    assert (logs / "1" / "stdout.log").read_text() == "out1\n"
