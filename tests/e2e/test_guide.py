"""The programs of the guide for Python run, and so do loops of the shapes that it describes."""

import re
import shlex

import pytest
from harness import DTRAIN, ROOT
from tracked import needing

PAGES = ("guide.md", "verify.md", "frameworks.md")
GUIDE = "".join((ROOT / "docs" / "python" / page).read_text() for page in PAGES)
PROGRAMS = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL))


def test_the_guides_commands_run_and_print_what_it_shows(start, tmp_path):
    (tmp_path / "epochs.py").write_text(PROGRAMS["epochs.py"])
    commands = re.findall(r"^dtrain (.*)", "".join(GUIDE.split("```console")[1:]), re.MULTILINE)
    launched, resumed, verified = (
        start(DTRAIN, *shlex.split(one)).finish() for one in commands if one.endswith("epochs.py")
    )
    assert launched.stderr == ""
    assert "resuming after step 80" in resumed.stdout
    assert verified.stdout.splitlines()[-1] in GUIDE


@pytest.mark.parametrize(
    "name",
    [
        "steps.py",
        pytest.param("with_trainer.py", marks=needing("transformers")),
        pytest.param("with_lightning.py", marks=needing("lightning")),
    ],
)
def test_the_guides_programs_resume_exactly(start, tmp_path, name):
    (tmp_path / name).write_text(PROGRAMS[name])
    assert "exact: the job resumed" in start(DTRAIN, "verify", name).finish().stdout


HEAD = """
import os, sys, numpy, random, torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(rank); random.seed(rank); numpy.random.seed(rank)
def maybe_die(update):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if os.environ.get("KILLS", "").split()[attempt:][:1] == [str(update)]:
        os.kill(os.getpid(), 9)
"""
TAIL = """
print("bits", rank, [one.sum().item() for one in result.state_dict().values()], flush=True)
torch.distributed.destroy_process_group()
"""
# Each is a program, and the lines that make it resume.
LIKE_NANOGPT = (
    """
result = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
model = torch.nn.parallel.DistributedDataParallel(result)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
X, iter_num = torch.randn(8, 4), 0
while True:
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + iter_num)
    if iter_num % 4 == 0 and rank == 0:
        with torch.no_grad():
            model.eval()(torch.randn(8, 4)); model.train()
    for part in range(2):
        model.require_backward_grad_sync = part == 1
        loss, X = model(X).square().mean(), torch.randn(8, 4)
        scaler.scale(loss).backward()
    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    maybe_die(iter_num := iter_num + 1)
    if iter_num > 15:
        break
""",
    {
        "while True:": "import dtrain\n"
        "checkpoints = dtrain.Checkpointer({'model': model, 'optimizer': optimizer, "
        "'scaler': scaler, 'loop': dtrain.variables('X', 'iter_num')}, every_steps=2)\n"
        "for _ in checkpoints.steps(16):",
        "        break\n": "        break\ncheckpoints.save()\n",
    },
)
LIKE_TIMM = (
    """
import timm.data, timm.scheduler, timm.utils
from PIL import Image
class Pictures:
    transform = None
    def __len__(self):
        return 40
    def __getitem__(self, index):
        pixels = numpy.random.default_rng(index).integers(256, size=(24, 24, 3), dtype="uint8")
        return self.transform(Image.fromarray(pixels)), index % 3
loader = timm.data.create_loader(
    Pictures(), (3, 16, 16), 4, is_training=True, re_prob=0.5, auto_augment="rand-m9",
    num_workers=2, distributed=True, collate_fn=timm.data.FastCollateMixup(num_classes=3),
    device=torch.device("cpu"),
)
net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(768, 3))
model = torch.nn.parallel.DistributedDataParallel(net)
result, optimizer = timm.utils.ModelEmaV3(net, 0.9), torch.optim.SGD(net.parameters(), 0.01, 0.9)
scheduler = timm.scheduler.CosineLRScheduler(optimizer, 12, warmup_t=2, t_in_epochs=False)
def train(epoch):
    num_updates = epoch * 3
    for index, (x, y) in enumerate(loader):
        torch.nn.functional.cross_entropy(model(x), y).backward()
        if index % 2 or index == len(loader) - 1:
            optimizer.step(); optimizer.zero_grad()
            num_updates += 1
            result.update(net, step=num_updates); scheduler.step_update(num_updates)
            maybe_die(num_updates)
for epoch in range(4):
    loader.sampler.set_epoch(epoch)
    train(epoch)
""",
    {
        "for epoch in range(4):": "import dtrain\n"
        "checkpoints = dtrain.Checkpointer({'model': model, 'average': result, "
        "'optimizer': optimizer, 'data': loader}, every_steps=1)\n"
        "for epoch in checkpoints.epochs(4):",
        "num_updates += 1": "num_updates = epoch * 3 + index // 2 + 1",
    },
)


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        pytest.param(*LIKE_NANOGPT, id="nanogpt"),
        pytest.param(*LIKE_TIMM, id="timm", marks=pytest.mark.libraries),
    ],
)
def test_a_well_known_loop_needs_four_lines(python, source, changes):
    if "timm" in source:
        pytest.importorskip("timm", reason="scripts/test-all libraries runs this")

    def bits(job):
        return sorted(re.findall(r"bits .*", job.finish().stdout))

    plain = bits(python(2, HEAD + source + TAIL, "--start-method=fork"))
    for old, new in changes.items():
        source = source.replace(old, new)
    flags = ["--start-method=fork", "--max-restarts=3"]
    job = python(2, HEAD + source + TAIL, *flags, env={"KILLS": "5 7 9"})
    assert bits(job) == plain != []
    assert job.stdout.count("resuming after step") == 3
