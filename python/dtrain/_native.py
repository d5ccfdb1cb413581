"""Calls into libdtrain.so, whose interface is python/native/interface.cpp."""

from __future__ import annotations

import ctypes
import json
import os
from typing import Any

from dtrain._errors import CheckpointError, DamagedCheckpointError, LostRankError, NonFiniteError

_Callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_ERRORS = {
    "input": CheckpointError,
    "damaged": DamagedCheckpointError,
    "not_finite": NonFiniteError,
    "lost_rank": LostRankError,
}

library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libdtrain.so"))
library.dtrain_call.argtypes = [ctypes.c_void_p, ctypes.c_char_p, _Callback]
library.dtrain_call.restype = ctypes.c_char_p
library.dtrain_free.argtypes = [ctypes.c_void_p]
library.dtrain_end_step.argtypes = [ctypes.c_void_p, ctypes.c_int64]
library.dtrain_end_step.restype = ctypes.c_bool
library.dtrain_fingerprint.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
library.dtrain_fingerprint.restype = ctypes.c_int64
library.dtrain_counted_step.restype = ctypes.c_int64


def encode_path(path: str | os.PathLike[str]) -> str:
    return os.fsencode(path).hex()


def decode_path(digits: str) -> str:
    return os.fsdecode(bytes.fromhex(digits))


def place_of_folder(folder: str | os.PathLike[str]) -> str:
    """The absolute path, or the default folder for an empty one. It refuses a URL."""
    found = _call(0, "place_of_folder", {"folder": encode_path(folder)}, None)
    return os.path.normpath(decode_path(found))


class Callbacks:
    """Answers what the library asks, with the method of the request's name."""

    def __init__(self, methods: object) -> None:
        self._methods = methods
        self._reply = ctypes.create_string_buffer(0)
        self.error: BaseException | None = None

    def __call__(self, request: bytes) -> int:
        name, arguments = json.loads(request)
        try:
            reply = {"result": getattr(self._methods, name)(**arguments)}
        except CheckpointError as error:
            kind = "damaged" if isinstance(error, DamagedCheckpointError) else "input"
            reply = {"error": kind, "message": str(error).encode(errors="replace").decode()}
        except BaseException as error:
            # An exception cannot pass through C, so it waits here until the call returns.
            self.error = error
            reply = {"error": "other", "message": ""}
        self._reply = ctypes.create_string_buffer(json.dumps(reply).encode())
        return ctypes.addressof(self._reply)


_NO_CALLBACK = _Callback()


def _call(handle: int, name: str, arguments: object, callback: Any) -> Any:
    request = json.dumps([name, arguments]).encode()
    reply = json.loads(library.dtrain_call(handle, request, callback or _NO_CALLBACK))
    if "error" in reply:
        raise _ERRORS.get(reply["error"], RuntimeError)(reply["message"])
    return reply["result"]


class Object:
    """One of the library's objects: a session, a checkpoint that is being read, or a log."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self._free = library.dtrain_free  # At Python's exit this module may go first.
        self._callbacks: Callbacks | None = None
        self._callback: Any = None

    @classmethod
    def make(cls, kind: str, callbacks: Callbacks | None = None, /, **arguments: object) -> Object:
        callback = callbacks and _Callback(callbacks)
        made = cls(_call(0, kind, arguments, callback))
        made._callbacks, made._callback = callbacks, callback
        return made

    def call(self, name: str, /, **arguments: object) -> Any:
        if not self.handle:
            raise ValueError("this dtrain object has been closed")
        try:
            return _call(self.handle, name, arguments, None)
        except RuntimeError:
            if self._callbacks is None or self._callbacks.error is None:
                raise
        error, self._callbacks.error = self._callbacks.error, None
        raise error

    def close(self) -> None:
        handle, self.handle = self.handle, 0
        self._free(handle)
