"""The set-up scripts on machines that lack something. Nothing here leaves loopback."""

import functools
import gzip
import http.server
import shutil
import threading

import pytest
from harness import ROOT
from reference import IDX_NAMES

FASHION = ROOT / "data" / "fashion-mnist"
FILES = sorted(f"{name}.gz" for names in IDX_NAMES.values() for name in names)


@pytest.fixture
def tools(tmp_path):
    """A PATH with the basic tools, and without Python or apt."""
    folder = tmp_path / "bin"
    folder.mkdir()
    basics = "bash dirname cat cp mv rm mkdir mktemp sed gzip sha256sum curl wget nproc"
    for name in basics.split():
        if shutil.which(name):
            (folder / name).symlink_to(shutil.which(name))
    return {"PATH": str(folder), "no_proxy": "*"}


@pytest.fixture
def mirror(tmp_path, tools):
    """A folder that stands in for the publisher."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        tools.update(
            FASHION_MNIST_URL=f"http://127.0.0.1:{server.server_port}",
            FASHION_MNIST_DIR=str(tmp_path / "not installed"),
        )
        yield folder
        server.shutdown()


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "a checkout"
    for name in ("scripts", "configs"):
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "environment.yml", copy)
    return copy


def test_without_python_there_is_one_clear_line(start, checkout, tools):
    (line,) = start(checkout / "scripts" / "run", env=tools).finish(1).stderr.splitlines()
    assert "found no python3" in line


def test_a_wrong_checksum_is_refused(start, checkout, tools, mirror):
    for name in FILES:
        (mirror / name).write_bytes(gzip.compress(b"something else"))
    job = start(checkout / "scripts" / "get-data", "fashion-mnist", env=tools).finish(1)
    assert "wrong checksum" in job.stderr
    assert not (checkout / "data").exists()


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs scripts/get-data fashion-mnist")
def test_the_publisher_is_the_last_resort(start, checkout, tools, mirror):
    shutil.copytree(FASHION, mirror, dirs_exist_ok=True)
    start(checkout / "scripts" / "get-data", "fashion-mnist", env=tools).finish()
    assert sorted(path.name for path in (checkout / "data" / "fashion-mnist").iterdir()) == FILES


@pytest.mark.parametrize(("visible", "built"), [(None, "build-cuda"), ("", "build")])
def test_run_builds_for_cuda_where_it_finds_a_gpu(
    start, checkout, tools, mirror, tmp_path, visible, built
):
    stand_ins = {tmp_path / "bin" / "nvidia-smi": "echo GPU-1"}
    for name in ("build", "build-cuda"):
        stand_ins[checkout / "scripts" / name] = f"echo made {name}"
        stand_ins[checkout / name / "bin" / "dtrain"] = f"echo ran {name}"
    for file, line in stand_ins.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{line}\n")
        file.chmod(0o755)
    job = start(
        checkout / "scripts" / "run", env={**tools, "CUDA_VISIBLE_DEVICES": visible}
    ).finish()
    assert job.stdout == f"made {built}\nran {built}\n"


def test_without_data_run_says_so_and_trains_on_generated_data(start, checkout, tools, mirror):
    (checkout / "scripts" / "build").write_text("#!/bin/sh\n")
    (checkout / "build").symlink_to(ROOT / "build")
    job = start(
        checkout / "scripts" / "run", "--nproc-per-node=2", "train.epochs=1", env=tools
    ).finish()
    assert "trains on the built-in generated data" in job.stderr
    assert "2 ranks" in job.stdout
    assert job.stdout.count("accuracy") == 1
