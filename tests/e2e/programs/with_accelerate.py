"""Fits y = 3x with Hugging Face Accelerate."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
x = torch.linspace(-1, 1, 64).unsqueeze(1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 3 * x), 8, shuffle=True)
layer = torch.nn.Linear(1, 1)
model, optimizer, loader = accelerator.prepare(
    layer, torch.optim.SGD(layer.parameters(), 0.3), loader
)
for _ in range(10):
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
print("result", accelerator.process_index, accelerator.num_processes, layer.weight.item())
accelerator.end_training()
