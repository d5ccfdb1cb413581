"""The error that ended a Python rank, whoever printed it and wherever."""

import json
import signal

import fault_matrix
import pytest
from harness import PROGRAMS

HANDLED = """
import logging, os, sys, threading, time
try:
    raise MemoryError("batch 512 does not fit")
except MemoryError:
    logging.exception("going on")
"""


@pytest.mark.slow
def test_seeded_faults_in_any_style_get_the_right_rank_and_error(launch):
    faults = fault_matrix.draw(30, seed=1)
    flags = ["--start-method=fork", f"--max-restarts={len(faults)}", "--max-backoff=0"]
    plan = ",".join(map(str, faults))
    job = launch(3, *flags, PROGRAMS / "styled_faults.py", plan, prefix=["prlimit", "--core=0"])
    verdicts = job.finish(timeout=280).events("attempt_failed")
    assert len(verdicts) == len(faults)
    wrong = [(f, v) for f, v in zip(faults, verdicts) if not f.is_named_by(v["rank"], v["detail"])]
    assert wrong == []


@pytest.mark.any_pytorch
@pytest.mark.parametrize(
    ("ending", "status", "kind", "detail"),
    [
        ("sys.exit('val.csv is missing')", 1, "exit", "1: val.csv is missing"),
        ("print('a\\n' * 9, file=sys.stderr); sys.exit(1)", 1, "exit", "1: a"),
        ("sys.excepthook = lambda *_: os._exit(4); {}[7]", 4, "exception", "4: KeyError: 7"),
        ("sys.excepthook = lambda *_: sys.exit(4); {}[7]", 4, "exception", "4: KeyError: 7"),
        ("sys.stderr = open(os.devnull, 'w'); {}[7]", 1, "exception", "1: KeyError: 7"),
        ("try: {}[7]\nexcept KeyError: exit(5)", 5, "exception", "5: KeyError: 7"),
        ("try: {}[7]\nexcept KeyError: sys.exit('no')", 1, "exception", "7 (then SystemExit: no)"),
        ("raise OSError(os.fsdecode(b'no file \\xff'))", 1, "exception", "OSError: no file ?"),
    ],
)
def test_a_handled_traceback_is_not_taken_for_the_end(python, ending, status, kind, detail):
    cause = python(1, HANDLED + ending).finish(status).summary["root_cause"]
    assert (cause["kind"], detail in cause["detail"]) == (kind, True), cause


@pytest.mark.parametrize("wrapper", ["exec %s", "%s; exit $?"])
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT])
def test_a_handled_traceback_does_not_explain_a_signal(shell, tmp_path, wrapper, death):
    (tmp_path / "dies.py").write_text(f"{HANDLED}os.kill(os.getpid(), {death.value})")
    job = shell(1, "ulimit -c 0; " + wrapper % f"$PYTHON_EXEC {tmp_path}/dies.py")
    detail = job.finish(128 + death).summary["root_cause"]["detail"]
    assert death.name in detail
    assert "memory" not in detail.lower()


@pytest.mark.any_pytorch
@pytest.mark.parametrize("ending", ["{}[7]", "raise SystemExit('KeyError: 7')"])
def test_a_rank_that_lingers_is_restarted_even_if_it_ignores_sigterm(python, ending):
    source = f"""
        import os, signal, sys, threading
        signal.signal(signal.SIGTERM, lambda *_: None)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            threading.Thread(target=threading.Event().wait).start()
            {ending}
    """
    job = python(1, source, "--max-restarts=1", "--shutdown-timeout=1000").finish()
    assert [e["detail"] for e in job.events("attempt_failed")] == [
        "exited with status 1: KeyError: 7"
    ]


@pytest.mark.any_pytorch
def test_errors_that_the_program_gets_over_do_not_start_the_clock(python):
    source = """
        import code, sys, threading, time
        try:
            sys.exit(2)
        except SystemExit:
            pass
        code.InteractiveInterpreter().runsource("1 / 0")
        threading.Thread(target=sys.exit, args=(3,)).start()
        threading.Thread(target=time.sleep, args=(4,)).start()  # outlasting the grace is the point
    """
    assert "dtrain" not in python(1, source).finish().stderr


def test_the_probe_is_in_a_python_that_a_shell_script_starts(shell):
    hidden = "$PYTHON_EXEC -c 'raise %s' 2>/dev/null"
    script = f"""{hidden % "OSError(1)"} || sleep 4
        PYTHONPATH=.:$PYTHONPATH {hidden % "KeyError(2)"}; exit $?"""
    assert shell(1, script).finish(1).summary["root_cause"]["detail"].endswith("KeyError: 2")
    assert "KeyError" not in shell(1, hidden % "KeyError", "--no-probe").finish(1).stderr


def test_the_probe_changes_nothing_that_a_program_prints_or_imports(python, tmp_path):
    (tmp_path / "old.py").write_text("import warnings; warnings.warn('old', stacklevel=2); 1 / 0")
    source = """
        import os, sys
        print([name for name in sys.modules if not name.startswith(("_", "sitecustomize"))
               and name.partition(".")[0] not in sys.stdlib_module_names], sys.meta_path[-3:])
        print(len(os.listdir("/proc/self/task")), sys.exit, input, exit, sys.path)
        import pickle
        print([pickle.loads(pickle.dumps(one)) is one for one in (sys.exit, os._exit, input)])
        if os.fork() == 0:
            os._exit(3)
        os.wait()
        import old
    """
    jobs = [python(1, source, "--max-restarts=1", *f).finish(1) for f in ([], ["--no-probe"])]
    probed, plain = ((job.stdout, job.stderr.partition("dtrain:")[0]) for job in jobs)
    assert probed == plain


def test_an_abort_is_reported_by_its_what(shell):
    frames = "frame #6: clone + 0x43 (0x7f3c750b0353 in /usr/lib/libc.so.6)\\n" * 30
    text = f"terminate called after throwing\\n  what():  CUDA error: illegal access\\n{frames}"
    job = shell(1, f"ulimit -c 0; printf '{text}' >&2; kill -ABRT $$").finish(128 + signal.SIGABRT)
    assert job.summary["root_cause"]["detail"].endswith("SIGABRT: CUDA error: illegal access")


@pytest.mark.any_pytorch
def test_a_rank_that_leaves_the_group_and_lingers_in_finally_gives_its_exception(python):
    source = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            {}[7] if dist.get_rank() == 1 else dist.all_reduce(torch.ones(1))
        except KeyError:
            dist.destroy_process_group()
            time.sleep(1000)
    """
    cause = python(2, source).finish(1).summary["root_cause"]
    assert (cause["rank"], cause["kind"], cause["quote"][-1]) == (1, "exception", "KeyError: 7")


def test_an_exception_group_gives_its_first_member(python):
    cause = python(1, "raise ExceptionGroup('some', [KeyError(7)])").finish(1).summary["root_cause"]
    assert "1: KeyError: 7 (then ExceptionGroup: some" in cause["detail"]


@pytest.mark.any_pytorch
def test_a_loader_worker_that_crashes_gives_its_stack(python):
    source = """
        import ctypes, torch
        class Pictures(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): ctypes.string_at(0)
        list(torch.utils.data.DataLoader(Pictures(), num_workers=1))
    """
    cause = python(1, source, prefix=["prlimit", "--core=0"]).finish(1).summary["root_cause"]
    assert "DataLoader worker (pid" in cause["detail"]
    assert 'script.py\\", line 5 in __getitem__' in json.dumps(cause["quote"])
