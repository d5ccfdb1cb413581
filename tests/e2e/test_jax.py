"""JAX on the CPU, beside ranks that are placed by hand."""

import signal

import pytest
from ecosystems import NO_TIMEOUT, ONLY_LOOPBACK, inside, needs, program_of, results, variables_of
from harness import PROGRAMS

pytestmark = needs("jax")
TRAIN = PROGRAMS / "with_jax.py"


def test_a_killed_rank_is_blamed_and_the_restart_gives_the_weights_of_ranks_placed_by_hand(
    launch, start
):
    job = launch(2, "--max-restarts=1", NO_TIMEOUT, TRAIN, **inside("jax", FAULT="kill")).finish()
    ours = results(job)
    assert [(one["sum"], one["sees_open_mpi"]) for one in ours] == [(3, False)] * 2
    assert [(one["rank"], one["kind"]) for one in job.summary["failures"]] == [(1, "signal")]
    assert "WARNING" not in job.stderr

    by_hand = [
        "unshare",
        "--uts",
        "bash",
        "-ec",
        'hostname localhost; "$@" 2 1 & "$@" 2 0; wait $!',
        "-",
    ]
    theirs = start(*ONLY_LOOPBACK, *by_hand, program_of("jax"), TRAIN, env=variables_of("jax"))
    assert ours == results(theirs.finish())


@pytest.mark.parametrize(
    ("fault", "kind", "status"), [("kill", "signal", 137), ("raise", "exception", 1)]
)
def test_a_program_that_watches_for_preemption_does_not_hold_up_a_failure(
    launch, fault, kind, status
):
    job = launch(2, NO_TIMEOUT, TRAIN, "--polls", **inside("jax", FAULT=fault)).finish(status)
    cause = job.summary["root_cause"]
    assert (cause["rank"], cause["kind"], cause["also_failed"]) == (1, kind, [])


@pytest.mark.parametrize("polls", [False, True])
def test_sigterm_ends_a_rank_unless_it_has_asked_to_be_told(python, polls):
    source = f"""
        import itertools, time
        import jax
        from jax.experimental.multihost_utils import reached_preemption_sync_point
        jax.distributed.initialize()
        for step in itertools.count():
            if {polls} and reached_preemption_sync_point(step):
                break
            if step == 1:
                print("training")
            time.sleep(0.01)
        print("saving")
    """
    job = python(2, source, NO_TIMEOUT, **inside("jax"))
    job.wait_for_output("training", 2)
    job.signal(signal.SIGTERM)
    assert job.finish(143).stdout.count("saving") == (2 if polls else 0)


def test_several_nodes_whose_names_do_not_resolve(on_two_nodes):
    jobs = on_two_nodes([1, 2], TRAIN, env=variables_of("jax"))
    assert [one["sum"] for one in results(*jobs)] == [6, 6, 6]


def test_a_named_framework_needs_no_probe(launch):
    own_name = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
    flags = ["--framework=jax", "--no-probe", "--no-python"]
    job = launch(
        2,
        *flags,
        program_of("jax"),
        TRAIN,
        prefix=[*ONLY_LOOPBACK, *own_name],
        env=variables_of("jax"),
    )
    assert [one["sum"] for one in results(job.finish())] == [3, 3]


def test_a_program_that_places_itself_keeps_its_address_and_its_devices(python):
    source = """
        import os, jax
        jax.distributed.initialize("127.0.0.1:7000", 2, 1 - int(os.environ["RANK"]))
        print(jax.process_count(), jax.config.read("jax_cuda_visible_devices"))
    """
    job = python(2, source, **inside("jax")).finish()
    assert job.stdout.count("2 all\n") == 2


def test_a_program_that_forgets_to_initialise_is_told(python):
    job = python(2, "import jax; jax.devices()", **inside("jax")).finish()
    assert "JAX has a world of 1" in job.summary["warning"]
    assert "Call jax.distributed.initialize()" in job.stderr
