"""A loop of one's own. The kind is plain, ddp, compiled, zero, fsdp or accelerate."""

import contextlib

import dtrain
import torch
from torch import nn
from tracked_parts import (
    OWN,
    SAMPLES,
    keep_result,
    make_loader,
    make_model,
    make_test_loader,
    maybe_die,
    options,
    shard,
)

ACCUMULATED = 2

accelerator = None
if options.kind == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
elif options.kind != "plain":
    torch.distributed.init_process_group("gloo")

net = model = make_model()
if options.kind == "fsdp":
    shard(model)
elif options.kind in ("ddp", "compiled", "zero"):
    model = nn.parallel.DistributedDataParallel(model)
if options.kind == "compiled":
    model = torch.compile(model, backend="eager")
if options.kind == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 9)
scaler = torch.amp.GradScaler("cpu", growth_interval=11, growth_factor=1.01)

if accelerator:
    loader = make_loader(batch_size=6, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
elif options.kind == "plain":
    loader = make_loader(batch_size=12, shuffle=True)
else:
    loader = make_loader(batch_sampler=dtrain.ShardedSampler(SAMPLES, 12))


def batches():
    while True:
        yield from loader


tracked = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
steps = range(1, options.steps + 1)
if not options.untracked:
    checkpoints = dtrain.Checkpointer({**tracked, "data": loader}, every_steps=options.every_steps)
    steps = checkpoints.steps(options.steps)
data = batches()
for step in steps:
    for part in range(ACCUMULATED):
        is_silent = part + 1 < ACCUMULATED and hasattr(model, "no_sync")
        with model.no_sync() if is_silent else contextlib.nullcontext():
            loss = model(**next(data))["loss"]
            scaler.scale(loss / ACCUMULATED).backward()
    maybe_die(step)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()
    dtrain.log(loss=loss, lr=scheduler.get_last_lr()[0])
    if step % 5 == 0:
        with torch.no_grad():
            losses = [model.eval()(**batch)["loss"] for batch in make_test_loader()]
        dtrain.log(loss=torch.stack(losses).mean(), split="test")
        model.train()
    if accelerator and OWN and step % 8 == 0:
        accelerator.save_state(f"{OWN}/{step}")
keep_result(net)
if options.kind != "plain":
    torch.distributed.destroy_process_group()
