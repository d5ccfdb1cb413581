"""Warns a forked rank of variables that it sets above an import that the template has made."""

from __future__ import annotations

import builtins
import os
import sys
from typing import Any

from _dtrain.standby.notes import changes

# These are read as the libraries load, but mostly in C, where the template cannot see it.
READ_NATIVELY = (
    "OMP_",
    "KMP_",
    "GOMP_",
    "MKL_",
    "OPENBLAS_",
    "TORCH_CPP_",
    "TORCHDYNAMO_",
    "TORCH_DISTRIBUTED_DEBUG",
    "ATEN_",
)


def watch(preloaded: list[str], variables_read: set[str]) -> None:
    if os.environ.get("RANK") != "0":
        return
    awaited = {name.partition(".")[0] for name in preloaded} & sys.modules.keys()
    variables = dict(os.environ)
    original = builtins.__import__

    def watching_import(name: str, *arguments: Any, **options: Any) -> Any:
        package = name.partition(".")[0]
        if package in awaited:
            awaited.remove(package)
            late = sorted(
                variable
                for variable in changes(variables, dict(os.environ))
                if variable in variables_read or variable.startswith(READ_NATIVELY)
            )
            variables.update(os.environ)
            if late:
                print(
                    f"dtrain: warning: the script sets {', '.join(late)} too late, because the "
                    f"fork template has already imported {package}; give them with --env, or do "
                    "not fork",
                    file=sys.stderr,
                )
        if not awaited and builtins.__import__ is watching_import:
            builtins.__import__ = original
        return original(name, *arguments, **options)

    # Tracebacks and warnings pass over the frames of this file, and so over ours.
    watching_import.__code__ = watching_import.__code__.replace(
        co_filename="<frozen importlib._bootstrap>"
    )
    if awaited:
        builtins.__import__ = watching_import
