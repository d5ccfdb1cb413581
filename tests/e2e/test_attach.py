"""`--attach` gives exact resume to a program that nobody has edited."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from harness import DTRAIN, PROGRAMS, ROOT
from safetensors.torch import load_file
from tracked import needing

PROGRAM = PROGRAMS / "unedited.py"
CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_CPU
mixed_precision: bf16
num_processes: 2
use_cpu: true
"""


def bits_of(job):
    return [line for line in job.stdout.splitlines() if line.startswith("bits")]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("whole", marks=needing("transformers")),
        pytest.param("lightning", marks=[pytest.mark.slow, *needing("lightning")]),
    ],
)
def test_a_killed_trainer_ends_with_the_bits_of_a_run_without_dtrains_package(launch, kind):
    plain = launch(2, PROGRAM, kind).finish()
    job = launch(2, "--attach", "--max-restarts=1", PROGRAM, kind, env={"KILL_AT": "14"}).finish()
    assert "resuming after step" in job.stdout
    assert len(bits_of(job)) == 2
    assert bits_of(job) == bits_of(plain)


def test_it_says_so_if_it_finds_no_trainer(python):
    assert python(2, "pass", "--attach").finish().stderr.count("found no trainer") == 1


def test_accelerates_options_are_translated_or_refused(start, tmp_path):
    for name in ("train.py", "accelerate.yaml"):
        (tmp_path / name).touch()
    for flags, words in [
        (["--config_file", "accelerate.yaml"], "only with --attach"),
        (["--attach", "--config_file", "missing.yaml"], "there is no file"),
        (["--mixed_precision", "bf16"], "ACCELERATE_MIXED_PRECISION"),
    ]:
        assert words in start(DTRAIN, "launch", *flags, "train.py").finish(2).stderr


@pytest.mark.parametrize(
    "saved", [pytest.param(one, marks=needing("accelerate")) for one in (0, 1)]
)
def test_accelerates_config_is_honoured_or_refused(python, tmp_path, saved):
    file = tmp_path / ("home/accelerate/default_config.yaml" if saved else "mine.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(CONFIG)
    source = "import accelerate; print(accelerate.Accelerator().mixed_precision)"
    flags, env = (
        ["--attach", *[f"--config_file={file}"] * (not saved)],
        {"HF_HOME": str(tmp_path / "home")},
    )
    if saved:
        assert "--world-size 2" in python(1, source, *flags, env=env).finish(1).stderr
    else:
        assert python(2, source, *flags, env=env).finish().stdout.split() == ["bf16"] * 2


@pytest.mark.libraries
def test_the_commands_of_the_page_on_fine_tuning_survive_kills(start, tmp_path):
    (tmp_path / "distilgpt2").symlink_to(ROOT / ".cache" / "distilgpt2")
    (tmp_path / "notes").mkdir()
    rows = (
        json.dumps({"text": f"Note {at} says that {at} and {at} make {2 * at}."})
        for at in range(96)
    )
    (tmp_path / "notes" / "train.jsonl").write_text("\n".join(rows))
    page = (ROOT / "docs/python/fine-tuning.md").read_text().replace("\\\n", "")
    train, *rest = (
        shlex.split(one) for one in re.findall(r"^dtrain (.* runs/tuned.*)", page, re.MULTILINE)
    )
    env = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "HF_HOME": str(tmp_path / "home"),
    }
    job = start(DTRAIN, *train, run_dir=tmp_path / "runs" / "tuned", env=env)
    for attempt, step in enumerate([5, 12]):
        job.wait_for(
            lambda step=step: any(one["step"] >= step for one in job.metrics("train")), "steps"
        )
        job.kill_rank(attempt % 2, attempt)
        job.pid_of(0, attempt + 1)
    assert job.finish(timeout=280).stdout.count("resuming after step") == 2
    for command in rest:
        start(DTRAIN, *command, env=env).finish(timeout=280)
    own = [word.replace("tuned", "plain") for word in train[train.index("sft") + 1 :]]
    start(DTRAIN, "launch", "--nproc-per-node=2", "-m", "trl.scripts.sft", *own, env=env).finish(
        timeout=280
    )
    ours, plain = (
        load_file(tmp_path / one / "adapter_model.safetensors") for one in ("adapter", "plain")
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
