"""What the parts of the probe know of their rank. `start` fills it in."""

from __future__ import annotations

# Where stacks and profiles go, and the launcher's variables as they were before the program ran.
log_folder = ""
stacks_file = -1
launch_variables: dict[str, str] = {}
has_had_whole_group = False  # Whether torch.distributed has had all of the job's ranks.
has_had_group = False
has_failed = False  # The program has ended with an error.
