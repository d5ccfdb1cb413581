"""Trains on XLA's devices, in the way that the first argument names."""

import os
import sys

import dtrain
import faults
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

way = sys.argv[1]
rank = int(os.environ.get("RANK", "0"))


def train(_index):
    if way == "gloo":
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    device = torch_xla.device()
    layers = [torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 2)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    if way == "spmd":
        mesh = xs.Mesh(range(4), (4,), ("data",))
        xs.mark_sharding(model[0].weight, mesh, ("data", None))
    torch.manual_seed(rank)
    steps = range(1, 7)
    if "--tracked" in sys.argv:
        steps = dtrain.Checkpointer({"model": model, "optimizer": optimizer}, every_steps=1).steps(
            6
        )
    for step in steps:
        if step == 4:
            faults.strike(1 if way == "spmd" else rank)
        batch = torch.randn(8, 4).to(device)
        if way == "spmd":
            xs.mark_sharding(batch, mesh, ("data", None))
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        for parameter in model.parameters() if way == "gloo" else ():
            dist.all_reduce(gradient := parameter.grad.cpu())
            parameter.grad.copy_(gradient)
        xm.optimizer_step(optimizer) if way in ("launch", "spawn") else optimizer.step()
        dtrain.log(loss=loss, step=step)
        torch_xla.sync()
    sharded = (model[0].weight, optimizer.state[model[0].weight]["exp_avg"])
    faults.report(
        rank=rank,
        weights=model[0].weight.tolist(),
        shardings=[torch_xla._XLAC._get_xla_sharding_spec(one) for one in sharded],
    )


if __name__ == "__main__":
    if way == "spmd":
        xr.use_spmd()
        train(0)
    else:
        (xmp.spawn if way == "spawn" else torch_xla.launch)(train)
