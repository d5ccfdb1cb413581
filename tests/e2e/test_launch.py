"""The launcher's command line, the ranks' environment and the run directory."""

import json
import os
import signal
import socket
import sys

import pytest
from harness import DTRAIN, ROOT, SMOKE, TORCHRUN


def test_each_rank_gets_torchruns_environment(start, tmp_path):
    script = tmp_path / "show.py"
    script.write_text(
        "import json, os\n"
        "with open('env' + os.environ['RANK'], 'w') as f: json.dump({**os.environ}, f)"
    )

    def run(*launcher):
        start(*launcher, "--nproc-per-node=2", "--max-restarts=4", script).finish()
        return [json.loads((tmp_path / f"env{rank}").read_text()) for rank in range(2)]

    per_job = {
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_ERROR_FILE",
        "DTRAIN_TEST_JOB",
    }
    for theirs, ours in zip(run(TORCHRUN, "--local-addr=127.0.0.1"), run(DTRAIN, "launch")):
        # The rest is what importing torch leaves in torchrun's own environment.
        contract = {
            k: v for k, v in theirs.items() if not k.startswith(("KMP_", "__KMP", "TORCHINDUCTOR"))
        }
        assert contract.keys() <= ours.keys()
        assert {k for k in contract if ours[k] != contract[k]} <= per_job


def test_a_flag_beats_a_variable_which_beats_the_config(start, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("launch: {nproc_per_node: 2, env: {WORD: config}, command: [printenv, WORD]}")
    variable = {"PET_NPROC_PER_NODE": "3"}
    assert start(DTRAIN, "launch", config).finish().stdout == "config\n" * 2
    assert start(DTRAIN, "launch", config, env=variable).finish().stdout == "config\n" * 3
    flags = ["--nproc_per_node=4", "--env", "WORD=[a, b]"]
    assert start(DTRAIN, "launch", *flags, config, env=variable).finish().stdout == "[a, b]\n" * 4


def test_counting_devices(launch):
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    for word in ("cpu", "auto"):
        assert (
            launch(word, "--no-python", "true", prefix=one_core, env=no_gpu)
            .finish()
            .summary["world_size"]
            == 1
        )
    assert (
        "no visible NVIDIA GPU" in launch("gpu", "--no-python", "true", env=no_gpu).finish(2).stderr
    )


def test_arguments_reach_the_program_untouched(launch):
    words = ["--nproc-per-node", "a b", "", "$(touch x)", "-h", "--", b"\xff", "x.yaml"]
    job = launch(1, "--no-python", "printf", "[%s]", *words, "${local_rank}").finish()
    assert job.stdout_bytes == b"[--nproc-per-node][a b][][$(touch x)][-h][--][\xff][x.yaml][0]"


def test_a_module_runs_with_the_chosen_python(launch, tmp_path):
    (tmp_path / "hello.py").write_text("import sys; print(__name__, sys.executable, sys.argv[1:])")
    job = launch(1, "-m", "hello", "-m").finish()
    assert job.stdout == f"__main__ {sys.executable} ['-m']\n"


def test_a_dry_run_starts_nothing_and_a_shell_can_run_it(launch, start):
    job = launch(
        2, "--dry-run", "--env", "A=it's $HOME", "--no-python", "printenv", "RANK", "A"
    ).finish()
    assert not job.run_dir.exists()
    assert start("sh", "-c", job.stdout).finish().stdout == "0\nit's $HOME\n1\nit's $HOME\n"
    assert launch(3, "--dry-run", SMOKE).finish().stdout.count("dtrain-worker") == 3


def test_a_bad_config_is_refused_before_anything_starts(launch, tmp_path):
    config = tmp_path / "bad.yaml"
    config.write_text("data: {format: generated}\nmodel: {name: mlp}\ntrain:\n  epocs: 3\n")
    job = launch(2, "bad.yaml").finish(2)
    assert (
        job.stderr
        == "dtrain: bad.yaml:4: unknown key 'train.epocs'; did you mean 'train.epochs'?\n"
    )
    assert not job.run_dir.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ([], 2, "nothing to launch"),
        (
            ["--max-restart=x", "a.py"],
            2,
            "--max-restarts must be an integer",
        ),
        (["--max-retries=1", "a.py"], 2, "the nearest is --max-restarts"),
        (["missing.py"], 2, "there is no file 'missing.py'"),
        (["missing.yaml"], 2, "cannot read missing.yaml"),
        ([SMOKE, "epochs"], 2, "write key=value"),
        (["--no-python", "no-such-program"], 127, "could not start 'no-such-program'"),
        (["--no-python", ROOT / "LICENSE"], 126, "Permission denied"),
    ],
)
def test_mistakes_get_a_plain_message(launch, arguments, status, complaint):
    assert complaint in launch(2, *arguments).finish(status).stderr


