"""What tracking does without any tracker's SDK, and how it follows a file that is rewritten."""

import json
import random
import sys

import pytest
from harness import DTRAIN, ROOT


def test_a_missing_tracker_is_warned_of_once_and_fails_nothing(shell, start):
    job = shell(1, "echo trained", "--track=clearml").finish()
    assert job.stdout == "trained\n"
    assert job.stderr.count("warning") == 1
    assert "install clearml there" in job.stderr
    assert "dtrain track run0 clearml" in job.stderr
    afterwards = start(
        DTRAIN, "track", job.run_dir, "clearml", env={"DTRAIN_TRACK_PYTHON": "absent"}
    )
    assert "absent" in afterwards.finish(1).stderr


@pytest.mark.parametrize(
    ("words", "text"),
    [(["run0", "aim"], "no tracker 'aim'"), (["nowhere", "wandb"], "holds no run")],
)
def test_bad_arguments_are_refused(start, words, text):
    assert text in start(DTRAIN, "track", *words).finish(2).stderr


def test_a_second_signal_ends_the_wait_for_a_tracker_that_hangs(shell, tmp_path):
    (tmp_path / "wandb.py").write_text(
        "import subprocess; open('began', 'w'); subprocess.run(['setsid', 'sleep', '1000'])"
    )
    job = shell(
        1,
        "until [ -e began ]; do sleep 0.01; done",
        "--track=wandb",
        env={"PYTHONPATH": str(tmp_path)},
    )
    job.wait_for((job.run_dir / "summary.json").exists, "the verdict")
    job.process.terminate()
    assert job.process.wait(60) == 0
    assert "not waiting for the tracker" in job.stderr
    job.wait_until_nothing_is_left()


def test_every_step_is_followed_once_however_the_file_is_cut(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "launcher" / "python")
    monkeypatch.setitem(sys.modules, "_dtrain", type(sys)("_dtrain"))
    sys.modules["_dtrain"].__path__ = [str(ROOT / "launcher" / "python" / "_dtrain")]
    from _dtrain.trackers.metrics import Metrics, beyond

    for seed in range(30):
        dice, folder = random.Random(seed), tmp_path / f"run[{seed}]"
        folder.mkdir()
        metrics, lines, last_steps, sent = Metrics(str(folder)), [], {}, []
        for now in range(60):
            if dice.random() < 0.15:
                del lines[max(len(lines) - dice.randrange(9), 0) :]
            for _ in range(dice.randrange(5)):
                lines.append(
                    {"time": now, "split": "train", "step": len(lines) + 1, "loss": dice.random()}
                )
            if lines and dice.random() < 0.3:
                lines[-1]["late"] = 1
            text = "".join(json.dumps(line) + "\n" for line in lines)
            (folder / "metrics.jsonl").write_text(text + '{"time": 1, "st'[: dice.randrange(9)])
            sent += [point for batch in metrics.batches() for point in beyond(last_steps, batch)]
            assert last_steps.get("train/loss", 0) >= len(lines)
            assert all(last_steps["train/late"] >= line["step"] for line in lines if "late" in line)
        steps = [point.step for point in sent if point.name == "train/loss"]
        assert steps == [*range(1, len(steps) + 1)]
