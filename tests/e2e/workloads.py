"""C++ and Python jobs that run until they are stopped, and their unbroken twins."""

import signal

import chaos
import tracked
from reference import largest_difference, weights

# By default the number of threads follows that of a node's ranks, and it changes the bits.
ONE_THREAD = "--env=OMP_NUM_THREADS=1"


class Worker:
    arguments = (ONE_THREAD, *chaos.JOB, "checkpoint.every_steps=50", "train.epochs=1000000")

    @staticmethod
    def ending_after(step):
        return [f"train.max_steps={step}"]

    @staticmethod
    def assert_same(found, expected, _ranks):
        assert largest_difference(weights(found), weights(expected)) == 0
        assert chaos.lines_of(found) == chaos.lines_of(expected)


class Python:
    assert_same = staticmethod(tracked.assert_same_run)

    def __init__(self, kind):
        self.arguments = (
            ONE_THREAD,
            *tracked.program(kind),
            "--every-steps=50",
            "--steps=100000000",
        )

    @staticmethod
    def ending_after(step):
        return [f"--steps={step}"]


WORKLOADS = {"worker": Worker(), "ddp": Python("ddp"), "fsdp": Python("fsdp")}


def assert_no_bit_changed(launch, workload, coordinator, ranks):
    """Stops the job, ends it from its coordinator's disk alone, and compares it with its twin."""
    coordinator.signal(signal.SIGTERM)
    coordinator.finish(128 + signal.SIGTERM)
    last = (coordinator.events("checkpoint_saved")[-1]["step"] // 2 + 5) * 2
    arguments = [*workload.arguments, *workload.ending_after(last)]
    twin = launch(ranks, *arguments)
    ended = launch(ranks, "--resume", *arguments, run_dir=coordinator.run_dir).finish()
    workload.assert_same(ended, twin.finish(timeout=None), ranks)
