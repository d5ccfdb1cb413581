"""Reads a checkpoint whole, in one process."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dtrain import _native
from dtrain._errors import CheckpointError, warn
from dtrain._training import moved_out_of
from dtrain.capture import stages, tree
from dtrain.capture.optimizers import state_of_all_ranks
from dtrain.capture.pieces import prefix_of
from dtrain.capture.saved import Saved


def open_checkpoint(path: str | os.PathLike[str]) -> Saved:
    own = moved_out_of.get(os.path.abspath(path))
    if own is not None:
        warn(
            f"{os.fspath(path)!r} has another command's checkpoints; this program's own are in "
            f"{os.path.relpath(own)!r}, which is the Checkpointer's `folder`"
        )
    return Saved(_native.Object.make("checkpoint", path=_native.encode_path(path)))


@contextlib.contextmanager
def _on_this_disk(path: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    match = re.fullmatch(r"(\w[\w+]*://.*?)(?:@(\d+|best))?", os.fspath(path))
    if match is None:
        yield path
        return
    from dtrain import _mirror

    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
        try:
            store = _mirror.Store(match[1])
            chosen = _mirror.choose(store.read_index(), match[2] or "")
            fetched = _mirror.fetch_checkpoint(store, chosen, Path(folder))
        except _mirror.MirrorError as error:
            raise CheckpointError(f"cannot read the mirror {match[1]!r}: {error}") from None
        yield fetched


def _whole_model(saved: Saved) -> dict[str, Any]:
    found = stages.find(saved, 0)
    if (whole := stages.join(found, saved)) is not None:
        return whole
    warn(
        f"the ranks that saved {saved.name} had different layers under the same names, so this is "
        "only rank 0's part; ask for each part with `rank`"
    )
    return found[0]


def trees_in(saved: Saved, chosen: int | None) -> dict[str, Any]:
    """The tree of each thing that the chosen rank tracked, or rank 0 and the other stages."""
    rank = chosen or 0
    if not 0 <= rank < saved.world_size:
        raise CheckpointError(f"{saved.name} has ranks 0 to {saved.world_size - 1}, not {rank}")
    entries = saved.entries(rank)
    if entries is None:
        return _trees_of_cpp(saved, rank)
    if chosen is None:
        entries = _whole_model(saved)
    trees = {name: one["state"] for name, one in entries.items() if not name.startswith("dtrain/")}
    for name, entry in entries.items():
        if name not in trees:
            continue
        if entry.get("is_shared_out"):
            trees[name] = {**trees[name], "state": state_of_all_ranks(name, saved)}
        elif entry["kind"] == "loader" and entry["state"]:
            place = entry["state"].get("place", entry["state"])
            trees[name] = place.get("loader", place)
    return trees


def _trees_of_cpp(saved: Saved, rank: int) -> dict[str, Any]:
    trees: dict[str, Any] = {}
    for prefix in dict.fromkeys(["", prefix_of(rank)]):
        for name in saved.index(prefix):
            tracked, _, key = name.removeprefix(prefix).partition("/")
            trees.setdefault(tracked, {})[key] = tree.TAG + name
    return trees


def load(
    path: str | os.PathLike[str],
    *,
    only: Iterable[str] | str | None = None,
    rank: int | None = None,
) -> dict[str, Any]:
    """Returns the state dict of each tracked thing, by name, with whole tensors on the CPU.

    `path` is a checkpoint, or a checkpoint folder or run directory, whose latest is then meant.
    It may also be a mirror's URL, with `@` and a step or `best` if the latest is not meant.
    `only` names what to read, such as "model". The stages of a pipeline are joined, and whatever
    else differs between ranks is that of rank 0. With `rank` it gives what that one tracked. This
    needs no process group, and runs no code from the checkpoint.
    """
    with _on_this_disk(path) as local, contextlib.closing(open_checkpoint(local)) as saved:
        trees = trees_in(saved, rank)
        names = list(trees) if only is None else [only] if isinstance(only, str) else list(only)
        if missing := [name for name in names if name not in trees]:
            raise CheckpointError(f"{saved.name} has no {missing[0]!r}, only {', '.join(trees)}")
        tensors: dict[str, Any] = {}

        def fetch(node: Any, _live: Any) -> Any:
            # Tied weights stay tied.
            name = saved.stored(node).name
            if name not in tensors:
                tensors[name] = saved.whole(node)
            return tensors[name]

        return {name: tree.decode(trees[name], fetch) for name in names}
