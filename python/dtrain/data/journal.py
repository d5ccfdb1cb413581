"""The generator states from which a sampler, or a stream in the rank, made each item of a pass.

A restart makes those items again to skip them. It needs a state only where something else has
drawn from the same generator in between, so most journals stay empty.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dtrain._errors import warn
from dtrain.capture import tree
from dtrain.data.inventory import Inventory, States

MOST_BYTES = 64 << 20
_HEAD = struct.Struct("<QHI")


class Journal:
    def __init__(self, name: str, inventory: Inventory) -> None:
        self._name, self._inventory = name, inventory
        self.first: States | None = None  # All that the first item came from.
        self.length = 0  # How many items have been recorded.
        self.size = 0
        # It grows by doubling, so the layout of a snapshot seldom changes.
        self.content = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._left: States = {}
        self._compressor = zlib.compressobj(1, wbits=-15)
        self._entries: dict[int, States] | None = None  # They are there for a replay.
        self._is_full = False

    def load(self, first: States | None, length: int, content: torch.Tensor) -> None:
        self.first, self.length, self.content, self.size = first, length, content, len(content)
        self._entries = {}
        for number, path, state in _entries_in(bytes(tree.bytes_of(content))):
            self._entries.setdefault(number, {})[path] = state

    def end_replay(self, length: int) -> None:
        self.length, self._entries, self._left = length, None, {}

    def run(self, number: int, make: Callable[[], Any], may_draw: bool = True) -> Any:
        """Makes that item. One that was recorded sets the generators, which the caller undoes."""
        inventory = self._inventory
        if self._entries is not None and number < self.length:
            if number == 0 and self.first is not None:
                inventory.write(self.first, is_whole=True)
            elif number in self._entries:
                inventory.write(self._entries[number])
            return make()
        self.length = number + 1
        if number and not may_draw:
            return make()
        before = inventory.read(with_seeds=number == 0)
        try:
            return make()
        finally:
            if number == 0:
                inventory.survey()
                self.first, self._left = before, inventory.read()
            else:
                self._note(number, before, inventory.read())

    def _note(self, number: int, before: States, after: States) -> None:
        for path, state in after.items():
            if before.get(path, state) != state:
                if before[path] != self._left.get(path):
                    name = path.encode()
                    self._append(_HEAD.pack(number, len(name), len(before[path])) + name)
                    self._append(before[path], is_last=True)
                self._left[path] = state

    def _append(self, part: bytes, is_last: bool = False) -> None:
        if self._is_full:
            return
        added = self._compressor.compress(part)
        added += self._compressor.flush(zlib.Z_SYNC_FLUSH) if is_last else b""
        end = self.size + len(added)
        if end > len(self.content):
            grown = torch.zeros(1 << max(end.bit_length(), 14), dtype=torch.uint8, device="cpu")
            grown[: self.size] = self.content[: self.size]
            self.content = grown
        self.content[self.size : end], self.size = tree.tensor_of(added), end
        if is_last and end > MOST_BYTES - (64 << 10):
            self._is_full = True
            warn(
                f"'{self._name}' draws from a generator that the rest of the program uses too, and "
                f"its record has reached {MOST_BYTES >> 20} MB. A restart later in this pass may "
                "get other samples; give it a generator of its own, or a worker"
            )


def _entries_in(compressed: bytes) -> Iterator[tuple[int, str, bytes]]:
    content, at = zlib.decompressobj(-15).decompress(compressed), 0
    while at < len(content):
        number, name_size, size = _HEAD.unpack_from(content, at)
        at += _HEAD.size + name_size + size
        yield number, content[at - size - name_size : at - size].decode(), content[at - size : at]
