"""What the package raises, and how it warns."""

from __future__ import annotations

import os
import sys


class CheckpointError(RuntimeError):
    """State cannot be saved or restored as it is. The message says what to change."""

    # The probe reads this, and the launcher then spends no restart on the failure.
    dtrain_is_permanent = True


class NonFiniteError(CheckpointError):
    """A weight or the optimizer's state holds an infinity or a NaN. Earlier state is kept."""

    dtrain_incident: dict[str, object]  # The probe passes this on to the launcher.


class LostRankError(RuntimeError):
    """Another rank has gone, or has not come to a check-in within the program's timeout."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's bytes are not those that were written, so an earlier one may serve."""


CheckpointError.__module__ = NonFiniteError.__module__ = LostRankError.__module__ = "dtrain"


def tell(message: str) -> None:
    sys.stderr.write(f"dtrain: {message}\n")


def warn(message: str) -> None:
    """Programs often silence the `warnings` module, and these lines must be seen."""
    rank = os.environ.get("RANK", "0")
    sys.stderr.write(f"warning{'' if rank == '0' else f' on rank {rank}'}: {message}\n")
