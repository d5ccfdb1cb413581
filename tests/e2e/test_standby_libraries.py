"""Each library that a standby may import early is indifferent to when it is imported."""

import importlib.util
import json
import re
import runpy
import sys

import pytest
from harness import ROOT

LISTED = runpy.run_path(ROOT / "launcher/python/_dtrain/standby/libraries.py")["LISTED"]
# These load their parts only when those are asked for.
PARTS = {
    "PIL": "import PIL.Image",
    "dtrain": "from dtrain import Checkpointer",
    "huggingface_hub": "from huggingface_hub import snapshot_download",
    "ignite": "import ignite.handlers",
    "scipy": "import scipy.stats",
    "sklearn": "import sklearn.model_selection",
    "torch": "import torch._dynamo, torch.distributed.fsdp",
    "torchdata": "import torchdata.stateful_dataloader",
    "transformers": "from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer",
    "trl": "from trl import DPOTrainer, SFTTrainer",
}

# It prints what the import did that would make its moment matter.
# The standby itself watches `random`.
WITNESS = """
import json, logging, multiprocessing, os, sys
import numpy.random
here, found = os.getcwd(), set()

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "os.chdir"):
        found.add(event)
    elif event in ("open", "os.mkdir", "os.remove", "os.rename", "os.listdir", "os.scandir"):
        path = arguments[0]
        # The event of a name that is relative to a descriptor does not tell of that descriptor.
        if isinstance(path, (str, os.PathLike)) and os.path.lexists(path):
            if os.path.abspath(path).startswith(here):
                found.add(f"{event} {os.path.basename(path)}")

def surroundings():
    return {
        "numpy.random": repr(numpy.random.get_state()),
        "logging": (logging.root.level, logging.root.handlers[:]),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "files": sorted(os.listdir()),
        "argv": sys.argv[:],
    }

before = surroundings()
sys.addaudithook(watch)
exec(sys.argv[1])
doings = set(found)
doings.update(name for name, value in surroundings().items() if value != before[name])
if torch := sys.modules.get("torch"):
    unused = torch.Generator().manual_seed(torch.initial_seed())
    if torch.initial_seed() < 2**32 or not torch.get_rng_state().equal(unused.get_state()):
        doings.add("torch's generator")
print(json.dumps(sorted(doings)))
"""


def doings_of(start, tmp_path, code):
    (tmp_path / "work").mkdir()
    for name in ("latest", ".env", "config.yaml"):
        (tmp_path / "work" / name).touch()
    job = start(sys.executable, "-P", "-c", WITNESS, code, cwd=tmp_path / "work").finish()
    return json.loads(job.stdout.splitlines()[-1])


@pytest.mark.libraries
@pytest.mark.parametrize("name", sorted(LISTED))
def test_importing_a_listed_library_leaves_the_program_as_it_was(start, tmp_path, name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}: scripts/test-all libraries runs this")
    assert doings_of(start, tmp_path, PARTS.get(name, f"import {name}")) == []


def test_the_witness_sees_what_would_go_wrong(start, tmp_path):
    code = (
        "open('latest').read(); open('log', 'w'); numpy.random.rand();"
        "logging.basicConfig(); multiprocessing.Lock(); import torch; torch.rand(1)"
    )
    assert doings_of(start, tmp_path, code) == [
        *("files", "logging", "numpy.random", "open latest", "start method"),
        "torch's generator",
    ]


def test_the_manual_lists_the_same_libraries():
    page = (ROOT / "docs/python/unchanged-scripts.md").read_text()
    listed = re.search(r"^The list is (.*?)\.\n\n", page, re.MULTILINE | re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == LISTED
