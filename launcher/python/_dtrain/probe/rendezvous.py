"""Makes init_process_group work where the launcher's store spoils it, and says why it cannot."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

from _dtrain import harmless, notices, rank, slot

USES_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
SECONDS_TO_COME_TOGETHER = 10


def _port_of(url: str) -> str | None:
    address = urlparse(url)
    if address.scheme == "env":
        return os.environ.get("MASTER_PORT")
    return str(address.port) if address.scheme == "tcp" else None


def _doubt_numbers(rank_given: int = -1, size_given: int = -1, **_: object) -> None:
    """A program may split the job or join several, so this is a mistake only if it fails."""
    own, size = (int(rank.launch_variables[name]) for name in ("RANK", "WORLD_SIZE"))
    if rank_given in (-1, own) and size_given in (-1, size):
        return
    text = (
        f"rank {own} of this job's {size} has given init_process_group rank={rank_given} and "
        f"world_size={size_given}, and that group has not come together. Leave both arguments out, "
        "and it takes the job's"
    )
    notices.say_later("numbers", SECONDS_TO_COME_TOGETHER, lambda: text)


def watch_spawn(torch: Any) -> None:
    module: Any = sys.modules["torch.multiprocessing.spawn"]
    own = module.start_processes

    @functools.wraps(own)
    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **named: Any) -> Any:
        ranks = int(rank.launch_variables["LOCAL_WORLD_SIZE"])
        # With one rank on each node, that is a way to start the others.
        if ranks > 1 and nprocs > 1 and not rank.has_had_group:
            with harmless:
                notices.say(
                    "spawn",
                    f"each of this node's {ranks} ranks starts {nprocs} more processes with "
                    "mp.spawn. If those are meant to be the ranks, dtrain has started them "
                    "already: call the function itself, with the rank from LOCAL_RANK",
                )
        return own(fn, args, nprocs, *more, **named)

    module.start_processes = torch.multiprocessing.start_processes = start_processes


class Rendezvous:
    """Stands in for torch.distributed.rendezvous, as init_process_group calls it."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._original = c10d.rendezvous
        self._counter: tuple[Any, str] | None = None

    def __call__(self, url: str, *arguments: Any, **options: Any) -> Iterator[Any]:
        self._counter = None
        with harmless:
            slot.own()[slot.LAST_COLLECTIVE] = time.monotonic_ns()
            _doubt_numbers(*arguments, **options)
        found: Iterator[Any] = self._original(url, *arguments, **options)
        port = _port_of(url) if os.environ.get(USES_AGENT_STORE) == "True" else None
        if port is None:
            return found
        if port == rank.launch_variables.get("MASTER_PORT"):
            return iter([self._with_fresh_keys(*next(found))])
        # The script has chosen a port of its own, at which rank 0 must host the store.
        os.environ[USES_AGENT_STORE] = "False"
        try:
            return iter([next(found)])
        finally:
            os.environ[USES_AGENT_STORE] = "True"

    def _with_fresh_keys(self, store: Any, rank: int, world_size: int) -> tuple[Any, int, int]:
        """A later group must not read an earlier one's addresses, even from another process."""
        key = f"dtrain/groups/{world_size}/{rank}"
        self._counter = store, key
        if earlier := store.add(key, 0):
            store = self._c10d.PrefixStore(f"dtrain/group_{earlier}_of_{world_size}", store)
        return store, rank, world_size

    def on_group_made(self) -> None:
        """Only a group that came together counts, so a rank may try again after a timeout."""
        notices.withdraw("numbers")
        if self._counter is not None:
            (store, key), self._counter = self._counter, None
            store.add(key, 1)
