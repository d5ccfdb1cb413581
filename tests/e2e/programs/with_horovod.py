import sys

import faults
import horovod.torch as hvd
import torch
import torch.utils.data.distributed

hvd.init()
if "--twice" in sys.argv:
    hvd.shutdown()
    hvd.init(process_sets=[hvd.ProcessSet([0, 1])])
torch.manual_seed(hvd.rank())
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
for step in range(1, 7):
    if step == 4:
        faults.strike(hvd.rank())
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
faults.report(
    rank=hvd.rank(),
    place=[hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()],
    sum=hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item(),
    weights=model.weight.tolist(),
    controller="mpi" if hvd.mpi_enabled() else "gloo",
)
