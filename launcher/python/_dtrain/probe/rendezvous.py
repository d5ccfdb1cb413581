"""Makes init_process_group work in two cases in which a store that the launcher hosts spoils it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

from _dtrain import harmless, rank, slot

USES_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def _port_of(url: str) -> str | None:
    address = urlparse(url)
    if address.scheme == "env":
        return os.environ.get("MASTER_PORT")
    return str(address.port) if address.scheme == "tcp" else None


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
        if self._counter is not None:
            (store, key), self._counter = self._counter, None
            store.add(key, 1)
