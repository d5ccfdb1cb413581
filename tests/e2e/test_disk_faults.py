"""Each file operation of a resume and its save fails in turn, and the run must still open whole."""

import itertools
import re
import shutil

import pytest
from checkpoints import checkpoint_of, content_of, is_intact, saved_steps
from harness import BIN, DTRAIN, read_json_lines

TINY = """
launch: {nproc_per_node: 2}
data: {format: generated, train_samples: 16, test_samples: 4, resize: 2}
model: {name: mlp, hidden: [2]}
optimizer: {momentum: 0.9, zero: true}
train: {batch_size: 8, log_every: 1}
checkpoint: {keep: 1, best: loss}
"""
# The operations are dealt out to several tests, so that they run side by side. The first set has
# those that every save makes, which shows that the faults reach the job.
PARTS = {
    "writing": ({"write", "fsync", "rename"}, set()),
    "reading": ({"open"}, {"read", "pread", "fdopendir"}),
    "folders": ({"mkdir", "symlink"}, {"stat", "truncate", "remove", "unlinkat"}),
}


def outcome_of(run):
    lines = read_json_lines(run / "metrics.jsonl")
    return (run / "model.safetensors").read_bytes(), [(m["step"], m["loss"]) for m in lines]


def what_a_resume_reads(run):
    """Two runs that are alike in this resume alike, so only one of them has to be tried."""
    lines = len(read_json_lines(run / "metrics.jsonl"))
    names = [
        re.sub(r"(?<=[.-])[0-9a-f]{16}|(?<=\.)[0-9a-f]{8}", "", one) for one in content_of(run)
    ]
    kept = sorted(name for name in names if not name.startswith(("logs", "tensorboard")))
    return str([lines, kept, (run / "config.yaml").read_text()])


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("fault", [pytest.param("EIO", marks=pytest.mark.slow), "ENOSPC", "KILL"])
def test_a_run_survives_a_fault_at_any_file_operation(start, tmp_path, fault, part):
    def go_on(epochs, **options):
        return start(
            DTRAIN, "launch", "--resume", run, f"train.epochs={epochs}", run_dir=run, **options
        )

    def reset():
        shutil.rmtree(run)
        shutil.copytree(original, run, symlinks=True)

    run, original, counter = tmp_path / "run", tmp_path / "original", tmp_path / "counter"
    (tmp_path / "tiny.yaml").write_text(TINY)
    start(DTRAIN, "launch", "--run-dir", run, "tiny.yaml").finish()
    shutil.copytree(run, original, symlinks=True)
    go_on(3).finish()
    expected_weights, expected_lines = outcome_of(run)

    certain, possible = PARTS[part]
    tried, operations = set(), set()
    for number in itertools.count(1):
        reset()
        counter.write_bytes(bytes(8))
        faulty = {
            "FAULT": fault,
            "FAULT_AT": str(number),
            "FAULT_OPERATIONS": " ".join(certain | possible),
            "FAULT_FOLDER": str(run),
            "FAULT_COUNTER": str(counter),
        }
        job = go_on(2, env={"LD_PRELOAD": str(BIN / "failing-disk.so"), **faulty})
        status = job.process.wait()
        job.wait_until_nothing_is_left()
        operation = counter.read_bytes()[8:].decode()
        if not operation:
            break
        operations.add(operation.split()[0])
        context = f"{fault} at {operation}:\n{job.stderr}"
        assert "damaged" not in job.stderr, context
        assert "training " not in job.stdout, context
        assert status == 0 or fault == "KILL" or "error" in job.stderr or "space" in job.stderr, (
            context
        )
        if status == 2:
            assert content_of(run) == content_of(original), context
        assert saved_steps(job), context
        assert all(is_intact(checkpoint_of(job, one)) for one in saved_steps(job)), context
        assert is_intact(run / "checkpoints" / "best"), context

        if (state := what_a_resume_reads(run)) in tried:
            continue
        tried.add(state)
        assert "resuming after step" in go_on(3).finish().stdout, context
        found_weights, found_lines = outcome_of(run)
        assert found_weights == expected_weights, context
        if "metrics are lost" not in job.stderr:
            assert [line for line in found_lines if line in expected_lines] == expected_lines, (
                context
            )
    assert certain <= operations
