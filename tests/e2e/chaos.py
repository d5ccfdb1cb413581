"""Kills ranks of a training job at random moments, and compares it with an unbroken one."""

import contextlib
import random
import time

from harness import SMOKE
from reference import largest_difference, weights

# Short epochs and frequent saves, so that kills also land in evaluations and in saves.
JOB = [
    SMOKE,
    "data={train_samples: 500, test_samples: 1000, augment: [flip, pad_crop], pad: 2}",
    "model={name: convnet, dropout: 0.2, channels: [8, 8], hidden: [32]}",
    "optimizer={name: adam, lr: 1e-3, momentum: 0, zero: true}",
    "train={batch_size: 50, log_every: 1}",
    "checkpoint.every_steps=7",
]
RANKS = 3


def lines_of(job):
    return [
        (line["step"], line["loss"]) for split in ("train", "test") for line in job.metrics(split)
    ]


def survive(launch, seed, kills):
    """`launch` takes a rank count and arguments. Returns the job that was harassed."""
    dice = random.Random(seed)
    job = launch(RANKS, f"--max-restarts={kills}", "--max-backoff=0", *JOB, "train.epochs=1000000")
    for attempt in range(kills):
        rank = dice.randrange(RANKS)
        job.pid_of(rank, attempt)
        # The moment is the test's input: a third of them fall into start-up and recovery.
        time.sleep(dice.uniform(0, 0.08 if dice.random() < 0.33 else 0.6))
        with contextlib.suppress(ProcessLookupError):
            job.kill_rank(rank, attempt)
    job.pid_of(0, kills)
    started = time.time()
    job.wait_for(
        lambda: any(line["time"] > started for line in job.metrics("test")[-1:]),
        "training to go on",
    )
    job.process.terminate()
    job.finish(143)
    assert [event["kind"] for event in job.events("attempt_failed")] == ["signal"] * kills
    summary = job.summary

    epochs = f"train.epochs={job.metrics('train')[-1]['epoch'] + 1}"
    launch(RANKS, "--resume", *JOB, epochs, run_dir=job.run_dir).finish()
    unbroken = launch(RANKS, *JOB, epochs).finish(timeout=None)
    assert largest_difference(weights(job), weights(unbroken)) == 0
    assert lines_of(job) == lines_of(unbroken)
    return summary
