"""What --framework gives the ranks, and the servers behind it, without the runtimes themselves."""

import re
import shlex

import pytest
from harness import DTRAIN, SMOKE


@pytest.fixture
def plan(start):
    """The variables of each rank."""

    def variables(*words, **options):
        text = (
            start(DTRAIN, "launch", "--dry-run", "--rdzv-id=job", *words, **options).finish().stdout
        )
        ranks = [
            re.findall(r"^(\w+=.*) \\$", part, re.MULTILINE) for part in text.split("# rank ")[1:]
        ]
        return [dict(shlex.split(line)[0].split("=", 1) for line in lines) for lines in ranks]

    return variables


@pytest.mark.parametrize(
    "target",
    [
        ["src/train.py"],
        ["python3", "-u", "-X", "dev", "src/train.py"],
        ["-m", "src.train"],
        ["./src/run"],
    ],
)
def test_auto_follows_the_programs_own_modules(plan, tmp_path, target):
    (tmp_path / "src" / "parts").mkdir(parents=True)
    package = "src." if "-m" in target else ""
    for name in ("train.py", "run"):
        (tmp_path / "src" / name).write_text(
            f"#!/usr/bin/env python3\nfrom {package}parts import loop\n"
        )
    (tmp_path / "src" / "run").chmod(0o755)
    (tmp_path / "src" / "parts" / "loop.py").write_text("from .sums import total\n")
    (tmp_path / "src" / "parts" / "sums.py").write_text(
        "from . import loop\nimport horovod.torch\n"
    )
    flags = ["--no-python"] if target == ["./src/run"] else []
    ranks = plan("-np", 2, *flags, *target)
    assert [(one["HOROVOD_RANK"], one["PMI_ID"]) for one in ranks] == [("0", "0"), ("1", "1")]


def test_a_torch_distributed_program_that_imports_the_others_gets_nothing_of_theirs(plan, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch.distributed\n")
    plain = plan("-np", 2, script)
    script.write_text("import horovod.torch, jax, torch_xla, mpi4py.MPI, torch.distributed\n")
    assert plan("-np", 2, script) == plain


def test_open_mpis_variables_are_given_to_jax_only_when_asked_for(plan, tmp_path):
    (tmp_path / "train.py").write_text("import jax\n")
    assert "OMPI_COMM_WORLD_RANK" not in plan("train.py")[0]
    (rank,) = plan("--framework=JAX", "--env=JAX_COORDINATOR_ADDRESS=mine:1", "train.py")
    assert (rank["OMPI_COMM_WORLD_RANK"], rank["JAX_COORDINATOR_ADDRESS"]) == ("0", "mine:1")


def test_hosts_are_filled_in_order_as_by_horovodrun(plan):
    ranks = plan("-np", 3, "-H", "a:2,b:2,c:2", "--framework=horovod", "--no-python", "true")
    names = ["HOROVOD_" + name for name in ("SIZE", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")]
    assert ["".join(map(one.get, names)) for one in ranks] == ["3202", "3201", "3112"]
    assert len(plan("-np", 6, "--nnodes=2", "--no-python", "true")) == 3
    assert len(plan("-np", 2, SMOKE)) == 2


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["-np", "5", "-H", "a:2,b:2"], "the hosts have 4 slots"),
        (["-np", "3", "--nnodes=2"], "cannot share evenly"),
        (["-np", "4", "--nnodes=1:2"], "give --nproc-per-node instead"),
        (["-np", "2", "--nproc-per-node=2"], "cannot go together"),
        (["--min-np", "2"], "elastic Horovod is not served"),
        (["--framework=horovod", "--env=HOROVOD_ELASTIC=1"], "elastic Horovod is not served"),
        (["--gloo"], "--env HOROVOD_CONTROLLER=gloo"),
        (["--cycle-time-ms=5"], "--env HOROVOD_CYCLE_TIME="),
        (["--framework=horvod"], "horovod"),
        (["--nproc-per-node=tpu"], "has no TPU"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_way_to_do_it(start, words, advice):
    assert advice in start(DTRAIN, "launch", *words, "--no-python", "true").finish(2).stderr


@pytest.mark.parametrize(
    ("source", "variables", "count"),
    [
        ("import torch_xla", {}, 4),
        ("import torch_xla, torch.distributed", {"TPU_PROCESS_BOUNDS": "1,3,1"}, 3),
        ("import torch_xla", {"PJRT_DEVICE": "CPU"}, 1),
        ("import torch_xla.runtime as xr; xr.use_spmd()", {}, 1),
        ("import jax", {}, 1),
    ],
)
def test_tpu_chips_are_counted_as_torch_xla_does(
    start, with_files, tmp_path, source, variables, count
):
    files = {}
    devices = [("0x1ae0", "0x0063")] * 4 + [("0x1ae0", "0x0042"), ("0x8086", "0x0063")]
    for slot, (vendor, device) in enumerate(devices):
        files[f"sys/bus/pci/devices/0000:00:0{slot}.0/vendor"] = vendor
        files[f"sys/bus/pci/devices/0000:00:0{slot}.0/device"] = device
    (tmp_path / "train.py").write_text(source)
    command = [*with_files(["sys/bus/pci/devices"], files), DTRAIN, "launch", "--dry-run"]
    job = start(*command, "--nproc-per-node=auto", "train.py", env=variables)
    assert job.finish().stdout.count("# rank ") == count


def test_both_servers_are_emptied_for_each_attempt(python):
    source = """
        import http.client, os, socket, sys
        pmi = socket.create_connection(os.environ["PMI_PORT"].split(":")).makefile("rw", 1)
        pmi.write("cmd=initack pmiid=0\\ncmd=get key=a\\ncmd=put key=a value=b\\ncmd=get key=a\\n")
        replies = [pmi.readline() for _ in range(7)]
        print(*(reply.split()[1] for reply in replies[4:]))
        for method in ("GET", "PUT", "GET"):
            place = (os.environ["HOROVOD_GLOO_RENDEZVOUS_" + part] for part in ("ADDR", "PORT"))
            server = http.client.HTTPConnection(":".join(place))
            server.request(method, "/global/0", b"")
            print(server.getresponse().status)
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    job = python(1, source, "--framework=horovod", "--max-restarts=1").finish()
    assert job.stdout.split() == ["rc=-1", "rc=0", "rc=0", "404", "200", "200"] * 2


def test_ranks_that_never_ask_for_their_peers_fail_the_job(shell):
    job = shell(2, "true", "--framework=mpi").finish(1)
    assert "none of the 2 ranks asked for its peers" in job.stderr
    assert job.summary["root_cause"]["detail"] in job.stderr


@pytest.mark.any_pytorch
def test_a_group_of_one_is_pointed_out_and_a_wrapped_optimizer_steps_once(python, status):
    source = """
        import os, torch, torch.distributed as dist
        from _dtrain import slot
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        class Wrapped(torch.optim.SGD):
            def step(self):
                return super().step()
        weights = [torch.zeros(1, requires_grad=True)]
        torch.optim.SGD(weights, lr=1)
        optimizer = Wrapped(weights, lr=1)
        for _ in range(5):
            optimizer.step()
        print(slot.own()[slot.STEP])
    """
    job = python(2, source).finish()
    assert job.stdout == "5\n5\n"
    assert "torch.distributed has a world of 1" in job.summary["warning"]
    assert status(job.run_dir)["warning"] == job.summary["warning"]
