"""Writes small training programs of many shapes. A seed decides all of one.

A program is run with `TRACKED` true or false, and is otherwise the same. It calls `tick()` wherever
a kill may come, and leaves its bits in `RESULT`.
"""

import random
import textwrap

HEAD = """
import contextlib, copy, itertools, random
import numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import *
if TRACKED:
    import dtrain
RANK, RANKS = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
ROWS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
SAMPLES = {samples} * RANKS
def noise():
    return torch.rand(()).item() + random.random() + np.random.rand()
"""

SEEDINGS = {
    "alike": "torch.manual_seed(1); random.seed(2); np.random.seed(3)",
    "by rank": "torch.manual_seed(RANK); random.seed(RANK); np.random.seed(RANK)",
    "numpy by rank": "torch.manual_seed(1); random.seed(2); np.random.seed(RANK)",
    # The caller seeds the first attempt alone, as if the program had left it to chance.
    "none": "",
}

MAP = """
class Data(Dataset):
    def __init__(self):
        self.own = np.random.default_rng(RANK)
        self.made_late = None
    def __len__(self):
        return SAMPLES
    def __getitem__(self, index):
{}
"""
STREAM = """
class Data(IterableDataset):
    def __init__(self):
        self.passes, self.order = 0, list(range(RANK, SAMPLES, RANKS))
    def part(self):
        worker = get_worker_info()
        return self.order[worker.id :: worker.num_workers] if worker else self.order
    def __iter__(self):
{}
"""
DATA = {
    "plain": (MAP, "return ROWS[index]"),
    "augmented": (MAP, "return ROWS[index] + noise()"),
    "own generator": (MAP, "return ROWS[index] + self.own.random()"),
    "module's generator": (MAP, "return ROWS[index] + DICE.random()"),
    "late generator": (
        MAP,
        "self.made_late = self.made_late or random.Random(5)\n"
        "return ROWS[index] + self.made_late.random()",
    ),
    "unreadable": (
        MAP,
        "row = ROWS[index] + noise()\nif index == 3 and RANKS == 1:\n    raise OSError\nreturn row",
    ),
    "random stream": (
        STREAM,
        "for _ in self.part():\n    yield ROWS[random.randrange(48)] + noise()",
    ),
    "shuffle buffer": (
        STREAM,
        "held = []\n"
        "for index in self.part():\n"
        "    held.append(index)\n"
        "    if len(held) > 3:\n"
        "        yield ROWS[held.pop(torch.randint(4, ()))]\n"
        "yield from ROWS[held]\n"
        "noise()",
    ),
    "counting stream": (
        STREAM,
        "self.passes += 1\n"
        "for index in np.random.default_rng(self.passes).permutation(self.part()):\n"
        "    yield ROWS[index] * self.passes",
    ),
    "stream shuffled in place": (
        STREAM,
        "if not get_worker_info():\n    random.shuffle(self.order)\nyield from ROWS[self.part()]",
    ),
}

OWN_SAMPLERS = """
class InPlace(Sampler):
    def __init__(self):
        self.order = list(range(RANK, SAMPLES, RANKS))
    def __len__(self):
        return len(self.order)
    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)
class Drawing(InPlace):
    def __iter__(self):
        return (int(torch.randint(SAMPLES, ())) for _ in self.order)
"""
SAMPLERS = {
    "in order": "batch_size=2",
    "shuffled": "batch_size=3, shuffle=True",
    "own generator": "batch_size=3, shuffle=True, generator=torch.Generator().manual_seed(RANK)",
    "distributed": "batch_size=2, sampler=DistributedSampler(data, RANKS, RANK)",
    "weighted": "batch_size=2, sampler=WeightedRandomSampler(range(1, SAMPLES + 1), 9)",
    "in place": "batch_size=2, sampler=InPlace(), drop_last=True",
    "drawing": "batch_size=2, sampler=Drawing()",
}
WRAPPER = """
class {name}:
    def __init__(self, loader):
        self.loader, self.sampler = loader, loader.sampler
    def __len__(self):
        return len(self.loader)
    def __iter__(self):
        held = []
        for batch in self.loader:
            held.append(batch + noise())
            if len(held) > 1:
                yield held.pop(0)
        yield from held
loader = {name}(loader)
"""

