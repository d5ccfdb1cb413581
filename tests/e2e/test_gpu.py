"""Training on GPUs beside training on the CPU. scripts/test-gpu runs these."""

import pytest
from harness import BIN, ROOT
from reference import largest_difference, weights

pytestmark = pytest.mark.skipif(ROOT / "build" / "bin" == BIN, reason="needs scripts/test-gpu")

FULL_PRECISION = {"NVIDIA_TF32_OVERRIDE": "0"}


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ([], 2e-4),
        (["model.name=convnet", "ddp.sync_batchnorm=true"], 2e-4),
        (["model.name=vit", "train={accumulate: 2, clip_grad_norm: 1}"], 2e-4),
        (["optimizer.zero=true", "ddp.sharded=true"], 2e-4),
        (["loss.name=dino", "data.augment=flip", "ddp.sync_batchnorm=true"], 1e-3),
        (["ddp.grad_compress=fp16"], 1e-3),
        (["train.precision=bf16"], 1e-2),
        (["train.precision=fp16"], 1e-2),
    ],
)
def test_gpus_give_the_weights_of_the_cpu(launch, config, overrides, tolerance):
    arguments = [config, "train.max_steps=6", *overrides]
    job = launch("gpu", *arguments, env=FULL_PRECISION).finish()
    assert "(cuda, nccl," in job.stdout
    on_cpu = launch(1, *arguments, "ddp.backend=gloo").finish()
    assert largest_difference(weights(job), weights(on_cpu)) < tolerance


def test_a_checkpoint_of_the_gpus_resumes_on_them(launch, config):
    arguments = [config, "model.dropout=0.2", "optimizer.zero=true"]
    first = launch("gpu", *arguments, "train.max_steps=5").finish()
    resumed = launch("gpu", "--resume", *arguments, run_dir=first.run_dir).finish()
    assert largest_difference(weights(resumed), weights(launch("gpu", *arguments).finish())) < 1e-6


@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_python_ranks_resume_from_a_snapshot_of_gpu_memory(launch, flags):
    example = [ROOT / "examples" / "language_model.py", "--steps=100", *flags]
    killed = launch("gpu", "--max-restarts=1", *example, "--kill-at=80").finish()
    unbroken = launch("gpu", *example).finish()
    assert "resuming after step" in killed.stdout
    assert "warning:" not in killed.stderr
    losses = ([line["loss"] for line in job.metrics("train")] for job in (killed, unbroken))
    assert next(losses) == pytest.approx(next(losses), abs=1e-3)


def test_more_ranks_than_gpus_get_a_plain_message(launch, config):
    job = launch(2, config, "ddp.backend=nccl", env={"CUDA_VISIBLE_DEVICES": "0"}).finish(2)
    assert "but finds 1 GPU" in job.stderr
