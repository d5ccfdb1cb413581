"""Runs first in a spawned Python rank, by way of PYTHONPATH, and then hides its tracks."""

import importlib.util
import os
import sys

import dtrain_stacks


def _leave() -> None:
    archive = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != archive]
    sys.path_importer_cache.pop(archive, None)
    del sys.modules["dtrain_stacks"]
    _, separator, original = os.environ.pop("PYTHONPATH", "").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = original


def _run_the_users_own() -> None:
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


dtrain_stacks.install()
_leave()
_run_the_users_own()
