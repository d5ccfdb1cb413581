"""`--on-event` and `--health-check`."""

import json

from fleet import SECRET, Fleet
from harness import DTRAIN, SMOKE, read_json_lines

NASTY = "$(touch hacked) `touch hacked`; touch hacked"


def test_each_failure_and_the_ending_reach_the_command_as_text(python, tmp_path):
    flags = ["--max-restarts=1", "--on-event=cat >>told", "--env=API_TOKEN=hush-hush"]
    job = python(1, f"raise ValueError('hush-hush {NASTY}')", *flags).finish(1)
    told = read_json_lines(tmp_path / "told")
    assert [one["event"] for one in told] == ["attempt_failed", "attempt_failed", "job_finished"]
    assert all(f"*** {NASTY}" in one["detail"] and one["run"] == str(job.run_dir) for one in told)
    assert (told[-1]["status"], told[-1]["exit_code"]) == ("failed", 1)
    assert not (tmp_path / "hacked").exists()


def test_a_finding_reaches_it_too(python, tmp_path):
    source = "import torch; sgd = torch.optim.SGD([torch.ones(1)]); [sgd.step() for _ in range(9)]"
    python(1, source, "--on-event=cat >>told").finish()
    finding, _ = read_json_lines(tmp_path / "told")
    assert (finding["event"], finding["kind"], finding["ranks"]) == ("finding", "no_gradient", [0])


def test_a_command_that_hangs_or_fails_holds_nothing_up_and_is_not_shown(shell, launch, start):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 3 ]"
    job = shell(1, script, "--max-restarts=3", "--on-event=sleep 1000 & wait", "--hook-timeout=0.3")
    assert job.finish().stderr.count("--on-event did not end within") == 1
    job = launch(
        1, "--on-event=echo no route; exit 7 # ${HOOK} hush", SMOKE, "train.epochs=1"
    ).finish()
    assert "--on-event exited with status 7: no route" in job.stderr
    assert "hush" not in start(DTRAIN, "report", job.run_dir, "--output", "-").finish().stdout
    assert (job.run_dir / "config.yaml").stat().st_mode & 0o077 == 0
    assert "status 7" in start(DTRAIN, "launch", "--resume", job.run_dir).finish().stderr


def test_the_health_check_comes_before_each_attempt(shell, tmp_path):
    script = "echo rank >>order; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    shell(1, script, "--max-restarts=1", "--health-check=echo check >>order").finish()
    assert (tmp_path / "order").read_text().split() == ["check", "rank"] * 2
    for check, words in [
        ("echo GPU 3 is gone; false", "status 1: GPU 3 is gone"),
        ("sleep 1000", "did not end"),
    ]:
        job = shell(1, "touch ran", f"--health-check={check}", "--hook-timeout=0.3").finish(1)
        assert words in job.summary["root_cause"]["detail"]
    assert not (tmp_path / "ran").exists()


def test_a_stop_does_not_wait_for_the_health_check(shell, tmp_path):
    job = shell(1, "touch ran", "--health-check=touch checking; sleep 1000", "--hook-timeout=1000")
    job.wait_for((tmp_path / "checking").exists, "the check")
    job.signal(15)
    job.finish(143)
    assert not (tmp_path / "ran").exists()


def test_a_node_that_fails_its_check_is_replaced_by_a_spare(start, runs, tmp_path):
    check = '--health-check=[ -z "$SICK" ] || { until [ -e go ]; do sleep 0.05; done; false; }'
    script = "echo ran; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 1000"
    fleet = Fleet(start, tmp_path, check, "--no-python", "sh", "-c", script)
    first = fleet.add()
    first.wait_for(lambda: first.events("node_joined"), "the coordinator")
    sick = fleet.add(env={**SECRET, "SICK": "1"})
    first.wait_for(lambda: first.events("attempt_started"), "the attempt")
    spare = fleet.add()
    first.wait_for_output("stands by as a spare")
    (tmp_path / "go").touch()
    assert first.finish().summary["restarts"] == 0
    assert "health check exited with status 1" in json.dumps(first.events("node_lost"))
    assert (sick.finish(1).stdout, spare.finish().stdout) == ("", "ran\n")
