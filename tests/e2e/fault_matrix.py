"""Seeded faults for programs/styled_faults.py, and what the verdict on each must say."""

import random
from typing import NamedTuple

EXCEPTIONS = {
    "value": "ValueError: the real bug",
    "network": "ConnectionResetError: [Errno 104]",
    "chained": "KeyError: 'the real bug'",
    "in_loader": "OSError: the real bug",
}
OTHERS = {
    "exit": "val.csv is missing",
    "kill": "SIGKILL",
    "segv": "SIGSEGV",
    "abort": "the real bug",
    "loader_dies": "DataLoader worker (pid",
    "absent": "never entered all_reduce",
    "other_op": "called broadcast where the others called all_reduce",
    "other_size": "called all_reduce with 1000 floats where the others",
}
PRINTING = ["plain", "stdout", "loguru", "hook", "os_exit", "raise_exit", "deferred", "thread"]
CLEAN_UP = ["none", "none", "destroy", "barrier", "thread", "atexit"]
RANKS = 3


class Fault(NamedTuple):
    rank: int
    kind: str
    printing: str
    clean_up: str

    def __str__(self):
        return ":".join(map(str, self))

    def is_named_by(self, rank, text):
        return rank == self.rank and {**EXCEPTIONS, **OTHERS}[self.kind] in text


def draw(count, seed):
    """Each kind comes at least once, and exceptions, which the styles bear on, most often."""
    rng = random.Random(seed)
    kinds = [*OTHERS, *EXCEPTIONS]
    kinds += rng.choices([*OTHERS, *4 * [*EXCEPTIONS]], k=max(count - len(kinds), 0))
    return [
        Fault(rng.randrange(RANKS), kind, rng.choice(PRINTING), rng.choice(CLEAN_UP))
        for kind in kinds[-count:]
    ]
