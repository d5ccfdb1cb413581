"""Fits y = 3x with Transformers' Trainer. With an argument it goes on for ever, and after its first
step rank 1 writes its pid to the file that is named."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Line(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(inputs), labels)}


class Reporter(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1 and args.process_index == 1 and sys.argv[1:]:
            Path(sys.argv[1]).write_text(f"{os.getpid()}\n")


model = Line(1, 1)
arguments = TrainingArguments(
    tempfile.gettempdir(),
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=10**9 if sys.argv[1:] else 80,
    optim="sgd",
    learning_rate=0.5,
    max_grad_norm=0,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
data = [{"inputs": x, "labels": 3 * x} for x in torch.linspace(-1, 1, 64).unsqueeze(1)]
Trainer(model, arguments, train_dataset=data, callbacks=[Reporter()]).train()
print("result", arguments.process_index, arguments.world_size, model.weight.item())
torch.distributed.destroy_process_group()
