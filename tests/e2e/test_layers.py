"""No include points back up: a folder includes only those that are listed before it."""

import re

import pytest
from harness import ROOT

PARTS = ["common", "runtime", "rendezvous", "python", "launcher", "worker"]
LAUNCHER = (
    "plan supervisor process output http etcd network observe doctor remote agent track job cli"
)
WORKER = (
    "formats runtime shared_memory distributed optim checkpoint nn data metrics models tasks train"
)


def includes(folder):
    for file in sorted({*folder.rglob("*.h"), *folder.rglob("*.cpp")}):
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            places = [base / name for base in (ROOT, ROOT / "common", ROOT / "worker")]
            yield from ((file, header) for header in places if header.exists())


@pytest.mark.parametrize(
    ("top", "layers"),
    [
        (ROOT, PARTS),
        (ROOT / "launcher", LAUNCHER.split()),
        (ROOT / "worker/dtrain", WORKER.split()),
    ],
    ids=["parts", "launcher", "worker"],
)
def test_no_include_points_back_up(top, layers):
    upward = [
        f"{file.relative_to(ROOT)} includes {header.relative_to(ROOT)}"
        for place, layer in enumerate(layers)
        for file, header in includes(top / layer)
        if any(top / later in header.parents for later in layers[place + 1 :])
    ]
    assert upward == []
    assert top == ROOT or {file.parent.name for file in top.glob("*/*.cpp")} == set(layers)


def test_of_the_library_only_parallel_knows_the_launcher():
    knowing = {
        f.name for f, header in includes(ROOT / "worker") if ROOT / "launcher" in header.parents
    }
    assert knowing == {"parallel.cpp"}