MODEL = """
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))
net.register_buffer("seen", torch.zeros(()))
model, state = net, {}
"""
DDP = "model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-5{})\n"
WRAPPINGS = {
    "none": "",
    "ddp": DDP.format(""),
    "bucket views": DDP.format(", gradient_as_bucket_view=True"),
    "static graph": DDP.format(", static_graph=True"),
    "sparse": "net.words = nn.Embedding(8, 8, sparse=True)\n"
    "net[0].register_forward_hook(lambda _, x, y: y + WORDS(x[0].argmax(1)))\n"
    "WORDS = net.words\n"
    "net.forward = lambda x: net[3](net[2](net[1](net[0](x))))\n" + DDP.format(""),
    "unused parameters": DDP.format(", find_unused_parameters=True"),
    "inner module": DDP.format("") + "state['model'] = net",
    "bypassed": DDP.format("") + "state['model'], model = model, net",
    "powersgd": DDP.format("").replace(", bucket_cap_mb=1e-5", "")
    + "from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power\n"
    "hook = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)\n"
    "model.register_comm_hook(hook, power.powerSGD_hook)",
    "zero": DDP.format(""),
    "fsdp": "from torch.distributed.fsdp import fully_shard\n"
    "fully_shard(net, mesh=dist.device_mesh.init_device_mesh('cpu', (RANKS,)))",
}
OPTIMIZERS = ["torch.optim.Adam({}, lr=0.02)", "torch.optim.SGD({}, lr=0.02, momentum=0.9)"]
ZERO = (
    "__import__('torch.distributed.optim').distributed.optim"
    ".ZeroRedundancyOptimizer({}, torch.optim.Adam, lr=0.02)"
)
# Each has how it is built, and where it is stepped.
SCHEDULERS = {
    "none": ("None", ""),
    "each step": ("schedules.CosineAnnealingWarmRestarts(optimizer, 5)", "step"),
    "function": ("schedules.LambdaLR(optimizer, lambda step: 1 / (1 + step))", "step"),
    "each epoch": ("schedules.ExponentialLR(optimizer, 0.8)", "bottom"),
    "top of the epoch": ("schedules.ExponentialLR(optimizer, 0.8)", "top"),
    "plateau": ("schedules.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)", "plateau"),
}

FUNCTIONS = """
def backward(x, is_last=True):
    tick()
    is_quiet = not is_last and {no_sync} and hasattr(model, "no_sync")
    with model.no_sync() if is_quiet else contextlib.nullcontext():
        net.seen += 1
        ((model(x) * scale - x.sum(1, True)).square().mean() / net.seen.sqrt()).backward()
    tick()
def update():
    optimizer.step()
    {after_update}
    tick()
def validate():
    tick()
    with torch.no_grad():
        loss = sum(model.eval()(x).square().mean() for x in held_out)
    model.train()
    if RANKS > 1:
        dist.all_reduce(loss)
    tick()
    return loss
def name_epoch(epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
def logged(batches):
    for batch in batches:
        yield batch
def one_ahead(batches):
    batches = iter(batches)
    following = next(batches) * 1
    for batch in batches:
        current, following = following, batch * 1
        yield current
    yield following
def endless():
    for epoch in itertools.count():
        name_epoch(epoch)
        yield from loader
def take():
    global batches
    while True:
        try:
            return next(batches)
        except StopIteration:
            batches = iter(loader)
        except OSError:
            pass
"""

# The body of an epoch. `{a}` batches make an update, and `{clear}` may clear the gradients.
EPOCH_BODIES = {
    "plain": "for x in loader:\n    {clear}; backward(x); update()",
    "enumerate": """
        for i, x in enumerate({through}(loader), 1):
            is_last = i % {a} == 0 or i == length
            backward(x * (1 + i / 9), is_last)
            if is_last:
                update(); optimizer.zero_grad()""",
    "left over": """
        for i, x in enumerate(loader):
            backward(x)
            if i % 2:
                update(); optimizer.zero_grad()""",
    "break": """
        for i, x in enumerate(loader):
            if i == 3: break
            {clear}; backward(x); update()""",
    "look": """
        for i, x in enumerate(loader):
            {clear}; backward(x); update()
            if i == 1 and RANK == 0 and MAY_LOOK: next(iter(loader))""",
    "islice": "for x in itertools.islice(loader, 3):\n    {clear}; backward(x); update()",
    "ahead": "for x in one_ahead(loader):\n    {clear}; backward(x); update()",
    "zip": "for y, x in zip(other, loader):\n    {clear}; backward(x + y.mean()); update()",
    "no loader": """
        for rows in torch.randperm(12).view(4, 3):
            {clear}; backward(ROWS[rows]); update()""",
}
# What comes before the loop over steps, and how a step gets a batch.
STEP_SOURCES = {
    "chain": ("batches = itertools.chain.from_iterable(itertools.repeat(loader))", "next(batches)"),
    "generator": ("batches = endless()", "next(batches)"),
    "try": ("batches = iter(loader)", "take()"),
    "generator ahead": ("batches = one_ahead(endless())", "next(batches)"),
    "variable ahead": (
        "batches = endless()\nheld = [next(batches)]",
        "held.append(next(batches)) or held.pop(0)",
    ),
    "cycle": ("batches = itertools.cycle(loader)", "next(batches)"),
}
LOOPS = [
    *(f"epochs: {name}" for name in [*EPOCH_BODIES, "plain", "enumerate"]),
    *(f"steps: {name}" for name in STEP_SOURCES),
    *("steps: batch by batch", "after_step: recipe", "after_step: recipe", "after_step: endless"),
]


