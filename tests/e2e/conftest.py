import contextlib
import csv
import itertools
import json
import textwrap
import uuid
from pathlib import Path

import pytest
from harness import DTRAIN, Job
from sandbox import Sandbox
from terminal import Terminal


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """pytest's own is so long that the address of a DataLoader's socket in it may not fit."""
    return tmp_path_factory.mktemp(request.node.originalname.removeprefix("test_")[:16])


@pytest.fixture
def start(tmp_path):
    """Starts any command in the test's folder."""
    jobs = []

    def start_job(*command, **options):
        jobs.append(Job(command, tmp_path, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.clean_up()


@pytest.fixture
def launch(start, tmp_path):
    """Starts `dtrain launch` on so many ranks, with a run directory of its own."""
    numbers = itertools.count()

    def launch_job(ranks, *arguments, prefix=(), run_dir=None, **options):
        run_dir = run_dir or tmp_path / f"run{next(numbers)}"
        command = [DTRAIN, "launch", "--run-dir", run_dir, "--nproc-per-node", ranks, *arguments]
        return start(*prefix, *command, run_dir=run_dir, **options)

    return launch_job


@pytest.fixture
def shell(launch):
    """Launches a shell script on each rank."""

    def launch_script(ranks, script, *flags, **options):
        return launch(ranks, *flags, "--no-python", "bash", "-c", script, **options)

    return launch_script


@pytest.fixture
def python(launch, tmp_path):
    """Launches Python source on each rank."""

    def launch_source(ranks, source, *flags, light=False, **options):
        if light:
            # An empty `torch` beside the script spares a template the seconds of importing it.
            (tmp_path / "torch").mkdir(exist_ok=True)
            (tmp_path / "torch" / "_dynamo.py").touch()
            (tmp_path / "torch" / "__init__.py").write_text("import random as default_generator")
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return launch(ranks, *flags, script, **options)

    return launch_source


@pytest.fixture
def status(start):
    return lambda run: json.loads(start(DTRAIN, "status", "--json", run).finish().stdout)


@pytest.fixture
def evaluate(start):
    return lambda *words: json.loads(start(DTRAIN, "evaluate", "--json", *words).finish().stdout)


@pytest.fixture
def predict(start, tmp_path):
    """The rows that `dtrain predict` writes."""

    def predict_rows(*words):
        start(DTRAIN, "predict", *words, "--output", "predicted.csv").finish()
        with (tmp_path / "predicted.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    return predict_rows


@pytest.fixture
def terminal():
    with contextlib.closing(Terminal()) as opened:
        yield opened


@pytest.fixture
def small_cgroup():
    """Words that start a command in a memory cgroup of 64 MiB below our own."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    v1 = [path for _, controllers, path in lines if controllers == "memory"]
    group = Path(f"/sys/fs/cgroup/memory{v1[0]}" if v1 else f"/sys/fs/cgroup{lines[-1][2]}")
    group /= f"dtrain-test-{uuid.uuid4().hex}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(64 << 20))
        (group / ("memory.swappiness" if v1 else "memory.swap.max")).write_text("0")
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"cannot make a memory cgroup: {error}")
    yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    group.rmdir()


@pytest.fixture
def data(tmp_path):
    from reference import write_idx_folder  # PyTorch takes seconds to import

    return write_idx_folder(tmp_path / "my data")


@pytest.fixture
def config(tmp_path, data):
    """16 steps on `data`."""
    path = tmp_path / "job.yaml"
    path.write_text(
        """
        seed: 7
        data: {format: idx, path: my data}
        model: {name: mlp}
        optimizer: {lr: 0.02, momentum: 0.9, nesterov: true, weight_decay: 1e-3}
        train: {epochs: 2, batch_size: 50}
        """
    )
    return path


@pytest.fixture
def in_own_folder(tmp_path):
    """For a test that uses the Python package in this process."""
    with contextlib.chdir(tmp_path):
        yield


@pytest.fixture
def runs(start, tmp_path):
    """A folder that a node can have to itself."""
    if start("unshare", "-rm", "true").process.wait() != 0:
        pytest.skip("needs mount namespaces")
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def with_files(start, tmp_path):
    """Words that start a command which sees the given files in place of those of some folders."""
    if start("unshare", "-rm", "true").process.wait() != 0:
        pytest.skip("needs mount namespaces")

    def prefix(folders, files):
        root = tmp_path / uuid.uuid4().hex
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        # The command keeps the shell's pid, and so its files in /proc.
        mounts = [f"mount --bind {root}/{one} /{one.replace('self', '$$')}" for one in folders]
        return ["unshare", "-rm", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "-"]

    return prefix


@pytest.fixture
def on_two_nodes(start, tmp_path):
    """Runs a job to its end on hosts with networks of their own, and so many ranks on each."""
    (tmp_path / "sandbox").mkdir()
    # Gloo and UCX look their interface up there.
    own_sysfs = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs none /sys && exec "$@"', "-"]
    with Sandbox(tmp_path / "sandbox", ["first", "second"]) as sandbox:

        def run_job(ranks, *arguments, env, has_names=False, status=0):
            for host in sandbox.address if has_names else ():
                sandbox.publish(host, host)
            flags = ["--nnodes=2", f"--master-addr={sandbox.address['first']}"]
            jobs = [
                start(
                    *sandbox.enter(host, tmp_path),
                    *own_sysfs,
                    *[
                        DTRAIN,
                        "launch",
                        *flags,
                        f"--node-rank={node}",
                        f"--nproc-per-node={ranks[node]}",
                    ],
                    *arguments,
                    env={"DTRAIN_SECRET": "open sesame", **env},
                )
                for node, host in enumerate(sandbox.address)
            ]
            return [job.finish(status) for job in jobs]

        yield run_job
