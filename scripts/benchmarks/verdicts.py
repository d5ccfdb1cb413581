"""How often each launcher names the right rank and the right error, over a matrix of faults."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, TORCHRUN, Kind, Row
from benchmarks.training import THEIR_BEST, json_lines

sys.path.append(str(ROOT / "tests" / "e2e"))
import fault_matrix

SCRIPT = str(ROOT / "tests" / "e2e" / "programs" / "styled_faults.py")
RANKS = f"--nproc-per-node={fault_matrix.RANKS}"
NO_CORE_FILES = ["prlimit", "--core=0"]
# The flags and target of each way of starting ranks, and its variables.
START_METHODS: list[tuple[list[str], dict[str, str]]] = [
    (["--no-standby", SCRIPT], {}),
    (["--start-method=fork", SCRIPT], {}),
    ([SCRIPT], {"AWAIT_STANDBYS": "1"}),
    (["--no-python", "sh", "-c", f'"$PYTHON_EXEC" "{SCRIPT}" "$0"; exit $?'], {}),
]
FAULTS_PER_METHOD = 50
# torchrun never ends a job whose rank lingers, so it gets this long from the line before the fault.
SECONDS_FOR_TORCHRUN = 20
BEFORE_THE_FAULT = "going on with a smaller batch"


def score_ours(faults: list[Any], method: tuple[list[str], dict[str, str]]) -> int:
    words, variables = method
    with tempfile.TemporaryDirectory() as folder:
        flags = [RANKS, f"--max-restarts={len(faults)}", f"--run-dir={folder}"]
        command = [*NO_CORE_FILES, *DTRAIN, *flags, *words, ",".join(map(str, faults))]
        subprocess.run(command, env={**ENVIRONMENT, **variables}, capture_output=True, check=True)
        events = json_lines(Path(folder) / "events.jsonl")
    verdicts = {event["attempt"]: event for event in events if event["event"] == "attempt_failed"}
    right = 0
    for attempt, fault in enumerate(faults):
        rank, detail = verdicts[attempt]["rank"], verdicts[attempt]["detail"]
        if fault.is_named_by(rank, detail):
            right += 1
        else:
            print(f"wrong for {fault} with {words[0]}: rank {rank} {detail}", file=sys.stderr)
    return right


def judge_torchrun(fault: Any) -> tuple[bool, bool]:
    """Whether it has the rank right, and the error too. The script uses `@record` for it."""
    with subprocess.Popen(
        [*NO_CORE_FILES, *TORCHRUN, "--standalone", RANKS, SCRIPT, str(fault)],
        env={**THEIR_BEST, "RECORD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        assert job.stdout is not None
        if not any(BEFORE_THE_FAULT in line for line in job.stdout):
            raise RuntimeError(f"under torchrun, the script did not get as far as {fault}")
        deadline = threading.Timer(SECONDS_FOR_TORCHRUN, job.terminate)
        deadline.start()
        verdict = job.stdout.read().partition("Root Cause (first observed failure)")[2]
        deadline.cancel()
    rank = re.search(r"rank +: (\d+)", verdict)
    if rank is None:
        return False, False
    return int(rank[1]) == fault.rank, fault.is_named_by(int(rank[1]), verdict)


def run(_rounds: int) -> Iterator[Row]:
    """One round: the faults are many, and it counts rather than times."""
    plans = [fault_matrix.draw(FAULTS_PER_METHOD, seed) for seed in range(len(START_METHODS))]
    faults = [fault for plan in plans for fault in plan]

    def row(work: str, target: float | None, theirs: int) -> Row:
        return Row(work, f"of {len(faults)}", target, [ours], [theirs], kind=Kind.SCORE)

    with ThreadPoolExecutor(len(START_METHODS)) as pool:
        ours = sum(pool.map(score_ours, plans, START_METHODS))
        yield row("Verdicts with the right rank and error, beside all", 1, len(faults))
        ranks, both = map(sum, zip(*pool.map(judge_torchrun, faults)))
    yield row("The same, beside torchrun with `@record`", None, both)
    yield row("The same, beside torchrun's right ranks alone", None, ranks)
