"""Looking into run directories."""

import functools
import json
import re
import zlib

from harness import ROOT


@functools.cache
def _manuals_reader():
    page = (ROOT / "docs/reference/checkpoint-format.md").read_text()
    names = {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1], names)
    return names["read_checkpoint"]


def read_checkpoint(folder, tracked=None):
    """With the manual's own code. `tracked` picks the tensors under one name."""
    prefix = f"{tracked}/" if tracked else ""
    tensors = _manuals_reader()(folder)
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def checkpoint_of(job, step):
    return job.run_dir / "checkpoints" / f"step-{step:08}"


def saved_steps(job):
    manifests = job.run_dir.glob(f"checkpoints/step-{'[0-9]' * 8}/manifest.json")
    return sorted(int(one.parent.name[5:]) for one in manifests)


def is_intact(folder):
    files = json.loads((folder / "manifest.json").read_text())["files"]
    return all(
        f"{zlib.crc32((folder / name).read_bytes()):08x}" == entry["crc32"]
        for name, entry in files.items()
    )


def content_of(folder):
    """Every file, link and folder below it."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}
