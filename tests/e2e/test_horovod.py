"""Horovod, mpi4py and MPICH programs, beside their own launchers."""

import subprocess

import pytest
from ecosystems import (
    ECOSYSTEMS,
    NO_TIMEOUT,
    ONLY_LOOPBACK,
    inside,
    needs,
    program_of,
    results,
    variables_of,
)
from harness import DTRAIN, PROGRAMS

TRAIN = PROGRAMS / "with_horovod.py"
MPICH = pytest.param("horovod", marks=needs("horovod"), id="mpich")
GLOO = pytest.param("horovod-gloo", marks=needs("horovod-gloo"), id="gloo")
with_mpich = pytest.mark.parametrize("build", [MPICH])
with_gloo = pytest.mark.parametrize("build", [GLOO])
with_both = pytest.mark.parametrize("build", [MPICH, GLOO])


@pytest.fixture
def own_launcher(start):
    def run(build, *program):
        words = [program_of(build, "mpiexec"), "-n", 2]
        if build == "horovod-gloo":
            words = [program_of(build, "horovodrun"), "--gloo", "-np", 2, "--network-interface=lo"]
        environment = variables_of(build, OMP_NUM_THREADS="1")
        job = start(*ONLY_LOOPBACK, *words, program_of(build), *program, env=environment)
        assert job.process.wait() == 0, job.stderr
        return job

    return run


@with_both
def test_a_killed_rank_is_blamed_and_the_restart_gives_the_weights_of_its_own_launcher(
    start, own_launcher, tmp_path, build
):
    words = ["-np", 2, "--max-restarts=1", NO_TIMEOUT, "--run-dir=run", program_of(build), TRAIN]
    environment = variables_of(build, FAULT="kill")
    job = start(*ONLY_LOOPBACK, DTRAIN, "launch", *words, env=environment, run_dir=tmp_path / "run")
    ours = results(job.finish())
    assert [(one["sum"], one["place"]) for one in ours] == [(3, [2, n, 2, 0, 1]) for n in (0, 1)]
    assert ours[0]["controller"] == ("gloo" if build == "horovod-gloo" else "mpi")
    assert ours == results(own_launcher(build, TRAIN))
    assert [(one["rank"], one["kind"]) for one in job.summary["failures"]] == [(1, "signal")]
    assert "WARNING" not in job.stderr


@with_both
@pytest.mark.parametrize(
    ("fault", "kind", "status"),
    [("raise", "exception", 1), ("leave", "left_early", 1), ("hang", "hang", 124)],
)
def test_the_rank_at_fault_is_blamed_and_not_the_one_that_missed_it(
    launch, build, fault, kind, status
):
    flags = ["--hang-timeout=2", "--progress-from=steps"] if fault == "hang" else []
    job = launch(2, NO_TIMEOUT, *flags, TRAIN, **inside(build, FAULT=fault)).finish(status)
    cause = job.summary["root_cause"]
    assert (cause["rank"], cause["kind"], cause["also_failed"]) == (1, kind, [])


@with_gloo
def test_horovod_starts_again_in_one_process_and_with_a_process_set(launch, build):
    job = launch(3, TRAIN, "--twice", **inside(build)).finish()
    assert [one["sum"] for one in results(job)] == [6, 6, 6]


@with_both
def test_nodes_with_different_counts_of_ranks(on_two_nodes, build):
    if build == "horovod-gloo":
        first, _ = on_two_nodes([1, 1], TRAIN, env=variables_of(build), status=1)
        assert "add it to /etc/hosts" in first.stderr
    jobs = on_two_nodes([1, 2], TRAIN, env=variables_of(build), has_names=build == "horovod-gloo")
    found = results(*jobs)
    assert [one["sum"] for one in found] == [6, 6, 6]
    assert [one["place"][:3] for one in found] == [[3, 0, 1], [3, 0, 2], [3, 1, 2]]
    assert [one["place"][3:] for one in found] == [[0, 2], [1, 2], [0, 1]]
    assert found[0]["weights"] == found[2]["weights"]


