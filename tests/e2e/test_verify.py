"""`dtrain verify`, for a script with its own checkpoints and for one with the package."""

import os

import pytest
from generator import Program
from harness import DTRAIN, PROGRAMS
from tracked import case, program

OWN = PROGRAMS / "own_checkpoints.py"
FORK = "--start-method=fork"


@pytest.fixture
def verify(start):
    return lambda ranks, *words: start(DTRAIN, "verify", "--nproc-per-node", ranks, *words)


def test_a_sound_script_is_exact_and_is_told_that_its_writes_are_real(verify, tmp_path):
    job = verify(2, OWN).finish(0)
    assert "exact: the job resumed after step 4, and repeated steps 5 to 8" in job.stdout
    assert "is written for real" in job.stderr.splitlines()[0]
    assert sorted(one.name for one in tmp_path.glob("[do]*")) == ["own-0.pt", "own-1.pt"]


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("weights", "the weights differ first, in step 5 on rank 0: 'module.0.weight'"),
        ("buffers", "the weights differ first, in step 5 on rank 0: 'module.1.running_mean'"),
        ("average", "the weights differ first, in step 5 on rank 0: '0.weight' of Sequential"),
        ("optimizer", "the optimizer differs first, in step 5 on rank 0: its step of"),
        ("scheduler", "the learning rate differs first, in step 6 on rank 0: it was 0.00166"),
        ("torch of rank 1", "the random generator differs first, in step 5 on rank 1: that of PyT"),
        ("numpy", "the random generator differs first, in step 5 on rank 0: that of NumPy, and"),
        ("python", "the random generator differs first, in step 5 on rank 0: that of Python, and"),
        ("place", "the batch differs first, in step 5 on rank 0"),
        ("variable", "the gradients differ in step 5 on rank 0, though"),
    ],
)
def test_each_omission_is_named(verify, fault, finding):
    job = verify(1 + ("rank" in fault), FORK, OWN, fault).finish(1)
    assert f"not exact: {finding}" in job.stdout


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("kernels", "the kernels are not deterministic"),
        ("never loads", "after the kill the program began again at step 0"),
        ("saves often", "1 steps were repeated, and verify needs 3"),
    ],
)
def test_it_says_when_it_cannot_tell(verify, fault, reason):
    assert f"cannot tell: {reason}" in verify(1, FORK, OWN, fault).finish(2).stdout


def test_bad_input_and_a_program_without_steps_cannot_be_told(verify, tmp_path):
    (tmp_path / "fails.py").write_text("raise SystemExit(1)")
    job = verify(1, "fails.py").finish(2)
    assert "no PyTorch optimizer took a step\n  The job ended with status 1" in job.stdout
    assert "leave --resume out" in verify(1, "--resume", "fails.py").finish(2).stderr
    assert "from 4 up, not '2'" in verify(1, "--steps=2", "fails.py").finish(2).stderr
    assert "'missing.py'" in verify(1, "missing.py").finish(2).stderr


PACKAGE = """
import sys, torch, dtrain
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.arange(160.0).view(40, 4), 2)
state = {"model": model, "optimizer": optimizer, "data": None if sys.argv[1:] else loader}
batches = (batch for _ in [0] for batch in loader)
for step in dtrain.Checkpointer(state, folder="mine").steps(20):
    optimizer.zero_grad()
    model(next(batches)).square().sum().backward()
    optimizer.step()
    dtrain.log(step_number=step)
"""


def test_it_touches_no_run_of_the_package(verify, launch, tmp_path):
    def files():
        found = (one for top in ("mine", "run0") for one in (tmp_path / top).rglob("*"))
        return {one: one.is_file() and one.read_bytes() for one in found}

    (tmp_path / "train.py").write_text(PACKAGE)
    earlier = launch(1, "train.py").finish()
    before = files()
    job = verify(1, "--run-dir", earlier.run_dir, "--steps=8", "train.py").finish(0)
    assert "resumed after step 4, and repeated steps 5 to 8" in job.stdout
    assert "the batch differs first" in verify(1, FORK, "train.py", "forgets").finish(1).stdout
    assert files() == before != {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        case(3, "ddp --workers=2"),
        case(2, "fsdp --workers=1 --stateful"),
        case(2, "zero"),
        case(2, "compiled"),
        *(case(2, f"{one} --workers=1") for one in ("transformers", "lightning", "ignite")),
        case(2, "accelerate --workers=1"),
    ],
)
def test_verify_passes_the_jobs_of_the_soak(verify, ranks, words):
    assert "exact: the job resumed" in verify(ranks, *program(words)).finish(0).stdout


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("DTRAIN_TEST_VERIFIED", "12"))))
def test_verify_passes_the_generated_programs(verify, tmp_path, seed):
    generated = Program(seed, length=4)
    head = "import torch, random, numpy\nTRACKED, FOLDER, tick = True, None, int\n"
    head += "torch.distributed.init_process_group('gloo')\n"
    (tmp_path / "train.py").write_text(head + generated.source)
    is_refused = generated.choices["loop"] == "steps: cycle"
    verify(generated.ranks, FORK, "--steps=6", "train.py").finish(2 * is_refused)
