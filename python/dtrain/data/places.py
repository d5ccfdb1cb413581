"""A loader's place as a checkpoint holds it, and fitted to a loader that has changed since."""

from __future__ import annotations

import dataclasses
import json
import struct
from typing import Any

import torch

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain._identity import length_of
from dtrain.capture import generators, tree
from dtrain.data import inventory, samplers
from dtrain.data.follower import Follower, Place
from dtrain.data.passes import Record, Start

_SIZE = struct.Struct("<Q")


def _layout_of(follower: Follower) -> dict[str, Any]:
    inner = follower.inner()
    return {
        "length": length_of(follower.outer()),
        "sizes": samplers.sizes_of(samplers.chain_of(inner)),
        "workers": inner.num_workers,
        "batch_size": inner.batch_size,
    }


class Encoder:
    """The many small states go into one tensor, whose size seldom changes."""

    def __init__(self) -> None:
        self._size = 0

    def encode(self, follower: Follower, place: Place) -> dict[str, Any]:
        offsets: dict[bytes, list[int]] = {}
        end = 0

        def refer(content: bytes) -> dict[str, list[int]]:
            nonlocal end
            if content not in offsets:
                offsets[content] = [end, end + len(content)]
                end += len(content)
            return {tree.TAG: offsets[content]}

        first, length, journal, size = place.journal
        fields = {
            **vars(place),
            "record": vars(place.record),
            "start": [place.start.number, [*place.start.workers.items()], place.start.before],
            "journal": [first, length, size],
        }
        text = json.dumps(fields, default=refer).encode()
        content = b"".join([_SIZE.pack(len(text)), text, *offsets])
        if len(content) > self._size:
            self._size = len(content) + (11 << 10)  # There is room for one more set of generators.
        state = {
            **_layout_of(follower),
            "pass": place.record.number,
            "batches": place.record.handed - place.unused,
            "states": tree.tensor_of(content.ljust(self._size)),
            "journal": journal,
            "own_state": place.start.own_state,
        }
        iterator = _private.loader_iterator(follower.inner())
        if follower.is_stateful and iterator is not None:
            state["loader"] = place.start.own_state or iterator.state_dict()
        return state


def decode(state: dict[str, Any], follower: Follower) -> Place | None:
    if "place" in state:
        return _from_first_format(state, follower)
    content = bytes(tree.bytes_of(state["states"]))
    pool = _SIZE.size + _SIZE.unpack_from(content)[0]

    def resolve(found: dict[str, Any]) -> Any:
        span = found.get(tree.TAG)
        return content[pool + span[0] : pool + span[1]] if span else found

    fields = json.loads(content[_SIZE.size : pool], object_hook=resolve)
    number, workers, before = fields["start"]
    first, length, size = fields["journal"]
    fields["record"] = Record(**fields["record"])
    fields["start"] = Start(number, dict(workers), before, state["own_state"])
    return Place(**{**fields, "journal": (first, length, state["journal"], size)})


def _from_first_format(state: dict[str, Any], follower: Follower) -> Place | None:
    """It seeded each batch, so it has the order and the place but no worker's generators."""
    old, chain = state["place"], samplers.chain_of(follower.inner())

    def counters(epochs: list[int | None]) -> inventory.States:
        found = {f"sampler{at}.epoch": one for at, one in enumerate(epochs)}
        found["wrapper.iteration"] = state.get("next_epoch")
        return {path: b"#%d" % one for path, one in found.items() if one is not None}

    own, empty = counters(old["epochs"]), torch.empty(0, dtype=torch.uint8, device="cpu")
    origin, own_state = dict(own), old.get("loader")
    if own_state:
        number, (given, has_ended) = old["passes"], _private.progress_in(own_state)
    elif old.get("origin"):
        number, given, has_ended = old["number"], old["given"], old["has_ended"]
        origin = {**counters(old["origin"]["epochs"]), **_first_globals(old["origin"]["random"])}
        holders = [at for at, one in enumerate(chain) if _has_torch_generator(one)]
        for at, generator in zip(holders, old["origin"]["generators"]):
            origin[f"sampler{at}.generator"] = inventory.dump_torch(generator)
    else:
        follower.inventory.write(own)
        return None
    has_ended |= given == state["length"]
    record = Record(number, origin, {}, state["length"], given=given, handed=given)
    record.is_closed = has_ended
    first = max(given - (follower.is_wrapped and not own_state), 0)
    journal = None if own_state else origin, int(not own_state), empty, 0
    state.update(sizes=None, workers=follower.inner().num_workers)
    state["batch_size"] = follower.inner().batch_size
    start = Start(first, {}, [], own_state)
    return Place(record, start, 0, own, {}, None, journal, lacks_generators=True)


