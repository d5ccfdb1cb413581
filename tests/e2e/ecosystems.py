"""The environments of scripts/get-ecosystems, and a network for them without a way out."""

import functools
import json
import re

import pytest
from harness import ROOT
from sandbox import why_no_sandbox

ECOSYSTEMS = ROOT / ".cache" / "ecosystems"
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
QUIET = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "CLEARML_OFFLINE_MODE": "1",
}
# Reaching this would fail the test, as a survivor that sits out the timeout must.
NO_TIMEOUT = "--shutdown-timeout=1000"

_why_no_sandbox = functools.cache(why_no_sandbox)


def needs(name):
    """The marks of a test that uses that environment."""
    is_there = (ECOSYSTEMS / name / ".installed").exists()
    reason = _why_no_sandbox() if is_there else f"needs scripts/get-ecosystems {name}"
    return [pytest.mark.ecosystem(name=name), pytest.mark.skipif(bool(reason), reason=str(reason))]


def program_of(name, program="python"):
    return ECOSYSTEMS / name / "bin" / program


def variables_of(name, **more):
    # torch_xla's library looks for Python's own.
    libraries = {"LD_LIBRARY_PATH": str(ECOSYSTEMS / name / "lib")} if name == "xla" else {}
    return {**QUIET, "PYTHON_EXEC": str(program_of(name)), **libraries, **more}


def inside(name, **more):
    """The options of `launch` for a job in that environment."""
    return {"prefix": ONLY_LOOPBACK, "env": variables_of(name, **more)}


def results(*jobs):
    """What the ranks printed as JSON, by rank."""
    lines = [line for job in jobs for line in re.findall(r'\{"rank".*', job.stdout)]
    return sorted(map(json.loads, lines), key=lambda result: result["rank"])
