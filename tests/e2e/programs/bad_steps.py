"""A training with one fault: WAY PART STEP RANK [FORM] [once].

WAY is how it trains, and PART is where the fault is. The faulty line ends in that part's name.
"""

import hashlib
import itertools
import os
import sys

import dtrain
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

WAY, PART, STEP, CULPRIT = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
RANK, FORM = int(os.environ["RANK"]), (sys.argv[5:] or ["nan"])[0]
IS_HEALED = "once" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
BAD = {"nan": torch.nan, "inf": torch.inf, "one": torch.nan, "raise": 0.0}[FORM]
STEPS, BATCH = 24, 4
step = 0


def is_due(part):
    return (part, step, RANK) == (PART, STEP, CULPRIT) and not (IS_HEALED or "HEALED" in os.environ)


def factor_like(tensor):
    """Of one element, which under FSDP2 is another rank's, or of all."""
    factor = torch.ones_like(tensor)
    factor.view(-1)[-CULPRIT - 1 if FORM == "one" else slice(None)] = 0
    return factor


class Samples:
    """Ranks take their turns in order, so each step's samples are known."""

    def __init__(self):
        self.rows = torch.randn(2 * BATCH * STEPS, 8, generator=torch.Generator().manual_seed(1))
        first = 2 * BATCH * (STEP - 1)
        self.bad = first + (BATCH * CULPRIT + 1 if WAY == "trainer" else 2 + CULPRIT)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        if PART == "data" and index == self.bad and not IS_HEALED:
            if FORM == "raise":
                raise ValueError("cannot decode")
            row[3] = BAD
        return {"x": row, "labels": self.rows[index].flip(0)}


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / factor_like(gradient)  # backward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 8)

    def forward(self, x, labels):
        hidden = self.drop(self.first(x))  # data
        if is_due("forward") and FORM == "raise":
            raise ValueError("cannot compute")
        if is_due("forward"):
            hidden = (hidden * 1e4).exp() if FORM == "inf" else hidden.log()  # forward
        # A mask and a NaN that leads nowhere are no faults.
        scores = hidden.masked_fill(torch.eye(BATCH, 16, dtype=torch.bool), -torch.inf).softmax(1)
        hidden = hidden + scores + hidden.detach().sqrt().nan_to_num(0, 0, 0)
        weight = Spoil.apply(self.last.weight) if is_due("backward") else self.last.weight
        output = nn.functional.linear(hidden, weight, self.last.bias)
        return {"loss": (output - labels).square().mean()}


class Optimizer(torch.optim.AdamW):
    def step(self, closure=None):
        super().step(closure)
        if is_due("optimizer"):
            weight = self.param_groups[0]["params"][0].data
            weight = weight.to_local() if WAY == "fsdp2" else weight
            weight.div_(factor_like(weight))  # optimizer


def with_trainer(model):
    import transformers
    from dtrain.integrations.transformers import attach

    class Counter(transformers.TrainerCallback):
        def on_step_begin(self, arguments, state, control, **_):
            global step  # noqa: PLW0603
            step = state.global_step + 1

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        "unused",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    optimizers = Optimizer(model.parameters()), None
    trainer = Trainer(
        model, arguments, train_dataset=Samples(), optimizers=optimizers, callbacks=[Counter()]
    )
    attach(trainer, every_steps=5)
    trainer.train()


def with_own_loop(model):
    global step  # noqa: PLW0603
    dist.init_process_group("gloo")
    if WAY == "fsdp2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = torch.compile(model) if WAY == "compiled" else model
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, samples = Optimizer(model.parameters()), Samples()
    sampler = DistributedSampler(samples, shuffle=False)
    loader = DataLoader(samples, BATCH, sampler=sampler, num_workers=int(WAY == "epochs"))
    state = {"model": model, "optimizer": optimizer, "data": loader}
    checkpoints = dtrain.Checkpointer(state, os.environ.get("FOLDER"), every_steps=5)

    def train(batch):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    if WAY == "epochs":
        for _ in checkpoints.epochs(1):
            for batch in loader:
                step = checkpoints.step + 1
                train(batch)
    else:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in checkpoints.steps(STEPS):  # noqa: B007
            train(next(batches))


torch.manual_seed(0)
net = Model()
with_trainer(net) if WAY == "trainer" else with_own_loop(net)
parts = (one.to_local() if WAY == "fsdp2" else one for one in net.parameters())
print(
    "weights",
    RANK,
    hashlib.sha1(b"".join(one.detach().numpy().tobytes() for one in parts)).hexdigest(),
)
dist.barrier()
dist.destroy_process_group()
