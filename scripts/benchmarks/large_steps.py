"""The jobs that large.py measures. Each prints one line of JSON."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

import dtrain
import psutil
import torch


def held_by_launcher() -> int:
    """The bytes of its files in memory that hold snapshots."""
    launcher = [one for one in psutil.Process().parents() if one.name().startswith("dtrain")][-1]
    files = Path(f"/proc/{launcher.pid}/fd").iterdir()
    found = (one.stat() for one in files if "dtrain-snapshot" in os.path.realpath(one))
    return sum({one.st_ino: one.st_blocks * 512 for one in found}.values())


def lora() -> dict[str, float]:
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(os.environ["MODEL"])
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, fan_in_fan_out=True))
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer}, every_steps=3)
    for _ in checkpoints.steps(6):
        tokens = torch.randint(50000, (2, 16))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        held = held_by_launcher()
    later = [one.stat() for one in Path(checkpoints.folder, "step-00000006").iterdir()]
    return {
        "written": sum(one.st_size for one in later if one.st_nlink == 1),
        "held": held,
        "changing": 3 * sum(one.nbytes for one in trained),
        "frozen": sum(one.nbytes for one in model.parameters() if not one.requires_grad),
    }


def slow_saves() -> dict[str, float]:
    """Its steps sleep, as they would while a GPU works."""
    checkpoints = dtrain.Checkpointer({"model": torch.nn.Linear(4, 4)}, every_seconds=0.3)
    checkpoints.restore()
    checkpoints.after_step(1)
    began = time.perf_counter()
    checkpoints.save()
    times = {"save": time.perf_counter() - began}
    for name in ("plain", "tracked"):
        began = time.perf_counter()
        for step in range(2, 102):
            time.sleep(0.05)
            if name == "tracked":
                checkpoints.after_step(step)
        times[name] = time.perf_counter() - began
    return times


def restore(count: int) -> dict[str, float]:
    """A layer and its optimizer's state are eight tensors."""
    for _ in range(2):
        model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(count // 8))
        optimizer = torch.optim.Adam(model.parameters())
        checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer}, "saved")
        began = time.perf_counter()
        steps = checkpoints.steps(1)
        seconds = time.perf_counter() - began
        for _ in steps:
            for one in model.parameters():
                one.grad = torch.ones_like(one)
            optimizer.step()
            optimizer.zero_grad()
    return {"seconds": seconds}


if sys.argv[1] == "restore":
    print(json.dumps(restore(int(sys.argv[2]))))
else:
    print(json.dumps({"lora": lora, "slow-saves": slow_saves}[sys.argv[1]]()))
