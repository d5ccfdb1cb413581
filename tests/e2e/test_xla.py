"""torch_xla on its CPU runtime, beside plain Python and torchrun. No TPU is at hand."""

import re

import pytest
from checkpoints import read_checkpoint
from ecosystems import NO_TIMEOUT, ONLY_LOOPBACK, inside, needs, program_of, results, variables_of
from harness import PROGRAMS, ROOT

pytestmark = needs("xla")
TRAIN = PROGRAMS / "with_xla.py"
EXAMPLES = ROOT / "examples" / "xla"


@pytest.fixture
def without_dtrain(start):
    def run(*command, **more):
        environment = variables_of("xla", GLOO_SOCKET_IFNAME="lo", **more)
        return results(start(*ONLY_LOOPBACK, program_of("xla"), *command, env=environment).finish())

    return run


@pytest.mark.parametrize("way", ["launch", "spawn"])
def test_one_rank_gives_the_weights_of_plain_python(launch, without_dtrain, way):
    job = launch("auto", TRAIN, way, **inside("xla")).finish()
    assert results(job) == without_dtrain(TRAIN, way) != []
    assert (job.summary["world_size"], "warning" in job.summary) == (1, False)


@pytest.mark.parametrize("way", ["launch", "spawn"])
def test_ranks_on_the_cpu_are_said_to_be_alone(launch, way):
    job = launch(2, TRAIN, way, **inside("xla")).finish()
    assert "torch_xla has a world of 1" in job.summary["warning"]
    assert "CPU_NUM_DEVICES" in job.stderr


def test_ranks_that_sum_over_gloo_resume_to_the_weights_that_torchrun_gives(launch, without_dtrain):
    flags = ["--max-restarts=1", NO_TIMEOUT]
    job = launch(2, *flags, TRAIN, "gloo", "--tracked", **inside("xla", FAULT="kill")).finish()
    assert "resuming after step 3" in job.stdout
    assert [(one["rank"], one["kind"]) for one in job.summary["failures"]] == [(1, "signal")]
    assert "warning" not in job.summary
    first, second = results(job)
    assert first["weights"] == second["weights"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert [first, second] == without_dtrain(*torchrun, TRAIN, "gloo")
    saved = read_checkpoint(job.run_dir / "checkpoints" / "step-00000006", "model")
    assert saved["0.weight"].tolist() == first["weights"]
    assert [line["step"] for line in job.metrics("train")] == [1, 2, 3, 4, 5, 6]


def test_spmd_resumes_exactly_and_stays_sharded(launch, without_dtrain):
    devices = {"CPU_NUM_DEVICES": "4"}
    job = launch(
        "auto",
        "--max-restarts=1",
        TRAIN,
        "spmd",
        "--tracked",
        **inside("xla", FAULT="kill", **devices),
    )
    assert "resuming after step 3" in job.finish().stdout
    assert results(job) == without_dtrain(TRAIN, "spmd", **devices)
    assert all("devices=[4,1]" in one for one in results(job)[0]["shardings"])


def test_a_checkpointer_needs_no_process_group(launch):
    job = launch(2, "--max-restarts=1", TRAIN, "launch", "--tracked", **inside("xla", FAULT="kill"))
    assert "resuming after step 3" in job.finish().stdout
    assert results(job) == results(launch(2, TRAIN, "launch", **inside("xla")).finish())


def test_on_a_tpu_each_rank_takes_its_own_chip(python):
    """The CPU stands in for the chip, and torch_xla's own plan for it is what is compared."""
    source = """
        import os, torch_xla
        from torch_xla._internal import pjrt, tpu
        torch_xla.runtime.device_type = lambda: "TPU"
        torch_xla.experimental.plugins.using_dynamic_plugins = lambda: False
        names = ["TPU_VISIBLE_CHIPS", "CLOUD_TPU_TASK_ID", "TPU_PROCESS_BOUNDS", "TPU_PROCESS_PORT"]
        torch_xla.launch(lambda index: print(*map(os.environ.get, names)))
    """
    machine = {
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,1,1",
        "TPU_WORKER_ID": "0",
    }
    job = python(2, source, **inside("xla", **machine)).finish()
    assert sorted(job.stdout.splitlines()) == ["0 0 2,1,1 8476", "1 1 2,1,1 8477"]


def test_the_shared_model_is_built_once(launch):
    job = launch(2, "--preload=spirals", EXAMPLES / "shared_model.py", **inside("xla")).finish()
    assert job.stdout.count("built the model") == 1
    first, second = re.findall(r"accuracy (.*)", job.stdout)
    assert first == second
    assert float(first) > 0.9
    assert "WARNING" not in job.stderr


def test_the_folds_run_side_by_side(launch):
    job = launch(3, EXAMPLES / "folds.py", **inside("xla")).finish()
    assert float(re.search(r"3 folds: accuracy (\S+)", job.stdout)[1]) > 0.9
    assert "WARNING" not in job.stderr
