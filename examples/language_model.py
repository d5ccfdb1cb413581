"""Trains a small transformer to predict the next byte of Python's own source code. It runs offline.

    dtrain launch --nproc-per-node 2 --max-restarts 3 --run-dir runs/lm examples/language_model.py

Kill any rank while it runs, or let --kill-at do so. The last line is the same either way.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import os
import signal
from pathlib import Path

import dtrain
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

CONTEXT, WIDTH, BATCH = 64, 96, 12


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Returns each sample's loss."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        hidden = self.tokens(text[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        scores = self.head(hidden).transpose(1, 2)
        return nn.functional.cross_entropy(scores, text[:, 1:], reduction="none").mean(1)


def read_samples() -> torch.Tensor:
    files = sorted(Path(os.__file__).parent.glob("[a-c]*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    return text.unfold(0, CONTEXT + 1, CONTEXT).long()


def evaluate(model: nn.Module, samples: torch.Tensor, device: torch.device) -> float:
    batches = dtrain.ShardedSampler(samples, 4 * BATCH, evaluation=True)
    with torch.no_grad():
        total = sum(model.eval()(samples[indices].to(device)).sum() for indices in batches)
    model.train()
    if dist.is_initialized():
        dist.all_reduce(total)
    return float(total) / len(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    parser.add_argument("--kill-at", type=int, help="the step in which the last rank dies, once")
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    is_doomed = rank == ranks - 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model: nn.Module = LanguageModel().to(device)
    torch.manual_seed(1 + rank)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        if options.fsdp:
            from torch.distributed.fsdp import fully_shard

            for part in (*model.blocks, model):
                fully_shard(part, mesh=dist.init_device_mesh(device.type, (ranks,)))
        else:
            model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    samples = read_samples()
    held_out, samples = samples[:200], samples[200:]
    loader = DataLoader(samples, batch_sampler=dtrain.ShardedSampler(samples, BATCH))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer, "data": loader})
    for step in checkpoints.steps(options.steps):
        loss = model(next(batches).to(device)).mean()
        loss.backward()
        if is_doomed and step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        optimizer.zero_grad()
        dtrain.log(loss=loss)
        if step % 50 == 0:
            test_loss = evaluate(model, held_out, device)
            dtrain.log(loss=test_loss, split="test")
            if rank == 0:
                print(f"step {step}  test loss {test_loss:.4f}", flush=True)

    if rank == 0:
        weights = dtrain.load(checkpoints.folder, only="model")["model"].values()
        digest = hashlib.sha256(b"".join(one.numpy().tobytes() for one in weights)).hexdigest()
        print(f"the weights after step {checkpoints.step} have the checksum {digest[:12]}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
