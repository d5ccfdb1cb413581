"""Trains on a GPU, with a state so large that its copy lasts well into the next step.

It prints a checksum of its last state. With --check, it says whether each checkpoint is exact.
"""

import argparse
import functools
import hashlib
import os
import signal

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import dtrain
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("way", help="ddp, fsdp, fused, capturable, fp16, bf16, frozen, live or closure")
parser.add_argument("--tear", action="store_true")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--kill-at", type=int)
parser.add_argument("--spoil-at", type=int)
parser.add_argument("--check", action="store_true")
given = parser.parse_args()

torch.use_deterministic_algorithms(True)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
blocks = [
    nn.Sequential(nn.Linear(2048, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Dropout(0.1))
    for _ in range(4)
]
dtype = torch.bfloat16 if given.way == "bf16" else torch.float32
model = nn.Sequential(*blocks).to("cuda", dtype)
if given.way in ("frozen", "live"):
    model[:2].requires_grad_(False)
if given.way == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for part in (*blocks, model):
        fully_shard(part)
else:
    model = nn.parallel.DistributedDataParallel(model)
trained = [one for one in model.parameters() if one.requires_grad]
flags = {given.way: True} if given.way in ("fused", "capturable") else {}
optimizer = torch.optim.AdamW(trained, 1e-3, **flags)
scaler = torch.amp.GradScaler(enabled=given.way == "fp16", growth_interval=5)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def checksum(tensors):
    data = (one.cpu().flatten().view(torch.uint8).numpy().tobytes() for one in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()


# These are copies on the GPU, so that taking them makes nothing wait.
def own_state():
    moments = [optimizer.state[one]["exp_avg_sq"] for one in trained]
    return [whole(one) for one in (*model.state_dict().values(), *moments)]


def saved_state(path):
    saved = dtrain.load(path)
    moments = [one["exp_avg_sq"] for one in saved["optimizer"]["state"].values()]
    return [*saved["model"].values(), *moments]


checkpoints = dtrain.Checkpointer(
    {"model": model, "optimizer": optimizer, "scaler": scaler},
    every_steps=4 if given.check else 100 * (given.way == "live"),
    snapshots=given.way != "live",
    keep=99,
)


def backward(step):
    with torch.autocast("cuda", enabled=given.way == "fp16"):
        loss = (model(torch.randn(64, 2048, device="cuda", dtype=dtype)) - 1).square().mean()
    scaler.scale(loss).backward()
    if step == given.kill_at and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    dtrain.log(loss=loss)


expected = {}
for step in checkpoints.steps(given.steps):
    if given.tear:
        trained[-4].data.neg_()
    if given.way == "closure":
        optimizer.step(functools.partial(backward, step))
    else:
        backward(step)
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad()
    if given.way == "frozen" and step == 10:
        blocks[1][0].weight.data.neg_()
    if step == given.spoil_at:
        blocks[2][0].weight.data[1000, 1000] = float("nan")
    if given.check and (step % 4 == 0 or given.tear):
        expected[step] = own_state()

last = checksum(own_state())
if dist.get_rank() == 0:
    for step, tensors in expected.items():
        if os.path.exists(path := f"{checkpoints.folder}/step-{step:08}"):
            print("checkpoint", step, checksum(saved_state(path)) == checksum(tensors))
    print("checksum", last)
dist.destroy_process_group()
