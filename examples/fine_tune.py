"""Fine-tunes a pretrained language model on a text file, with Transformers' Trainer.

    dtrain launch --nproc-per-node 2 --max-restarts 9 --run-dir runs/tuned examples/fine_tune.py

The line with `attach` is all that dtrain adds.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import dtrain
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

CONTEXT = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--text", type=Path, default=Path(argparse.__file__))
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), verbose=False)
rows = torch.tensor(tokens["input_ids"]).unfold(0, CONTEXT, CONTEXT)
has_gpu = torch.cuda.is_available()
arguments = TrainingArguments(
    os.path.join(os.environ.get("DTRAIN_RUN_DIR", "."), "tuned"),
    max_steps=options.steps,
    per_device_train_batch_size=2,
    logging_steps=5,
    save_strategy="no",
    use_cpu=not has_gpu,
    ddp_backend="gloo" if "RANK" in os.environ and not has_gpu else None,
    ddp_find_unused_parameters=False,
    report_to=[],
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
dtrain.integrations.transformers.attach(trainer)
trainer.train()
trainer.save_model()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
