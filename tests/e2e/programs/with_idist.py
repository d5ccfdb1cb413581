"""One program for any of ignite's back ends, which names none of them in an import."""

import sys

import faults
import ignite.distributed as idist
import torch


def train(_local_rank):
    torch.manual_seed(idist.get_rank())
    model = idist.auto_model(torch.nn.Linear(4, 2))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    total = idist.all_reduce(idist.get_rank() + 1)
    faults.report(rank=idist.get_rank(), sum=total, weights=next(model.parameters()).tolist())


with idist.Parallel(backend=sys.argv[1]) as parallel:
    parallel.run(train)