@with_mpich
def test_ignite_runs_on_horovod_without_a_flag(launch, own_launcher, build):
    program = [PROGRAMS / "with_idist.py", "horovod"]
    ours = results(launch(2, *program, **inside(build)).finish())
    assert [one["sum"] for one in ours] == [3, 3]
    assert ours == results(own_launcher(build, *program))


@with_mpich
def test_ranks_that_train_alone_are_pointed_out_at_once_and_at_the_end(launch, build):
    job = launch(2, "--framework=torch", TRAIN, **inside(build)).finish()
    assert [one["sum"] for one in results(job)] == [1, 1]
    assert job.stderr.count("WARNING: Horovod has a world of 1") == 2
    assert "Give --framework horovod" in job.summary["warning"]
    assert [(e["size"], e["world_size"]) for e in job.events("world_mismatch")] == [(1, 2)]


@with_gloo
@pytest.mark.parametrize("flags", [["--env=HOROVOD_CONTROLLER=mpi"], ["--no-probe"]])
def test_open_mpi_is_said_not_to_be_served(launch, build, flags):
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_MCA_ess_singleton_isolated": "1"}
    job = launch(2, *flags, TRAIN, **inside(build, **allowed)).finish(1)
    assert "Builds for Open MPI are not served" in job.summary["root_cause"]["detail"]


@with_mpich
def test_a_controller_that_the_build_lacks_is_named(launch, build):
    job = launch(2, "--env=HOROVOD_CONTROLLER=gloo", TRAIN, **inside(build)).finish(1)
    assert "this build of Horovod has only mpi; unset it" in job.summary["root_cause"]["quote"][-1]


@with_mpich
def test_mpi4py_sums_and_an_exception_does_not_wait_in_finalize(launch, build):
    job = launch(
        3,
        "--max-restarts=1",
        NO_TIMEOUT,
        PROGRAMS / "with_mpi4py.py",
        **inside(build, FAULT="raise"),
    )
    assert [(one["sum"], one["neighbours"]) for one in results(job.finish())] == [(6, 3)] * 3
    assert [(one["rank"], one["kind"]) for one in job.summary["failures"]] == [(1, "exception")]


@with_mpich
def test_mpi_beside_torch_distributed_is_left_alone_unless_the_ranks_rely_on_it(python, build):
    source = """
        from mpi4py import MPI
        if False:
            import torch.distributed
        print(MPI.COMM_WORLD.size)
        MPI.Finalize()
    """
    job = python(2, source, **inside(build)).finish()
    assert job.stdout == "1\n1\n"
    assert "Give --framework mpi" in job.summary["warning"]
    assert python(2, source, "--framework=mpi", **inside(build)).finish().stdout == "2\n2\n"


@with_mpich
def test_a_plain_mpich_program(launch, shell, tmp_path, build):
    home = ECOSYSTEMS / build
    paths = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    compiler = [ECOSYSTEMS.parents[1] / ".deps/bin/cc", PROGRAMS / "with_mpi.c", *paths, "-lmpi"]
    subprocess.run([*compiler, "-o", tmp_path / "sum"], check=True)
    options = {"prefix": ONLY_LOOPBACK}

    job = shell(2, "./sum && ./sum", "--framework=mpi", **options).finish()
    assert [one["sum"] for one in results(job)] == [3] * 4
    assert "give --framework mpi" in launch(2, "./sum", **options).finish().stderr
    for fault, kind, status in [("abort", "exit", 7), ("leave", "left_early", 1)]:
        job = launch(2, "--framework=mpi", NO_TIMEOUT, "./sum", fault, **options).finish(status)
        assert (job.summary["root_cause"]["rank"], job.summary["root_cause"]["kind"]) == (1, kind)
