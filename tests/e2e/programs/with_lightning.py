"""Fits y = 3x with Lightning."""

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


x = torch.linspace(-1, 1, 64).unsqueeze(1)
model = Line()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=10, barebones=True
)
trainer.fit(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 3 * x), 8))
print("result", trainer.global_rank, trainer.world_size, model.layer.weight.item())
