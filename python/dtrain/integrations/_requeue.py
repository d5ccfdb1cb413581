"""Lightning's requeue under SLURM, after a save of ours."""

from __future__ import annotations

import os
import signal
import subprocess
from typing import Any

from dtrain import _private
from dtrain._errors import warn
from dtrain.capture.part import is_of_class


class Requeuer:
    """Saves and requeues on SLURM's signal, where Lightning would have.

    Lightning's own handler saves wherever the signal finds each rank, which can hang them. Here the
    signal asks for a stop, so the ranks agree on a step first.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._environment = _private.cluster_environment(trainer)
        self._is_wanted = getattr(self._environment, "auto_requeue", False)
        self._is_warned = False
        self._lightnings_handler: Any = None

    def take_signal(self) -> None:
        """The Checkpointer sets its handlers at the first step, so this must follow that."""
        if self._is_wanted and self._lightnings_handler is None:
            number = self._environment.requeue_signal
            if is_of_class(signal.getsignal(number), _private.SIGNAL_HANDLERS):
                self._lightnings_handler = signal.signal(number, self._ask_to_stop)

    def give_signal_back(self) -> None:
        if self._lightnings_handler is not None:
            signal.signal(self._environment.requeue_signal, self._lightnings_handler)

    def _ask_to_stop(self, *_: object) -> None:
        if self._trainer.is_global_zero:
            self._is_warned = True
            signal.raise_signal(signal.SIGTERM)

    def after_stop(self) -> None:
        """All ranks call this, once they have saved."""
        if not self._is_wanted:
            return
        # The requeue brings a SIGTERM, on which Lightning's handler would wait for the other ranks.
        if self._lightnings_handler is not None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self._is_warned:
            _requeue()
        # A rank that left before the requeue would count as failed, and rank 0 be stopped.
        self._trainer.strategy.barrier()


def _requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        warn(f"the state is saved, but SLURM's job {job} could not be requeued: {error}")
