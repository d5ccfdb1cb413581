"""Runs each program that is named: without the package, with it, and with it and kills.

One job runs them all, since a restart is much quicker than a launch. Files say how far it has come.
"""

import gc
import json
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import dtrain
import numpy as np
import torch
import torch.distributed as dist

KILLS = 3
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def wait_for_all():
    if RANKS > 1:
        dist.barrier()


def run(program, mode, at_tick=lambda _: None, seed=0):
    """Returns the bits, or the refusal, and how often it has called `tick`."""
    ticks = []

    def tick():
        ticks.append(None)
        at_tick(len(ticks))

    for seeded in (torch.manual_seed, random.seed, np.random.seed):
        seeded(1000 * seed + RANK)
    names = {"TRACKED": mode != "plain", "FOLDER": f"{program}.{mode}", "tick": tick}
    names["__name__"] = "program"
    try:
        exec(compile(program.read_text(), program, "exec"), names)
        outcome = {"result": repr(names["RESULT"])}
    except dtrain.CheckpointError as error:
        outcome = {"refused": str(error), "step": names["checkpoints"].step}
    names.clear()
    gc.collect()
    return {**outcome, "ticks": len(ticks)}


def with_kills(program, ticks):
    began = Path(f"{program}.began")
    if RANK == 0 and not began.exists():
        began.write_text(str(ATTEMPT))
    wait_for_all()
    kills = ATTEMPT - int(began.read_text())
    dice = random.Random(f"{program.name} {kills}")
    victim, moment = dice.randrange(RANKS), dice.randint(1, ticks // 2)
    how = dice.choice(["at once", "at once", "soon", "stop"])

    def at_tick(count):
        if (RANK, count) != (victim, moment) or kills >= KILLS:
            return
        if how == "soon":
            signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-4, 5e-3))
        else:
            signal.raise_signal(signal.SIGKILL if how == "at once" else signal.SIGTERM)

    # A program that does not seed itself cannot draw again what a lost first attempt drew.
    has_state = any(Path(f"{program}.killed").glob("step-*/manifest.json"))
    outcome = run(program, "killed", at_tick, seed=kills * has_state)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {**outcome, "kills": kills}


warnings.simplefilter("ignore")
if RANKS > 1:
    dist.init_process_group("gloo")
for path in map(Path, sys.argv[1:]):
    for name in ("plain", "tracked", "killed"):
        files = [Path(f"{path}.{name}.{rank}.json") for rank in range(RANKS)]
        if all(one.exists() for one in files):
            continue
        print("running", path, name, flush=True)
        wait_for_all()
        if name == "killed":
            found = with_kills(path, json.loads(Path(f"{path}.plain.0.json").read_text())["ticks"])
        else:
            found = run(path, name)
        wait_for_all()
        Path(f"{files[RANK]}.new").write_text(json.dumps(found))
        os.replace(f"{files[RANK]}.new", files[RANK])
        wait_for_all()
if RANKS > 1:
    dist.destroy_process_group()
