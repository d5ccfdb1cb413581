"""The frames of runtime/ipc/wire.h, for a template and a standby."""

from __future__ import annotations

import io
import os

from _dtrain import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable


def encode(field: int | str) -> bytes:
    if isinstance(field, int):
        return field.to_bytes(8, "little")
    text = field.encode(errors="replace")[:1000]
    return encode(len(text)) + text


def frame(*fields: int | str) -> bytes:
    body = b"".join(map(encode, fields))
    return encode(len(body)) + encode(0) + body


class Frame:
    """The next that `receive` gives. The process ends with the stream."""

    def __init__(self, receive: Callable[[int], bytes]) -> None:
        def exactly(count: int) -> io.BytesIO:
            data = b""
            while len(data) < count:
                data += receive(count - len(data)) or os._exit(0)
            return io.BytesIO(data)

        self._body = exactly(16)
        self._body = exactly(self.number())

    def number(self) -> int:
        return int.from_bytes(self._body.read(8), "little")

    def text(self) -> str:
        return os.fsdecode(self._body.read(self.number()))

    def items(self) -> range:
        """One for each item of a list or a map, which the caller then reads."""
        return range(self.number())