def _indented(text, levels=1):
    return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * levels)


class Program:
    def __init__(self, seed, has_torchdata=False, length=1, fixed=None):
        self._epochs, self._steps = 3 * length, 13 * length
        self._dice = random.Random(seed)
        self.choices, self._fixed = {}, fixed or {}
        pick = self._pick
        self.ranks = pick("ranks", [1, 1, 2, 2, 3])
        self._shape, _, self._detail = pick("loop", LOOPS).partition(": ")
        self._has_epochs = self._shape == "epochs" or self._detail == "recipe"
        parts = [
            HEAD.format(samples=pick("samples", [8, 11, 12])),
            SEEDINGS[pick("seeding", SEEDINGS)],
        ]
        parts += [*self._data(has_torchdata), *self._model(), self._loop()]
        parts.append(
            "tensors = [*net.state_dict().values(), scale, *average.values()]\n"
            "RESULT = [getattr(one, 'to_local', lambda: one)().tolist() for one in tensors]\n"
            "RESULT += [optimizer.param_groups[0]['lr'], noise()]"
        )
        self.source = "\n".join(parts) + "\n"

    def _pick(self, name, choices):
        self.choices[name] = self._fixed.get(name, self._dice.choice(list(choices)))
        return self.choices[name]

    def _data(self, has_torchdata):
        kinds = [name for name in DATA if name != "unreadable" or self._detail == "try"]
        if self._detail == "recipe":
            kinds = [name for name in kinds if DATA[name][0] is MAP]
        template, body = DATA[self._pick("data", kinds)]
        options = (
            "batch_size=2" if template is STREAM else SAMPLERS[self._pick("sampler", SAMPLERS)]
        )
        workers = self._pick("workers", [0, 0, 1, 2])
        options += f", num_workers={workers}"
        if workers:
            options += f", persistent_workers={self._pick('persistent', [False, True])}"
            seeding = "lambda worker: np.random.seed(100 * RANK + worker)"
            options += f", worker_init_fn={self._pick('worker seeds', [None, seeding])}"
        yield "DICE = random.Random(4)" + template.format(_indented(body, 2)) + OWN_SAMPLERS
        kind = "DataLoader"
        if self._pick("stateful", [False, False, False, True]) and has_torchdata:
            kind = "StatefulDataLoader"
            yield "from torchdata.stateful_dataloader import StatefulDataLoader"
        yield f"data = Data()\nloader = {kind}(data, {options})"
        # A second pass would take over the workers, or shuffle the list, that the first one reads.
        is_shared = "in place" in self.choices["data"] + self.choices.get("sampler", "")
        is_shared |= self.choices["data"] == "unreadable" or bool(self.choices.get("persistent"))
        yield f"MAY_LOOK = {not is_shared}"
        yield f"length = {'None' if template is STREAM else 'len(loader)'}"
        wrappers = [None, None, None, None, "PrefetchLoader", "Unknown"]
        if self.choices["data"] != "unreadable" and self._pick("wrapper", wrappers):
            yield WRAPPER.format(name=self.choices["wrapper"])
        validation = [
            "",
            ", num_workers=1, persistent_workers=True",
            ", generator=torch.Generator()",
        ]
        yield (
            "other = DataLoader(ROWS, 2, shuffle=True)\n"
            "held_out = DataLoader(ROWS[:4], 2, True, collate_fn=lambda rows: torch.stack(rows)"
            f" + noise(){self._pick('validation', validation)})"
        )

    def _model(self):
        wrapping = self._pick("wrapping", [*WRAPPINGS, "ddp"] if self.ranks > 1 else ["none"])
        extras = ["none", "average", "loose parameter", "thaw", "kept gradients"]
        extra = self._pick("extra", extras[:1] if wrapping in ("fsdp", "zero") else extras)
        yield MODEL + WRAPPINGS[wrapping]
        yield f"scale = torch.ones((), requires_grad={extra == 'loose parameter'})"
        yield f"average = {'copy.deepcopy(net.state_dict())' if extra == 'average' else {}}"
        trained = {"thaw": "net[3].parameters()", "loose parameter": "[*net.parameters(), scale]"}
        optimizers = ["torch.optim.SGD({}, lr=0.02)"] if wrapping == "sparse" else OPTIMIZERS
        make = ZERO if wrapping == "zero" else self._pick("optimizer", optimizers)
        yield "optimizer = " + make.format(trained.get(extra, "net.parameters()"))
        names = [name for name, (_, at) in SCHEDULERS.items() if self._has_epochs or at == "step"]
        make, self._stepped_at = SCHEDULERS[
            self._pick("scheduler", ["none"] if extra == "thaw" else names)
        ]
        yield f"schedules = torch.optim.lr_scheduler\nscheduler = {make}"
        clearing = self._pick("clearing", ["before", "after", "after, to zero", "by the model"])
        self._clear = {"before": "optimizer.zero_grad()", "by the model": "net.zero_grad()"}.get(
            clearing if extra != "kept gradients" else "", "pass"
        )
        after = ["scheduler.step()"] * (self._stepped_at == "step")
        if clearing.startswith("after") and extra != "kept gradients":
            after.append(f"optimizer.zero_grad(set_to_none={clearing == 'after'})")
        if extra == "average":
            after.append("[average[k].lerp_(v, 0.1) for k, v in net.state_dict().items()]")
        no_sync = wrapping != "static graph" and self._pick("no_sync", [False, True])
        yield FUNCTIONS.format(after_update="; ".join(after) or "pass", no_sync=no_sync)
        named = ["'optimizer': optimizer", "'average': average"]
        named += ["'data': loader"] * (self._detail != "no loader")
        named += ["'other': other"] * (self._detail == "zip")
        named += ["'scheduler': scheduler"] * self._pick("names the scheduler", [False, True])
        every = self._pick("every_steps", [1, 1, 2, 3])
        yield (
            f"state = {{'model': model, **state, {', '.join(named)}}}\n"
            f"if TRACKED:\n    checkpoints = dtrain.Checkpointer(state, FOLDER, {every})"
        )

    def _epoch(self, body):
        top = ["tick()", "name_epoch(epoch)"]
        top += ["scheduler.step()"] * (self._stepped_at == "top")
        if self.choices["extra"] == "thaw":
            top.append("if epoch == 1: optimizer.add_param_group({'params': net[0].parameters()})")
        at_top = ["pass", "noise()", "validate()", "net.seen += 1"]
        if self.choices["wrapping"] != "fsdp":
            at_top.append("net[0].weight.data.mul_(0.9)")
        top.append(self._pick("top of the epoch", at_top))
        bottom = {"bottom": "validate(); scheduler.step()", "plateau": "scheduler.step(validate())"}
        lines = [*top, _indented(body, 0), bottom.get(self._stepped_at, "validate()")]
        return _indented("\n".join(lines))

    def _loop(self):
        accumulated = self._pick("accumulated", [1, 2, 3])
        if self._shape == "epochs":
            through = self._pick("through", ["", "logged"])
            body = EPOCH_BODIES[self._detail].format(
                a=accumulated, clear=self._clear, through=through
            )
            head = f"for epoch in (checkpoints.epochs if TRACKED else range)({self._epochs}):\n"
            return head + self._epoch(body)
        if self._shape == "after_step":
            return self._own_loop()
        count = self._steps
        counted = f"steps = checkpoints.steps({count}) if TRACKED else range(1, {count} + 1)\n"
        source = "generator" if self._detail == "batch by batch" else self._detail
        before, batch = STEP_SOURCES[source]
        body = f"{self._clear}\nfor part in range({accumulated}):\n"
        body += f"    backward({batch}, part == {accumulated - 1})\nupdate()"
        if self._detail == "batch by batch":
            body = f"backward({batch}, step % 3 == 0)\nif step % 3 == 0: update(); net.zero_grad()"
        if self.choices["extra"] == "thaw":
            body += "\nif step == 6: optimizer.add_param_group({'params': net[0].parameters()})"
        body += "\nif step % 6 == 0: validate()"
        if self._detail in ("chain", "try") and self._pick("looks", [False, True]):
            body += "\nif step % 4 == 1 and MAY_LOOK: next(iter(loader))"
        return f"{counted}{before}\nfor step in steps:\n{_indented(body)}"

    def _own_loop(self):
        step = (
            f"step += 1; {self._clear}; backward(x); update()\n"
            "if TRACKED and not checkpoints.after_step(step):\n"
            "    raise SystemExit(checkpoints.exit_status)"
        )
        loop = f"while step < {self._steps}:\n    x = next(batches)\n{_indented(step)}"
        if self._detail == "recipe":
            loop = f"for epoch in range(step // length, {self._epochs}):\n"
            loop += self._epoch(f"for x in loader:\n{_indented(step)}")
        return (
            f"step = checkpoints.restore() if TRACKED else 0\nbatches = endless()\n{loop}\n"
            "if TRACKED:\n    checkpoints.save(); checkpoints.close()"
        )
