"""The layout holds: a folder includes only those that are listed before it, and so in Python."""

import ast
import graphlib
import re

import pytest
from harness import ROOT

PARTS = ["common", "runtime", "rendezvous", "python", "launcher", "worker"]
RUNTIME = "ipc rank checkpoint snapshot transfer storage session"
LAUNCHER = (
    "plan supervisor process output http network role etcd observe doctor remote agent "
    "mirror track job cli"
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
        (ROOT / "runtime", RUNTIME.split()),
        (ROOT / "launcher", LAUNCHER.split()),
        (ROOT / "worker/dtrain", WORKER.split()),
    ],
    ids=["parts", "runtime", "launcher", "worker"],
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


def test_the_launchers_python_has_no_import_circle():
    top = ROOT / "launcher" / "python"
    files = {
        ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): file
        for file in top.rglob("*.py")
    }

    def imported_by(file):
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                module = getattr(node, "module", alias.name)
                yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in files else module

    graph = {name: files.keys() & imported_by(file) for name, file in files.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20


def test_only_one_module_of_the_package_has_private_names_of_others():
    def foreign_names(file):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = (
            {node.attr for node in attributes} - own - {"_asdict", "_exit", "_getframe", "_replace"}
        )
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
                used.update(one.value for one in node.args[1:2] if isinstance(one, ast.Constant))
        return sorted(name for name in used if re.fullmatch("_[a-z].*", name))

    files = sorted((ROOT / "python" / "dtrain").rglob("*.py"))
    found = {file.name: foreign_names(file) for file in files if file.name != "_private.py"}
    assert {name: names for name, names in found.items() if names} == {}