def test_the_run_directory_tells_the_story(shell):
    job = shell(2, "echo out $$; echo err $RANK >&2").finish()
    summary = job.summary
    assert summary.pop("wall_seconds") > 0
    assert summary == {
        "format_version": 1,
        "status": "succeeded",
        "exit_code": 0,
        "restarts": 0,
        "world_size": 2,
        "root_cause": None,
        "useful_seconds": None,
        "goodput": None,
        "failures": [],
        "findings": [],
        "lost_saves": [],
    }
    assert len(job.events("worker_started")) == 2
    for event in job.events("worker_started"):
        logs = job.run_dir / "logs" / "attempt_0" / str(event["rank"])
        assert (logs / "stdout.log").read_text() == f"out {event['pid']}\n"
        assert (logs / "stderr.log").read_text() == f"err {event['rank']}\n"
        assert (event["attempt"], event["host"]) == (0, socket.gethostname())


def test_a_run_is_never_overwritten(shell, start):
    first = shell(1, "true").finish()
    before = (first.run_dir / "events.jsonl").read_bytes()
    second = start(DTRAIN, "launch", "--run-dir", first.run_dir, SMOKE).finish(2)
    assert "already holds" in second.stderr
    assert (first.run_dir / "events.jsonl").read_bytes() == before


def test_a_programs_temporary_folder_stays_only_after_a_failure(start, tmp_path):
    start(DTRAIN, "launch", "--no-python", "true").finish()
    assert list((tmp_path / "tmp").iterdir()) == []
    failed = start(DTRAIN, "launch", "--no-python", "false").finish(1)
    (kept,) = (tmp_path / "tmp").iterdir()
    assert str(kept) in failed.stderr
    assert kept.stat().st_mode & 0o077 == 0


def test_a_run_directory_of_format_1_still_opens(launch):
    fixture = ROOT / "tests" / "fixtures" / "run-v1"
    job = launch(2, fixture / "config.yaml").finish()
    for name in ("events.jsonl", "metrics.jsonl"):
        old, new = (
            {key for line in (folder / name).read_text().splitlines() for key in json.loads(line)}
            for folder in (fixture, job.run_dir)
        )
        assert old <= new
    assert json.loads((fixture / "summary.json").read_text()).items() <= job.summary.items()


def test_one_failure_stops_all_and_gives_its_status(shell):
    job = shell(3, '[ $RANK = 1 ] && { echo "no data here" >&2; exit 3; }; exec sleep 1000').finish(
        3
    )
    cause = job.summary["root_cause"]
    assert (job.summary["status"], cause["rank"], cause["stopped"]) == ("failed", 1, [0, 2])
    assert "no data here" in cause["detail"]


def test_ctrl_c_stops_all_ranks(shell, terminal):
    script = "trap 'echo saved $RANK; exit' INT; echo up $RANK; while :; do sleep 0.1; done"
    job = shell(2, script, "--max-restarts=3", **terminal.popen_options())
    terminal.wait_for("up 0")
    terminal.wait_for("up 1")
    terminal.type("\x03")
    terminal.finish(job, 128 + signal.SIGINT)
    assert terminal.raw().count("saved") == 2
    assert (job.summary["status"], job.summary["restarts"]) == ("stopped", 0)


def test_each_restart_has_an_empty_store(python):
    job = python(
        2,
        """
        import os, socket, struct, sys
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
        store = socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
        add = struct.pack("<Bq1sq", 4, 1, rank.encode(), 1)
        barrier = struct.pack("<Bq1sq", 18, 1, b"b", 2)
        store.sendall(bytes.fromhex("00cef7853c") + add)
        print(attempt, "counted", struct.unpack("<q", store.recv(8))[0])
        store.sendall(barrier)
        store.recv(1)
        sys.exit(5 if attempt < "2" and rank == "1" else 0)
        """,
        "--max-restarts=2",
    ).finish()
    assert job.stdout.splitlines() == [f"{attempt} counted 1" for attempt in "001122"]
    assert job.summary["restarts"] == 2


def test_the_restart_budget_runs_out(shell):
    job = shell(2, "[ $RANK = 0 ] || exit 7", "--max-restarts=2").finish(7)
    assert [event["attempt"] for event in job.events("attempt_failed")] == [0, 1, 2]


@pytest.mark.parametrize("size", [100, 10_000])
def test_lines_arrive_whole(python, size):
    source = f"""
        import os
        for _ in range(2000):
            print(os.environ['RANK'] * {size // 2}, 'x' * {size // 2})
        """
    lines = python(4, source).finish().stdout.splitlines()
    assert len(lines) == 8000
    assert set(lines) == {f"{rank * (size // 2)} {'x' * (size // 2)}" for rank in "0123"}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores")
def test_only_tuned_programs_get_their_own_cores_and_the_allocator_settings(shell):
    def settings(ranks, *flags):
        script = "echo ${MALLOC_TRIM_THRESHOLD_:-none} $(taskset -cp $$ | cut -d: -f2)"
        return {
            tuple(line.split())
            for line in shell(ranks, script, *flags).finish().stdout.splitlines()
        }

    ((trim, everywhere),) = settings(2)
    assert trim == "none"
    assert settings(2, "--tune", "--no-pinning") == {(str(2**30), everywhere)}
    assert settings(len(os.sched_getaffinity(0)) + 1, "--tune") == {(str(2**30), everywhere)}
    assert len({cpus for _, cpus in settings(2, "--tune")} - {everywhere}) == 2
