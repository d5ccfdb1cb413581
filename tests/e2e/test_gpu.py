"""The launcher and Python programs on GPUs. scripts/test-gpu and scripts/check-gpu run these."""

import sys

import pytest
from harness import BIN, DTRAIN, PROGRAMS, ROOT, wait_until

pytestmark = pytest.mark.skipif(ROOT / "build" / "bin" == BIN, reason="needs scripts/test-gpu")

LOOP = PROGRAMS / "gpu_loop.py"


@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_python_ranks_resume_from_a_snapshot_of_gpu_memory(launch, flags):
    example = [ROOT / "examples" / "language_model.py", "--steps=100", *flags]
    killed = launch("gpu", "--max-restarts=1", *example, "--kill-at=80").finish()
    unbroken = launch("gpu", *example).finish()
    assert "resuming after step" in killed.stdout
    assert "warning:" not in killed.stderr
    losses = ([line["loss"] for line in job.metrics("train")] for job in (killed, unbroken))
    assert next(losses) == pytest.approx(next(losses), abs=1e-3)


@pytest.mark.parametrize(
    "way", ["ddp", "fsdp", "fused", "capturable", "fp16", "bf16", "frozen", "live", "closure"]
)
def test_python_checkpoints_and_restarts_are_exact(launch, way):
    unbroken = launch("gpu", LOOP, way, "--steps=400").finish()
    killed = launch("gpu", "--max-restarts=1", LOOP, way, "--steps=400", "--kill-at=390").finish()
    assert "resuming after step" in killed.stdout
    assert killed.stdout.splitlines()[-1] == unbroken.stdout.splitlines()[-1]
    losses = ([line["loss"] for line in job.metrics("train")] for job in (killed, unbroken))
    assert next(losses) == next(losses)

    checked = launch("gpu", LOOP, way, "--steps=16", "--check").finish()
    assert checked.stdout.splitlines()[:-1] == [f"checkpoint {n} True" for n in (4, 8, 12, 16)]
    assert "warning:" not in killed.stderr + checked.stderr


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_python_never_commits_a_weight_that_changed_during_its_copy(launch, way):
    job = launch("gpu", LOOP, way, "--steps=16", "--check", "--tear").finish()
    assert job.stdout.count(" True") >= 4
    assert "False" not in job.stdout


def test_python_passes_verify(start):
    job = start(DTRAIN, "verify", "--nproc-per-node=gpu", LOOP, "fused").finish()
    assert "exact" in job.stdout + job.stderr


def test_python_finds_one_weight_that_is_not_finite(launch):
    job = launch("gpu", LOOP, "ddp", "--check", "--spoil-at=8").finish(1)
    assert "'model/2.0.weight' is not finite after step 8" in job.stderr


def test_python_status_standby_and_verdict(python, status, tmp_path):
    source = """
        import os, sys, time
        was_warm = "torch" in sys.modules
        import torch, torch.distributed as dist
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            print(was_warm, torch.cuda.is_initialized(), torch.ones(2, device="cuda").sum().item())
            sys.exit()
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8192, 8192).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        held = torch.zeros(4 << 30, dtype=torch.uint8, device="cuda")
        while not os.path.exists("fail"):
            model(torch.rand(4096, 8192, device="cuda")).mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
        torch.zeros(1 << 40, device="cuda")
    """
    job = python(1, source, "--max-restarts=1")
    job.wait_for(lambda: job.events("standby_ready"), "a standby")

    def busy_rank():
        rank = status(job.run_dir)["ranks"][0]
        return rank["steps_per_second"] and (rank["gpu_utilization"] or 0) > 50 and rank

    assert 4 << 30 < wait_until(busy_rank, "a busy GPU")["gpu_memory_bytes"] < 8 << 30
    (tmp_path / "fail").touch()
    assert job.finish().stdout == "True False 2.0\n"
    assert [failure["kind"] for failure in job.summary["failures"]] == ["out_of_memory"]


@pytest.mark.parametrize("line", ["torch.cuda.is_available()", "torch.ones(1, device='cuda')"])
def test_python_is_not_forked_once_cuda_has_started(python, tmp_path, line):
    (tmp_path / "eager.py").write_text(f"import torch; {line}")
    source = "import torch; print(torch.ones(2, device='cuda').sum().item())"
    job = python(1, source, "--preload=eager", env={"PYTHONPATH": str(tmp_path)}).finish()
    assert (job.stdout, "cuda" in job.stderr.lower()) == ("2.0\n", True)
    forked = python(1, source, "--start-method=fork").finish()
    assert (forked.stdout, forked.stderr) == ("2.0\n", "")


def test_the_launcher_counts_gpus_as_cuda_does(start):
    listed = start("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").finish().stdout
    name = listed.split()[0]
    lists = [None, "", "0", "1", "-1", "0,0", "0,99", "99,0", "0,-1,0", "0x", " 0", "all", "GPU-"]
    lists += [name, name[:8], name.upper(), name[4:], f"{name},{name[:9]}", f"{name},GPU-0,0"]
    lists += [f"0,{name}", f"{name},0", "MIG-" + name[4:], f"MIG-{name}/1/0", f"{name}0"]
    lists += ["GPU-" + name[4:].replace("-", ""), f"{name[:8]}z", f" {name}", name.lower()]
    # torch.cuda.device_count() only imitates the driver until CUDA has started.
    ask = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
    ours, theirs = {}, {}
    for devices in lists:
        environment = {"CUDA_VISIBLE_DEVICES": devices}
        job = start(DTRAIN, "launch", "--nproc-per-node=gpu", "--dry-run", "true", env=environment)
        job.process.wait()
        ours[devices] = job.stdout.count("# rank ")
        theirs[devices] = int(start(sys.executable, "-c", ask, env=environment).finish().stdout)
    assert ours == theirs
    assert ours[name] == 1