def _has_torch_generator(sampler: Any) -> bool:
    return isinstance(getattr(sampler, "generator", None), torch.Generator)


def _first_globals(state: dict[str, Any]) -> inventory.States:
    kept = inventory.read_globals()
    generators.set_state(state)
    states = inventory.read_globals()
    inventory.write_globals(kept)
    return states


def refit(
    place: Place, saved: dict[str, Any], follower: Follower, has_other_ranks: bool
) -> tuple[Place, str | None]:
    """Returns the place for the loader as it is now, and what to tell the user."""
    now, record, inner = _layout_of(follower), place.record, follower.inner()
    is_stream = isinstance(inner.dataset, torch.utils.data.IterableDataset)
    has_other_workers = saved["workers"] != now["workers"]
    is_cut_alike = all(saved[key] in (now[key], None) for key in ("length", "sizes"))
    is_cut_alike &= not is_stream or saved["batch_size"] == now["batch_size"]
    if is_cut_alike and not has_other_ranks and not has_other_workers:
        return place, None
    used = record.handed - place.unused
    record = dataclasses.replace(record, checksum=None, makes_workers=True, raised=[])
    # A new rank would otherwise draw just what rank 0 draws.
    own = {
        k: v for k, v in place.own.items() if v[:1] == b"#" or not has_other_ranks or "sampler" in k
    }
    first, _, content, _ = place.journal
    note, sizes = None, (saved["sizes"], now["sizes"])
    if record.is_closed and not place.unused:
        used = 0
    elif used == record.length:
        used = record.length = now["length"]
    elif is_cut_alike and not is_stream and not place.start.own_state:
        pass
    elif all(sizes) and sizes[0][0] == sizes[1][0] and _can_deal_again(follower, place):
        record.skipped_samples += used * sizes[0][1]
        chain, used, before = samplers.chain_of(inner), 0, record.length
        record.length = now["length"]
        if record.skipped_samples:
            record.length = samplers.count_remaining(chain, record.skipped_samples)
            # The loop's `enumerate` is to reach the loader's length with the last batch.
            shift = record.length - (before or 0) + (saved["length"] or 0)
            record.counts = [one + now["length"] - shift for one in record.counts]
            left = max(sizes[1][0] - record.skipped_samples, 0)
            note = f"goes on with the {left} samples that remain of its epoch"
    elif is_cut_alike and not has_other_workers and place.start.own_state and not is_stream:
        return place, None
    else:
        if place.start.own_state and has_other_workers:
            raise CheckpointError(
                f"'{follower.name}' was saved as a StatefulDataLoader of {saved['workers']} "
                f"workers, and cannot resume with {now['workers']}"
            )
        note = bool(used) * (
            f"cannot tell which samples remain now that its ranks, workers or batches differ, so "
            f"its epoch begins again, and {used} batches are trained on once more"
        )
        used, record.skipped_samples, record.length, record.counts = 0, 0, now["length"], []
    record.given = record.handed = used or 0
    start = Start(max(record.handed - follower.is_wrapped, 0), {}, [], None)
    journal = place.journal if record.handed else (first, int(first is not None), content, 0)
    return Place(record, start, 0, own, place.orders, None, journal), note or None


def _can_deal_again(follower: Follower, place: Place) -> bool:
    return follower.hands_on_each_batch and place.journal[0] is not None
