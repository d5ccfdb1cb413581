"""A Lightning job without dtrain's line, which leaves saving and requeueing to Lightning."""

import os
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor([index / 64])


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self):
        print(f"rank {self.global_rank} of {self.trainer.world_size} from {self.global_step}")

    def on_train_batch_start(self, *_):
        # Lightning's handler calls a barrier, so the signal must find no rank in a collective.
        if self.global_step == 5 and "SLURM_RESTART_COUNT" not in os.environ:
            Path(f"waiting{self.global_rank}").touch()
            while True:
                time.sleep(0.01)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch), 3 * batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


model = Line()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=10,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    plugins=[SLURMEnvironment()] if os.environ.get("SLURM_PLUGIN") else None,
)
trainer.fit(model, torch.utils.data.DataLoader(Samples(), 2, num_workers=1))
print("result", trainer.global_step, model.layer.weight.item())
