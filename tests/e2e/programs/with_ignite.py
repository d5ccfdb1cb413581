"""Fits y = 3x with ignite.distributed."""

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_trainer


def train(_local_rank):
    x = torch.linspace(-1, 1, 64).unsqueeze(1)
    loader = idist.auto_dataloader(torch.utils.data.TensorDataset(x, 3 * x), batch_size=16)
    model = idist.auto_model(torch.nn.Linear(1, 1))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.3))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    trainer.add_event_handler(
        Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(trainer.state.epoch)
    )
    trainer.run(loader, max_epochs=10)
    print("result", idist.get_rank(), idist.get_world_size(), model.module.weight.item())


with idist.Parallel(backend="gloo") as parallel:
    parallel.run(train)
