"""What can be seen of an unchanged Python job: steps, stragglers, GPUs, profiles and goodput."""

import json
import signal
from pathlib import Path

import pytest
from harness import BIN, DTRAIN, read_json_lines, wait_until

TRAINING = """
    import itertools, os, time, torch
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizers = [torch.optim.Adam([parameter]) for parameter in model.parameters()]
    for step in itertools.count(1):
        time.sleep(0.05 if os.environ["RANK"] == "1" else 0)
        model(torch.ones(2, 8)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        while os.path.exists("pause") and step >= 40:
            print("paused after", step)
            time.sleep(0.1)
"""


def test_steps_stragglers_gpus_profiles_and_goodput(python, start, status, tmp_path):
    pids = tmp_path / "pids"
    nvml = {"LD_LIBRARY_PATH": str(BIN / "fake-nvml"), "FAKE_NVML_PIDS": str(pids)}
    job = python(2, TRAINING, "--max-restarts=1", env=nvml)
    pids.write_text(str(job.pid_of(1)))

    def ranks_if(condition):
        ranks = status(job.run_dir)["ranks"]
        return len(ranks) == 2 and condition(ranks) and ranks

    ranks = wait_until(
        lambda: ranks_if(lambda r: r[1]["straggler"] and r[1]["steps_per_second"]), "steps"
    )
    assert not ranks[0]["straggler"]
    assert ranks[1]["steps_per_second"] < 25
    assert [(r["gpu_memory_bytes"], r["gpu_utilization"]) for r in ranks] == [
        (None, None),
        (3 << 30, 87),
    ]
    assert "3072 MiB      87%" in start(DTRAIN, "status", job.run_dir).finish().stdout
    wait_until(
        lambda: ranks_if(lambda r: (r[0]["standby_memory_bytes"] or 0) > 50 << 20), "a standby"
    )

    traces = (
        start(DTRAIN, "profile", "--steps=3", "-o", "traces", job.run_dir).finish().stdout.split()
    )
    assert [Path(trace).name[:6] for trace in traces] == ["rank_0", "rank_1"]
    for trace in traces:
        events = json.loads((tmp_path / trace).read_text())["traceEvents"]
        assert [e["name"] for e in events].count("DistributedDataParallel.forward") == 3
    assert (
        "the last rank is 1" in start(DTRAIN, "profile", "--rank=2", job.run_dir).finish(2).stderr
    )

    (tmp_path / "pause").touch()
    job.wait_for_output("paused after", 4)
    assert status(job.run_dir)["ranks"][0]["step"] in {
        int(w) for w in job.stdout.split() if w.isdigit()
    }
    stuck = start(DTRAIN, "profile", "--timeout=1", "--rank=0", job.run_dir).finish(1)
    assert "no profile of rank 0: it did not make 6 optimizer steps" in stuck.stderr
    job.kill_rank(1)
    job.pid_of(1, attempt=1)
    wait_until(lambda: ranks_if(lambda r: r[0]["step"] == 40), "the next attempt's steps")
    job.signal(signal.SIGTERM)
    summary = job.finish(128 + signal.SIGTERM).summary
    # The script starts over, so all of the first attempt's steps are lost.
    assert 39 * 0.05 <= summary["useful_seconds"] < summary["wall_seconds"]
    assert summary["failures"][0]["seconds_lost"] > 39 * 0.05
    assert read_json_lines(job.run_dir / "throughput.jsonl")[0]["steps_per_second"] < 25


def test_a_program_without_python_cannot_be_profiled(shell, start):
    job = shell(2, "echo up; exec sleep 1000")
    job.wait_for_output("up", 2)
    assert "ranks 0-1: it runs no Python" in start(DTRAIN, "profile", job.run_dir).finish(1).stderr


@pytest.mark.any_pytorch
def test_steps_are_counted_and_profiled_and_a_hang_is_found_with_any_pytorch(
    python, start, tmp_path
):
    stalling = TRAINING.replace('"pause") and step >= 40', '"pause") and os.environ["RANK"] == "1"')
    job = python(2, stalling, "--hang-timeout=auto:5")
    job.wait_for(lambda: read_json_lines(job.run_dir / "throughput.jsonl"), "steps")
    trace = tmp_path / start(DTRAIN, "profile", "--rank=1", job.run_dir).finish().stdout.strip()
    assert "DistributedDataParallel.forward" in trace.read_text()
    (tmp_path / "pause").touch()
    assert job.finish(124).summary["root_cause"]["rank"] == 1


def test_the_probe_does_not_break_the_graph_of_a_compiled_optimizer_step(python):
    source = """
        import torch
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([weight])
        graphs = []
        step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(4):
            weight.sum().backward()
            step()
        print(len(graphs), weight[0].item() < 1)
    """
    assert python(1, source).finish().stdout == "1 True\n"
