"""--start-method fork: forked ranks must be as spawned ones are."""

import json
import os
import signal

import psutil
import pytest
from harness import BIN, SMOKE
from safetensors.numpy import load_file

SELF_PORTRAIT = """
import atexit, json, os, random, re, signal, sys
import numpy, torch

portrait = {
    "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "cwd": os.getcwd(),
    "main": [__name__, __file__, __package__, getattr(__spec__, "name", None)],
    "is_main": sys.modules["__main__"].__dict__ is globals(),
    "threads": torch.get_num_threads(),
    "leads_session": os.getsid(0) == os.getpid(),
    "descriptors": len(os.listdir("/proc/self/fd")),
    "signals": [str(signal.getsignal(s)) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
    "stdin": sys.stdin.read(),
    "environment": {k: v for k, v in os.environ.items() if re.search("RANK|^PYTHON|^OMP", k)},
    "random": [random.random(), numpy.random.rand(), torch.rand(1).item()],
}
atexit.register(lambda: print(json.dumps(portrait)))
"""


@pytest.mark.parametrize("target", [["portrait.py"], ["-m", "portrait"]], ids=["script", "module"])
def test_a_forked_python_rank_is_like_a_spawned_one(launch, tmp_path, target):
    (tmp_path / "portrait.py").write_text(SELF_PORTRAIT)
    (tmp_path / "input").write_text("for rank 0")

    def portraits(method):
        with (tmp_path / "input").open() as stdin:
            flags = ["--start-method", method, "--local-rank", *target, "a b", "${local_rank}"]
            job = launch(
                2, *flags, stdin=stdin, env={"PYTHONPATH": "/extra", "OMP_NUM_THREADS": "2"}
            )
        assert job.finish().stderr == ""
        return sorted(map(json.loads, job.stdout.splitlines()), key=lambda found: found["argv"])

    spawned, forked = portraits("spawn"), portraits("forkserver")
    numbers = [number for portrait in spawned + forked for number in portrait.pop("random")]
    assert len(set(numbers)) == len(numbers)
    assert forked == spawned
    assert forked[1]["argv"][1:] == ["--local-rank=1", "a b", "1"]
    assert forked[0]["environment"]["PYTHONPATH"] == "/extra"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("sys.exit('why')", 1),
        ("1 / 0", 1),
        ("raise KeyboardInterrupt", 130),
        ("1 +", 1),
    ],
)
def test_a_forked_rank_ends_as_a_spawned_one_does(python, ending, status):
    source = f"""
        import atexit, sys, threading
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: print(threading.main_thread().join())).start()
        {ending}
    """
    jobs = [
        python(1, source, "--start-method", m, light=True).finish(status) for m in ("spawn", "fork")
    ]
    spawned, forked = ((job.stdout, job.stderr.partition("dtrain:")[0]) for job in jobs)
    assert forked == spawned


def test_modules_load_once_for_all_attempts(python, tmp_path):
    (tmp_path / "heavy.py").write_text("print('loading')")
    source = """
        import os, sys
        assert {"heavy", "torch", "torch._dynamo"} <= sys.modules.keys()
        import heavy
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] < "2")
    """
    job = python(
        2, source, "--start-method=fork", "--preload=heavy", "--max-restarts=2", light=True
    )
    assert job.finish().stdout == "loading\n"


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            "2 threads, and a fork would lose 'Thread-1 (wait)'",
        ),
        ("import os; os.environ.get('RANK')", "reads RANK"),
        (
            "import sys; sys.modules['torch.cuda'] = type('Mock', (), {'is_initialized': object})",
            "CUDA",
        ),
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os._exit(0)", "the template process ended"),
    ],
)
def test_where_forking_is_unsafe_it_says_why_and_spawns(python, tmp_path, module, reason):
    (tmp_path / "unsafe.py").write_text(module)
    source = "import sys; print('unsafe' in sys.modules)"
    job = python(2, source, "--start-method=fork", "--preload=unsafe", light=True).finish()
    assert job.stdout == "False\nFalse\n"
    assert "spawning the ranks" in job.stderr
    assert reason in job.stderr


def test_a_variable_that_comes_too_late_for_the_template_is_named(python, tmp_path):
    (tmp_path / "tuned.py").write_text("import os; os.environ.get('TUNING')")
    source = """
        import os
        os.environ.update(OMP_NUM_THREADS="3", TUNING="1", MY_OWN="1")
        import torch, tuned
        os.environ["MKL_NUM_THREADS"] = "3"
    """
    (warning,) = python(2, source, "--preload=tuned", light=True).finish().stderr.splitlines()
    assert "sets OMP_NUM_THREADS, TUNING too late" in warning


def test_a_program_that_cannot_fork_is_spawned(shell):
    job = shell(2, "echo ran", "--start-method=fork").finish()
    assert job.stdout == "ran\nran\n"
    assert "'bash' is not linked with the dtrain library" in job.stderr


def test_a_program_linked_with_our_library_forks_unchanged(launch):
    program = ["--no-python", BIN / "example-own-loop"]
    spawned, forked = (launch(2, "--start-method", m, *program).finish() for m in ("spawn", "fork"))
    assert (forked.stdout, forked.stderr) == (spawned.stdout, "")


def test_the_worker_gives_the_same_weights_either_way(launch):
    arguments = [SMOKE, "model.dropout=0.3", "train.max_steps=10"]
    jobs = [launch(2, "--start-method", m, *arguments).finish() for m in ("spawn", "auto")]
    spawned, forked = (load_file(job.run_dir / "model.safetensors") for job in jobs)
    assert all((spawned[name] == forked[name]).all() for name in spawned)


def test_a_template_that_is_killed_is_replaced(launch):
    job = launch(2, "--max-restarts=1", SMOKE, "train.epochs=100000")

    def template(attempt):
        job.wait_until_training(attempt)
        ranks = [psutil.Process(job.pid_of(rank, attempt)) for rank in (0, 1)]
        (other,) = set(ranks[0].parent().children()) - set(ranks)
        return other

    first = template(0)
    first.kill()
    job.wait_for_output("the next attempt gets a new one")
    os.kill(job.pid_of(1), signal.SIGKILL)
    assert template(1) != first
    job.signal(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)


def test_ctrl_c_while_the_template_loads(python, tmp_path):
    (tmp_path / "endless.py").write_text("import time; print('loading'); time.sleep(1000)")
    job = python(2, "", "--preload=endless", light=True)
    job.wait_for_output("loading")
    job.signal(signal.SIGINT)
    job.finish(128 + signal.SIGINT)
