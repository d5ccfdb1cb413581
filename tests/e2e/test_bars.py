"""Progress bars, and other programs that move the cursor, on a terminal that ranks share."""

import subprocess
import sys

import pytest
from harness import DTRAIN, wait_until

# These are the writes of tqdm(position=rank) and of tqdm.write. Files tell the ranks when to go on.
BARS = r"""
import os, pathlib, time
rank = int(os.environ["RANK"])
def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.01)
def show(text, position=rank):
    for part in ("\n" * position, "\r" + text, "\x1b[A" * position):
        os.write(2, part.encode())
if rank == 0:
    print("\n".join(f"keep me {i}" for i in range(10)))
wait_for("begin")
for step in range(21):
    show(f"rank {rank}: {step}/40")
if rank == 0:
    show(" " * 20 + "\r")
    print("a message")
    show("rank 0: 20/40")
wait_for("end")
show(f"rank {rank}: 40/40", position=0)
os.write(2, b"\n")
"""
KEPT = [f"[default0]:keep me {i}" for i in range(10)]


def bars_at(step):
    return [f"[default{rank}]:rank {rank}: {step}/40" for rank in range(3)]


@pytest.mark.parametrize("ranks", ["--nproc-per-node=3", "--hosts=a:3", "--hosts=a:2,b:1"])
def test_each_rank_has_its_bar_and_no_line_is_lost(start, terminal, tmp_path, ranks):
    (tmp_path / "bars.py").write_text(BARS)
    ssh = ["--ssh-command=sh -c 'exec sh -c \"$1\"'", "--master-addr=127.0.0.1"]
    flags = [ranks, *ssh] if "hosts" in ranks else [ranks]
    job = start(DTRAIN, "launch", "--run-dir=run", *flags, "bars.py", **terminal.popen_options())
    terminal.wait_for("keep me 9")
    (tmp_path / "begin").touch()
    kept = [*KEPT, "[default0]:a message"]
    wait_until(lambda: terminal.screen() == [*kept, "", *bars_at(20)], "all bars at once")
    (tmp_path / "end").touch()
    terminal.finish(job)
    assert terminal.screen()[:11] == kept
    assert sorted(terminal.screen()[11:]) == ["", *bars_at(40)]
    assert (
        b"\n\n\rrank 2: 0/40\x1b[A\x1b[A"
        in (tmp_path / "run/logs/attempt_0/2/stderr.log").read_bytes()
    )

    logs = start(DTRAIN, "logs", "run", **terminal.popen_options())
    terminal.finish(logs)
    assert terminal.screen()[:11] == kept
    assert terminal.screen()[-4:] == [*(f"[rank {r}] rank {r}: 40/40" for r in range(3)), ""]


def test_a_rank_cannot_clear_the_screen_of_others(shell, terminal, tmp_path):
    script = r"""[ $RANK = 0 ] && exec echo first
        until [ -e go ]; do sleep 0.01; done
        printf '\e[5F\e[2K\e[J\e[H\e[2Jsecond\n'"""
    job = shell(2, script, **terminal.popen_options())
    terminal.wait_for("first")
    (tmp_path / "go").touch()
    terminal.finish(job)
    assert terminal.screen() == ["[default0]:first", "[default1]:second", ""]


def test_a_lone_rank_and_a_pipe_get_the_bytes_unchanged(launch, terminal):
    text = "\n\rbar\x1b[A\x1b[2J\n"
    command = ["--no-python", sys.executable, "-c", f"import os; os.write(1, {text.encode()})"]
    terminal.finish(launch(1, *command, **terminal.popen_options()))
    assert terminal.raw() == text.replace("\n", "\r\n")
    job = launch(2, *command, stdout=subprocess.PIPE)
    assert job.process.stdout.read().count(text[1:].encode()) == 2
    job.finish()
