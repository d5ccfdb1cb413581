"""The built-in worker on a GPU, and verdicts on faults of CUDA and NCCL."""

import pytest
from harness import BIN, ROOT, WORKER
from reference import largest_difference, weights

pytestmark = pytest.mark.skipif(ROOT / "build" / "bin" == BIN, reason="needs scripts/check-gpu")

FULL_PRECISION = {"NVIDIA_TF32_OVERRIDE": "0"}
EXACT = [
    "train.deterministic=true",
    "optimizer={name: adamw, momentum: 0, nesterov: false, lr: 1e-3}",
]
AUGMENTED = "data.augment=[flip, pad_crop, resized_crop, jitter]"
GPT = [f"data={{format: tokens, path: {ROOT / 'README.md'}, context: 16}}", "model.name=gpt"]
# NCCL refuses two ranks on one GPU, unless it takes them to be on two hosts.
ON_ONE_GPU = [
    "--no-python",
    "bash",
    "-c",
    'NCCL_HOSTID=host$RANK LOCAL_RANK=0 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"',
    "-",
]


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        (["model.name=convnet", "ddp.sync_batchnorm=true", AUGMENTED], 2e-4),
        (["data.on_device=never", "loss.class_weights=balanced"], 2e-4),
        (["model.name=vit", "train={accumulate: 2, clip_grad_norm: 1}"], 2e-4),
        ([*GPT, "optimizer.zero=true", "ddp.sharded=true"], 2e-4),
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
    assert job.stderr == ""
    on_cpu = launch(1, *arguments, "ddp.backend=gloo").finish()
    assert largest_difference(weights(job), weights(on_cpu)) < tolerance


@pytest.mark.parametrize(
    "overrides",
    [
        ["model={name: convnet, dropout: 0.2}", AUGMENTED, "train.precision=fp16"],
        [
            *GPT,
            "model.dropout=0.1",
            "train.clip_grad_norm=1",
            "optimizer.zero=true",
            "ddp.sharded=true",
        ],
        ["loss.name=dino", AUGMENTED, "teacher.final_momentum=1", "schedule.name=cosine"],
    ],
    ids=["convnet", "gpt", "dino"],
)
def test_a_graph_and_a_resume_change_no_bit(launch, config, evaluate, overrides):
    arguments = [config, *EXACT, *overrides]
    eager = launch("gpu", *arguments).finish()
    first = launch("gpu", *arguments, "train={cuda_graph: true, max_steps: 7}").finish()
    resumed = launch(
        "gpu", "--resume", *arguments, "train.cuda_graph=true", run_dir=first.run_dir
    ).finish()
    assert all("runs as a CUDA graph" in job.stdout for job in (first, resumed))
    assert largest_difference(weights(resumed), weights(eager)) == 0
    assert evaluate(eager.run_dir)["loss"] == pytest.approx(
        eager.metrics("test")[-1]["loss"], abs=1e-4
    )


def test_two_ranks_on_one_gpu_agree_with_one_and_shut_their_groups_down(launch, config):
    arguments = [config, "model.name=convnet", "ddp.sync_batchnorm=true", "train.max_steps=6"]
    sharded = ["optimizer.zero=true", "ddp.sharded=true"]
    two = launch(2, *ON_ONE_GPU, WORKER, *arguments, *sharded, env=FULL_PRECISION).finish()
    assert "2 ranks (cuda, nccl," in two.stdout
    assert (
        largest_difference(
            weights(two), weights(launch(1, *arguments, env=FULL_PRECISION).finish())
        )
        < 2e-4
    )
    assert launch(2, *ON_ONE_GPU, WORKER, config, "folds=2").finish().stderr == ""


def test_a_killed_nccl_rank_is_blamed_and_the_restart_is_exact(launch, config):
    command = [*ON_ONE_GPU, WORKER, config, *EXACT, "train.epochs=150", "eval.every_epochs=999"]
    job = launch(2, "--max-restarts=1", *command)
    job.wait_for_output("step 100/")
    job.kill_rank(1)
    assert [failure["rank"] for failure in job.finish().summary["failures"]] == [1]
    assert largest_difference(weights(job), weights(launch(2, *command).finish())) == 0


def test_a_worker_without_enough_gpu_memory_says_so(launch, config):
    large = ["data={format: generated, train_samples: 40000}", "train.batch_size=40000"]
    job = launch(1, config, *large, "model={name: convnet, channels: [16384], hidden: [1]}").finish(
        1
    )
    assert job.summary["root_cause"]["kind"] == "out_of_memory"


@pytest.mark.parametrize(
    ("fault", "status", "named"),
    [
        (
            "torch.ones(1, device='cuda')[torch.tensor([9], device='cuda')].item()",
            1,
            "device-side assert",
        ),
        ("time.sleep(999)", 124, "all_reduce"),
    ],
    ids=["cuda-assert", "missed-collective"],
)
def test_the_python_rank_with_the_fault_is_named(python, fault, status, named):
    source = f"""
        import os, time
        os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        for step in range(4):
            if step == 3 and dist.get_rank() == 1:
                {fault}
            total = torch.ones(1, device="cuda")
            dist.all_reduce(total)
            print(total.item())
    """
    job = python(2, source, "--hang-timeout=15").finish(status)
    assert job.summary["root_cause"]["rank"] == 1
    assert named in job.stderr


def test_more_ranks_than_gpus_get_a_plain_message(launch, config):
    job = launch(2, config, "ddp.backend=nccl", env={"CUDA_VISIBLE_DEVICES": "0"}).finish(2)
    assert "but finds 1 GPU" in job.stderr
