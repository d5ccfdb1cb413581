"""The data and the model of the XLA examples. Importing this builds both, on the CPU."""

import math
import os

import torch
from torch import nn

torch.manual_seed(0)
LABELS = torch.randint(3, (1536,))
_radius = 0.1 + torch.rand(len(LABELS))
_angle = 2 * math.pi * LABELS / 3 + 3 * _radius + 0.2 * torch.randn(len(LABELS))
POINTS = _radius[:, None] * torch.stack([_angle.cos(), _angle.sin()], dim=1)

MODEL = nn.Sequential(
    nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
)
print(f"built the model in process {os.getpid()}")


def accuracy(model: nn.Module, indices: torch.Tensor, device: torch.device) -> float:
    with torch.no_grad():
        guesses = model.eval()(POINTS[indices].to(device)).argmax(1).cpu()
    return float((guesses == LABELS[indices]).float().mean())
