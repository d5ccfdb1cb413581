"""Starts the probe in a Python that a rank runs, by way of PYTHONPATH, and hides its tracks.

A shell script may start any Python, so this file keeps to the syntax of the oldest.
"""

import os
import sys

_is_supported = sys.version_info >= (3, 9)
if _is_supported:
    from _dtrain import start

_archive = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _archive]
sys.path_importer_cache.pop(_archive, None)
_others = [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != _archive]
if _others:
    os.environ["PYTHONPATH"] = os.pathsep.join(_others)

_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
    if _is_supported:
        start.start()
