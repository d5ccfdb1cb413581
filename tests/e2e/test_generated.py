"""Generated programs end with the bits that they have without the package, whatever is killed."""

import collections
import importlib.util
import json
import os

import pytest
from generator import Program
from harness import PROGRAMS

COUNT = int(os.environ.get("DTRAIN_TEST_PROGRAMS", "36"))
FIRST = (int(os.environ.get("DTRAIN_TEST_SEED", "1")) - 1) * COUNT
AT_ONCE = 100
HAS_TORCHDATA = importlib.util.find_spec("torchdata") is not None
# Choices that are rarely drawn together. An evaluation leaves FSDP2's parameters gathered, and the
# model then clears no gradient.
GATHERED = {"ranks": 2, "wrapping": "fsdp", "clearing": "by the model", "every_steps": 1}
RARE = {
    "gathered_steps.py": {**GATHERED, "loop": "steps: chain"},
    "gathered_epochs.py": {**GATHERED, "loop": "epochs: plain", "top of the epoch": "validate()"},
}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [3, 2, 1])
@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, AT_ONCE))
def test_generated_programs_keep_their_bits(launch, tmp_path, first, ranks):
    seeds = range(first, min(first + AT_ONCE, FIRST + COUNT))
    programs = {f"{seed}.py": Program(seed, HAS_TORCHDATA) for seed in seeds}
    if first == FIRST:
        programs |= {name: Program(0, fixed=choices) for name, choices in RARE.items()}
    programs = {name: one for name, one in programs.items() if one.ranks == ranks}
    for name, program in programs.items():
        (tmp_path / name).write_text(program.source)
    flags = [f"--max-restarts={3 * len(programs)}", "--max-backoff=0", "--start-method=fork"]
    # Importing torchdata draws random numbers, which only a program's first run would see.
    preloaded = ["torch.distributed.fsdp", "torch.distributed.optim"]
    flags += [
        f"--preload={one}" for one in preloaded + ["torchdata.stateful_dataloader"] * HAS_TORCHDATA
    ]
    job = launch(ranks, *flags, PROGRAMS / "generated.py", *programs).finish(timeout=None)

    wrong, counts = {}, collections.Counter()
    for name, program in programs.items():
        outcomes = {
            mode: [
                json.loads((tmp_path / f"{name}.{mode}.{r}.json").read_text()) for r in range(ranks)
            ]
            for mode in ("plain", "tracked", "killed")
        }
        bits = {mode: [one.get("result") for one in each] for mode, each in outcomes.items()}
        if refusal := outcomes["tracked"][0].get("refused"):
            counts[f"refused: {refusal}"] += 1
            is_right = (
                program.choices["loop"] == "steps: cycle" and outcomes["tracked"][0]["step"] < 2
            )
            # A few programs diverge by themselves.
            is_right |= "is not finite" in refusal and "nan" in "".join(bits["plain"])
        else:
            counts.update(exact=1, kills=outcomes["killed"][0]["kills"])
            is_right = bits["plain"] == bits["tracked"] == bits["killed"]
        if not is_right:
            wrong[name] = [bits["plain"] == bits["tracked"], refusal, program.choices]
    print(*(f"{count} {what}" for what, count in counts.items()), sep="\n")
    assert not wrong, "\n".join(f"{name}: {found}" for name, found in wrong.items())
    assert counts["kills"] >= counts["exact"]
    assert "exception" not in [event["kind"] for event in job.events("attempt_failed")]
