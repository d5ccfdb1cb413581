"""dtrain.log, and what shows its lines."""

import json
import subprocess
import sys

import pytest
from harness import DTRAIN, TENSORBOARD
from tracked import lines_in


def test_any_name_reaches_the_file_the_status_and_the_report(python, start, tmp_path):
    source = """
        import numpy, dtrain
        for step in range(1, 4):
            dtrain.log({"<b>odd</b> name": numpy.float32(step / 2)}, step=step, time=7)
            dtrain.log(step=step, perplexity=float("nan") if step == 3 else 9)
        dtrain.log(step=2, perplexity=8)
        dtrain.log(step=3, split="valid", bleu=31.5)
    """
    job = python(2, source).finish()
    assert [(m["step"], m["perplexity"], m["time_"]) for m in job.metrics("train")] == [
        (1, 9, 7),
        (2, 8, 7),
        (3, None, 7),
    ]
    assert job.stderr.count("warning: every line of metrics.jsonl has a 'time'") == 1
    table = start(DTRAIN, "status", job.run_dir).finish().stdout
    assert "train at step 3:  <b>odd</b> name 1.5  perplexity nan  time_ 7\n" in table
    assert "valid at step 3:  bleu 31.5\n" in table
    start(DTRAIN, "report", job.run_dir, "--output", "page.html").finish()
    page = (tmp_path / "page.html").read_text()
    for title in ("train/&#60;b&#62;odd&#60;/b&#62; name", "train/perplexity", "valid/bleu"):
        assert f"<figcaption>{title}" in page


def test_a_script_with_its_own_checkpoints_replaces_what_it_repeats(start, tmp_path):
    source = """if True:
        import sys, dtrain
        first, last = map(int, sys.argv[1:])
        dtrain.log(step=0, parameters=100)
        dtrain.log(step=0, split='test', loss=9)
        if first == 1:
            dtrain.log(step=1, split='test', loss=8)
        for step in range(first, last + 1):
            dtrain.log(step=step, loss=first)
    """
    for first, last in [(1, 6), (4, 5)]:
        start(sys.executable, "-c", source, first, last).finish()
    lines = [(line["step"], line.get("loss")) for line in lines_in(tmp_path)]
    assert lines == [(0, None), (0, 9), (1, 8), (1, 1), (2, 1), (3, 1), (4, 4), (5, 4)]


STEPS_OF_ITS_OWN = """
    import os, dtrain
    dtrain.log(step=0, split="setup", parameters=3)
    for step in dtrain.Checkpointer({}, every_steps=3).steps(8):
        dtrain.log(loss=step + int(os.environ["TORCHELASTIC_RESTART_COUNT"]) / 2)
        dtrain.log(step=1000 * step, split="tokens", seen=step)
        if step == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
"""


def test_a_restart_drops_what_was_logged_after_its_step_whatever_a_line_counts(python):
    job = python(1, STEPS_OF_ITS_OWN, "--max-restarts=1", "--start-method=fork").finish()
    assert [line["step"] for line in job.metrics("train")] == list(range(1, 9))
    assert len(job.metrics("setup")) == 1
    assert [line["step"] for line in job.metrics("tokens")] == list(range(1000, 9000, 1000))
    assert [line["loss"] for line in job.metrics("train")][5:] == [6.5, 7.5, 8.5]


@pytest.mark.skipif(not TENSORBOARD.exists(), reason="needs scripts/test-tensorboard")
def test_tensorboard_shows_what_python_logs(python):
    job = python(1, STEPS_OF_ITS_OWN, "--max-restarts=1").finish()
    reader = """import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
print(json.dumps([event.value for event in events.Scalars("train/loss")]))"""
    found = subprocess.check_output([TENSORBOARD, "-c", reader, job.run_dir / "tensorboard"])
    assert json.loads(found) == [line["loss"] for line in job.metrics("train")]


def test_without_a_step_it_takes_the_optimizers_and_refuses_what_is_no_number(python):
    source = """
        import torch, dtrain
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], 0.25)
        for step in range(1, 5):
            weight.sum().backward()
            optimizer.step()
            if step % 2 == 0:
                dtrain.log(weight=weight)
        for bad in (torch.ones(2), "high"):
            try:
                dtrain.log(loss=bad)
            except TypeError as error:
                print(error)
    """
    job = python(1, source).finish()
    assert [(line["step"], line["weight"]) for line in job.metrics("train")] == [
        (2, 0.25),
        (4, -1.5),
    ]
    assert "but 'loss' is of shape [2]\n" in job.stdout
    assert "but 'loss' is 'high'\n" in job.stdout
