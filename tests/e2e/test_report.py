"""`dtrain report` on scripts, sweeps and long runs, and what dtrain shows of a rank's text."""

import html
import json
import re
import shutil
import sys

import pytest
from harness import DTRAIN, ROOT


@pytest.fixture
def report(start):
    return lambda *runs: start(DTRAIN, "report", "--output=-", *runs).finish()


def tables(page):
    return [
        [
            [
                html.unescape(re.sub("<.*?>", "", cell))
                for cell in re.findall("<t[hd]>(.*?)</t[hd]>", row)
            ]
            for row in table.split("</tr>")[:-1]
        ]
        for table in re.findall("<table>(.*?)</table>", page, re.DOTALL)
    ]


def test_a_scripts_throughput_is_drawn_over_time_for_each_attempt(shell, report):
    job = shell(1, "true").finish()
    began = job.events("attempt_started")[0]["time"]
    lines = [
        {"time": began + 5 * n, "attempt": n // 3, "step": 100 * (n % 3), "steps_per_second": 20.5}
        for n in range(6)
    ]
    (job.run_dir / "throughput.jsonl").write_text("".join(json.dumps(n) + "\n" for n in lines))
    page = report(job.run_dir).stdout
    first, second = (
        [float(point.split(",")[0]) for point in points.split()]
        for points in re.findall('<polyline points="(.*?)"', page)
    )
    assert (len(first), first + second) == (3, sorted(first + second))
    assert "Steps per second" in page
    assert "attempt 1: 20.5 at 25 s" in page
    assert dict(zip(*tables(page)[0], strict=True))["Steps"] == "200"


def test_a_sweep_shows_its_commands_and_differences_but_no_secret(launch, report):
    runs = []
    for ranks, rate in ((1, "0.1"), (2, "<b>")):
        script = 'echo bad arguments: "$@" $HF_TOKEN >&2; exit 2'
        arguments = [
            "--lr",
            rate,
            "--epochs=3",
            "--api-key",
            f"hush{ranks}",
            "s3://me:hush-pw@b",
            "--to=hush-env",
        ]
        flags = [f"--env=PLAIN=quiet{ranks}", "--env=HF_TOKEN=hush-env", "--no-python"]
        runs.append(launch(ranks, *flags, "sh", "-c", script, "sh", *arguments).finish(2).run_dir)
    page = report(*runs).stdout
    assert "hush" not in page
    assert "quiet" not in page
    assert "sh --lr 0.1 --epochs=3 --api-key *** s3://me:***@b --to=***</code>" in page
    assert [row[1:] for row in tables(page)[1]] == [
        ["--lr", "launch.nproc_per_node"],
        ["0.1", "1"],
        ["<b>", "2"],
    ]


def test_what_is_not_a_run_is_skipped_aloud(start, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "old")
    (tmp_path / "empty").mkdir()
    (tmp_path / "report.html").touch()
    strays = ["empty", "report.html", "absent"]
    job = start(DTRAIN, "report", *strays, "old").finish()
    assert re.findall("skipping '(.*)'", job.stderr) == strays
    assert job.stdout == "old/report.html\n"
    assert "none of these holds a run" in start(DTRAIN, "report", *strays).finish(2).stderr


def test_a_million_lines_take_little_memory_and_end_exactly(start, tmp_path):
    (tmp_path / "long").mkdir()
    metrics = tmp_path / "long/metrics.jsonl"
    with metrics.open("w") as file:
        file.writelines(f'{{"split":"test","step":{n},"accuracy":0.5}}\n' for n in range(1, 10**6))
        file.write('{"split":"test","step":1000000,"accuracy":0.9876}\n')
    # A child's peak starts from its parent's, so the parent must be small.
    measure = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    kibibytes = int(start(sys.executable, "-c", measure, DTRAIN, "report", "long").finish().stdout)
    assert kibibytes * 1024 < metrics.stat().st_size < 100e6
    row = dict(zip(*tables((tmp_path / "long/report.html").read_text())[0], strict=True))
    assert (row["Steps"], row["Test accuracy"]) == ("1000000", "98.76%")


def test_no_command_shows_a_ranks_controls_raw(launch, start, report):
    text = "\u009b31m \u202e \u2028 \u011b"
    script = ["--no-python", "sh", "-c", r'printf "$0 \233\n" >&2; exit 1', text]
    job = launch(1, "--redirects=3", *script).finish(1)
    assert r"\u009b31m \u202e \u2028 ě \x9b" in job.stderr
    commands = [[name, *flags] for name in ("status", "list") for flags in ([], ["--json"])]
    for shown in [
        report(job.run_dir),
        *(start(DTRAIN, *c, job.run_dir).finish() for c in commands),
    ]:
        assert re.search("[\x80-\x9f\u202e\u2028]", shown.stdout_bytes.decode()) is None
        assert "\u011b" in shown.stdout


@pytest.mark.parametrize("target", ["script", "config"])
def test_no_secret_is_in_a_file_that_others_can_read(launch, report, tmp_path, target):
    script = 'echo "401 for https://me:hush-pw@host with $PLAIN, $HF_TOKEN, $0" >&2; exit 1'
    command = ["sh", "-c", script, "ghp_hush" + "a" * 20]
    (tmp_path / "job.yaml").write_text(json.dumps({"launch": {"command": command}}))
    words = ["--no-python", *command] if target == "script" else ["job.yaml"]
    env = {"HF_TOKEN": "hush-inherited", "TORCHELASTIC_ERROR_FILE": str(tmp_path / "error.json")}
    job = launch(1, "--env=PLAIN=hush-given", "--detach", *words, env=env, umask=0o022)
    job.process.wait()
    job.wait_until_nothing_is_left()
    assert job.summary["root_cause"]["quote"] == ["401 for https://me:***@host with ***, ***, ***"]
    assert "hush" not in report(job.run_dir).stdout + (tmp_path / "error.json").read_text()
    public = [f for f in job.run_dir.rglob("*") if f.is_file() and f.stat().st_mode & 0o044]
    assert [file.name for file in public if b"hush" in file.read_bytes()] == ["stderr.log"]


def test_the_workers_config_is_private_only_if_it_has_variables(launch, config):
    for flags, mode in [([], 0o644), (["--env=PLAIN=hush-given"], 0o600)]:
        run = launch(1, *flags, config, umask=0o022).finish().run_dir
        assert (run / "config.yaml").stat().st_mode & 0o777 == mode
        leaks = [f.name for f in run.rglob("*") if f.is_file() and b"hush" in f.read_bytes()]
        assert leaks == ["config.yaml"] * len(flags)
