"""A model and data in which all that can spoil a resume is at work."""

import argparse
import os
import random

import numpy as np
import torch
from dtrain._training import Training
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--steps", type=int, default=int(os.environ.get("STEPS", "1000000")))
parser.add_argument("--every-steps", type=int, default=7)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--persistent", action="store_true")
parser.add_argument("--stateful", action="store_true", help="use torchdata's loader")
parser.add_argument("--sharded", action="store_true", help="use FSDP2 within Lightning")
parser.add_argument("--old-name", action="store_true", help="import pytorch_lightning")
parser.add_argument("--calm", action="store_true", help="no dropout, BatchNorm or augmentation")
parser.add_argument("--no-augmentation", action="store_true")
parser.add_argument("--untracked", action="store_true", help="leave dtrain out")
parser.add_argument("--die-at", type=int, nargs="*", default=[], help="a step for each attempt")
parser.add_argument("--output")
options = parser.parse_args()

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
SAMPLES = 252
# A framework's own checkpoints go here.
OWN = os.environ.get("OWN_FOLDER")


class Samples(torch.utils.data.Dataset):
    def __init__(self, count=SAMPLES, is_noisy=True):
        self.inputs = torch.randn(count, 12, generator=torch.Generator().manual_seed(count))
        self.is_noisy = is_noisy and not options.calm and not options.no_augmentation

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        if self.is_noisy:
            inputs = inputs + 0.1 * (torch.randn(12) + random.random() + np.random.rand())
        return {"inputs": inputs, "labels": self.inputs[index, :3].argmax()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(301, 3)
        self.layers = nn.Sequential(
            nn.Linear(12, 257),
            nn.Identity() if options.calm else nn.BatchNorm1d(257),
            nn.Tanh(),
            nn.Dropout(0 if options.calm else 0.2),
            nn.Linear(257, 301),
            nn.Tanh(),
        )

    def forward(self, inputs, labels):
        if self.training and not options.calm:
            inputs = inputs * (1 + 0.01 * (random.random() + np.random.rand()))
        return {"loss": nn.functional.cross_entropy(self.last(self.layers(inputs)), labels)}


def make_model():
    torch.manual_seed(1)
    model = Net()
    torch.manual_seed(10 + RANK)
    random.seed(20 + RANK)
    np.random.seed(30 + RANK)
    return model


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (RANKS,))
    for part in (model.layers, model):
        fully_shard(part, mesh=mesh)


def make_loader(**sampling):
    kind = torch.utils.data.DataLoader
    if options.stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    workers = {"num_workers": options.workers, "persistent_workers": options.persistent}
    return kind(Samples(), **workers, **sampling)


def make_test_loader(is_kept=False):
    workers = (
        {"num_workers": 1, "persistent_workers": True} if is_kept and options.persistent else {}
    )
    return torch.utils.data.DataLoader(Samples(24, is_noisy=False), 6, **workers)


def say_once(word, said=set()):  # noqa: B006
    if RANK == 0 and word not in said:
        said.add(word)
        print(word, flush=True)


def announcing_restore(training, restore=Training.restore):
    """So that a test can aim a kill at the restore."""
    say_once("restoring")
    return restore(training)


Training.restore = announcing_restore

STEPS_SEEN = set()


def maybe_die(step):
    STEPS_SEEN.add(step)
    say_once("stepping" if len(STEPS_SEEN) < 4 else "advancing")
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if options.die_at[attempt : attempt + 1] == [step] and attempt % RANKS == RANK:
        os.kill(os.getpid(), 9)


def keep_result(model):
    if options.output and RANK == 0:
        torch.save(model.state_dict(), options.output)
