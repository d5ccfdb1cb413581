"""What Python scripts do every day, and must be able to do under dtrain."""

import os
import signal

import pytest
from harness import free_port

pytestmark = pytest.mark.any_pytorch

SAVING = """
    import os, signal, subprocess, sys, time, torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 10**6
        def __getitem__(self, index): return time.sleep(0.01) or index
    if __name__ == "__main__":
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        helper = subprocess.Popen(["sleep", "1000"])
        loader = torch.utils.data.DataLoader(Slow(), num_workers=2, multiprocessing_context="{}")
        batches = iter(loader)
        print("up", next(batches), next(batches))
        while not asked:
            next(batches)
        print("SAVED", len([next(batches) for _ in range(20)]), helper.wait())
"""


@pytest.mark.parametrize(("context", "to_all"), [("fork", False), ("fork", True), ("spawn", False)])
def test_a_loaders_workers_outlive_a_stop_signal_and_other_children_do_not(python, context, to_all):
    job = python(1, SAVING.format(context), "--shutdown-timeout=1000")
    job.wait_for_output("up")
    # A scheduler signals every process of the job.
    for process in job.processes() if to_all else [job.process]:
        process.send_signal(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert f"SAVED 20 {-signal.SIGTERM}" in job.stdout
    assert job.stderr.count("\n") == 1


def test_a_stuck_loader_worker_ends_with_its_rank(python):
    source = """
        import ctypes, os, torch
        class Stuck(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                while index: ctypes.PyDLL(None).sleep(1000)
                return index
        batches = iter(torch.utils.data.DataLoader(Stuck(), num_workers=2))
        next(batches)
        os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" or os._exit(1)
    """
    job = python(1, source, "--max-restarts=1", "--shutdown-timeout=1000").finish()
    assert job.stderr.count("\n") == 1


PROMPTING = """
    import os
    rank = os.environ["RANK"]
    if rank == "1":
        breakpoint()
    elif rank == "2":
        while not os.path.exists("debugged"):
            pass
        print("hello", input("name? "))
"""


def test_the_rank_that_prompts_gets_the_keyboard_and_they_take_turns(python, terminal):
    job = python(3, PROMPTING, **terminal.popen_options())
    terminal.wait_for("1]:(Pdb)")
    terminal.type("p int(rank) + 4000\n")
    terminal.wait_for("4001")
    terminal.type("open('debugged', 'w').close()\n")
    terminal.wait_for("1]:(Pdb) open")
    terminal.type("c\n")
    terminal.wait_for("2]:name?")
    terminal.type("Ada\n")
    terminal.wait_for("hello Ada")
    terminal.finish(job)


def test_torchs_own_breakpoint_works_on_any_rank(python, terminal):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.breakpoint(rank=1)
    """
    job = python(2, source, **terminal.popen_options())
    terminal.wait_for("1]:(Pdb)")
    terminal.type("p 6 * 7 * 100\n")
    terminal.wait_for("4200")
    terminal.type("c\n")
    terminal.finish(job)


AGAIN = """
import datetime, os, time, torch, torch.distributed as dist
for fold in range(3):
    time.sleep(0.3 * (int(os.environ["RANK"]) == fold % 2))  # so that the other finds old keys
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    total = torch.ones(1)
    dist.all_reduce(total)
    print(os.environ["TORCHELASTIC_USE_AGENT_STORE"], total.item())
    dist.destroy_process_group()
"""


def test_the_process_group_can_be_made_again_even_by_another_python(shell, tmp_path):
    (tmp_path / "folds.py").write_text(AGAIN)
    job = shell(2, "$PYTHON_EXEC folds.py && $PYTHON_EXEC folds.py").finish()
    assert job.stdout == "True 2.0\n" * 12


def test_rank_0_hosts_the_store_if_the_user_says_so(python):
    once = AGAIN.replace("range(3)", "range(1)")
    asked = python(2, once, "--no-probe", env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert asked.finish().stdout == "False 2.0\n" * 2
    own_port = f"import os; os.environ['MASTER_PORT'] = '{free_port()}'"
    assert python(2, own_port + once).finish().stdout == "True 2.0\n" * 2


def test_sigusr1_reaches_the_python_behind_a_shell_script(shell, tmp_path):
    (tmp_path / "train.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print('saved')))\n"
        "print('up', flush=True); time.sleep(1000)"
    )
    job = shell(2, "sh -c '$PYTHON_EXEC train.py; true'; echo after")
    job.wait_for_output("up", 2)
    os.kill(job.process.pid, signal.SIGUSR1)
    assert sorted(job.finish().stdout.split()) == ["after", "after", "saved", "saved", "up", "up"]


def test_a_loaders_worker_outlives_a_signal_that_comes_as_it_starts(python):
    source = """
        import os, signal, torch
        os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))
        blocked = lambda *_: len(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        options = {"num_workers": 1, "collate_fn": blocked, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(range(2), **options)
        print(list(loader), blocked())
        abandoned = iter(loader)
    """
    assert python(1, source).finish().stdout == "[0, 0] 0\n"
