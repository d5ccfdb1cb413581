"""The standby: a restart from it must be quick, and otherwise like one without it."""

import json
import signal
import textwrap

import psutil
import pytest

pytestmark = pytest.mark.any_pytorch

# The first attempt fails when it is told to, and the second says what it has found.
SCRIPT = """
import json, os, sys, time
was_warm = "heavy" in sys.modules
found = {{"setting": os.environ.get("SETTING")}}
{}
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not os.path.exists("fail"):
        time.sleep(0.02)
    sys.exit(1)
print(json.dumps([was_warm, found]))
"""


@pytest.fixture
def packages(tmp_path):
    folder = tmp_path / "env" / "site-packages"
    folder.mkdir(parents=True)
    (folder / "heavy.py").write_text("import os; SETTING = os.environ.get('SETTING')")
    return folder


@pytest.fixture
def begin(python, packages, tmp_path):
    def begin_job(body, *flags, ranks=1, preload="heavy,loud,odd,once,large", **options):
        (tmp_path / "fail").unlink(missing_ok=True)
        source = SCRIPT.format(textwrap.dedent(body))
        flags = ["--max-restarts=1", "--start-method=spawn", f"--preload={preload}", *flags]
        return python(ranks, source, *flags, env={"PYTHONPATH": str(packages)}, **options)

    return begin_job


def await_standby(job):
    return job.wait_for(lambda: job.events("standby_ready"), "a standby")[0]


def restart(job):
    (job.run_dir.parent / "fail").touch()
    return json.loads(job.finish().stdout.splitlines()[-1])


def test_a_restart_finds_its_imports_done_in_the_surroundings_that_the_script_gave_them(
    begin, packages, tmp_path
):
    (packages / "loud.py").write_text("import os; print('loading'); os.environ['OWN'] = 'set'")
    (tmp_path / "mine.py").write_text("open('ran', 'a').write('x'); import loud")
    body = """
        os.environ["SETTING"] = "above the import"
        import heavy
        del os.environ["SETTING"]
        import mine
        found.update(seen=heavy.SETTING, own=os.environ["OWN"], path=sys.path, argv=sys.argv,
                     variables=sorted(os.environ), oom=open("/proc/self/oom_score_adj").read())
    """
    job = begin(body)
    standby = await_standby(job)
    assert standby["memory_bytes"] > 2**20
    assert (job.stdout, (tmp_path / "ran").read_text()) == ("loading\n", "x")
    assert not (job.run_dir / "logs" / "attempt_1").exists()
    was_warm, found = restart(job)
    assert (was_warm, job.pid_of(0, attempt=1), job.stdout.count("loading")) == (
        True,
        standby["pid"],
        2,
    )
    assert (found["setting"], found["seen"], found["own"]) == (None, "above the import", "set")
    assert restart(begin(body, "--no-standby")) == [False, found]


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("import random; VALUE = random.random()", "draws from `random`"),
        ("import os; os.environ['SETTING'] = VALUE = 'mine'", "changes a variable"),
        ("import mine; VALUE = 1", "imports the program's own code"),
        (
            "import sys, types; VALUE = 1\n"
            "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=object)",
            "opens a GPU context",
        ),
    ],
)
def test_an_import_that_cannot_be_made_early_is_left_to_the_script(
    begin, packages, tmp_path, module, reason
):
    (packages / "odd.py").write_text(module)
    (tmp_path / "mine.py").touch()
    body = """
        found["early"] = "odd" in sys.modules
        import heavy, random
        random.seed(1)
        os.environ["SETTING"] = "the script's"
        import odd
        found["values"] = [odd.VALUE, random.random(), os.environ["SETTING"]]
    """
    job = begin(body)
    await_standby(job)
    was_warm, found = restart(job)
    assert (was_warm, found["early"]) == (True, False)
    assert f"importing odd {reason}" in job.stderr
    assert restart(begin(body, "--no-standby")) == [False, found]


@pytest.mark.parametrize(
    "module",
    [
        "LOG = open('train.log', 'w'); VALUE = open('latest').read()",
        "import random; VALUE = random.random()",
        "import logging, os; logging.basicConfig(); VALUE = os.path.basename(os.getcwd())",
        "import multiprocessing; LOCK = multiprocessing.Lock(); VALUE = 1",
    ],
)
def test_an_installed_package_that_is_not_listed_runs_only_in_its_turn(
    begin, packages, tmp_path, module
):
    (packages / "project.py").write_text(module)
    body = """
        found["early"] = ["project" in sys.modules, "loud" in sys.modules]
        import heavy, logging, multiprocessing, random
        random.seed(1)
        multiprocessing.set_start_method("spawn")
        logging.basicConfig(level=logging.INFO)
        import project, loud
        open("train.log", "a").write("settings")
        found["values"] = [project.VALUE, random.random(), logging.root.level]
    """
    (packages / "loud.py").touch()
    results = []
    for flags in ([], ["--no-standby"]):
        (tmp_path / "latest").write_text("step 1")
        job = begin(body, *flags)
        if not flags:
            await_standby(job)
            assert "project is not known to be safe to import early" in job.stderr
            assert (tmp_path / "train.log").read_text() == "settings"
        (tmp_path / "latest").write_text("step 5000")
        results.append(restart(job))
    assert results == [[True, results[1][1]], [False, results[0][1]]]
    assert results[0][1]["early"] == [False, False]


@pytest.mark.parametrize("change", ["script", "package", "shadow", "killed"])
def test_a_standby_that_is_out_of_date_or_dead_is_not_used(begin, packages, tmp_path, change):
    job = begin("import heavy; found['version'] = getattr(heavy, 'VERSION', 1)")
    standby = psutil.Process(await_standby(job)["pid"])
    files = {
        "script": tmp_path / "script.py",
        "package": packages / "heavy.py",
        "shadow": tmp_path / "heavy.py",
    }
    if change == "killed":
        standby.kill()
    else:
        with files[change].open("a") as file:
            file.write("\nVERSION = 2")
    _, found = restart(job)
    assert found["version"] == (2 if change in ("package", "shadow") else 1)
    assert change == "killed" or "[false, " in job.stdout


def test_a_standby_whose_import_fails_is_thrown_away_with_its_output(begin, packages):
    (packages / "once.py").write_text(
        "import os; print('loading'); assert not os.path.exists('lock')"
    )
    job = begin("import heavy, once; open('lock', 'w').close()")
    job.wait_for_output("importing once failed with AssertionError")
    (job.run_dir.parent / "lock").unlink()
    assert restart(job)[0] is False
    assert job.stdout.count("loading") == 2


def test_there_is_no_standby_when_memory_is_short(begin, small_cgroup, packages):
    (packages / "large.py").write_text("TABLE = b'x' * (28 << 20)")
    job = begin("import heavy, large", prefix=small_cgroup)
    job.wait_for_output("no standby, so a restart will do its imports anew: memory is short")
    assert restart(job)[0] is False


def test_a_file_that_the_script_leaves_open_is_written_out(begin, tmp_path):
    job = begin("import heavy; log = open('log', 'a'); log.write('x'); cycle = lambda: log")
    await_standby(job)
    assert (restart(job)[0], (tmp_path / "log").read_text()) == (True, "xx")


def test_a_standby_ends_with_the_launcher(begin):
    job = begin("import heavy")
    await_standby(job)
    job.signal(signal.SIGKILL)
    job.wait_until_nothing_is_left()


def test_real_training_has_the_bits_of_a_spawned_restart(begin):
    body = """
        os.environ["OMP_NUM_THREADS"] = "2"
        import heavy, random
        random.seed(1)
        import numpy
        numpy.random.seed(2)
        import torch
        torch.manual_seed(3)
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            inputs = torch.rand(4, 8) * random.random() * numpy.random.rand()
            model(inputs).square().sum().backward()
            optimizer.step()
        found.update(threads=torch.get_num_threads(), weights=model.module.weight.tolist())
        dist.destroy_process_group()
    """
    job = begin(body, ranks=2)
    job.wait_for(lambda: {e["rank"] for e in job.events("standby_ready")} == {0, 1}, "standbys")
    was_warm, found = restart(job)
    assert (was_warm, "a restart will" in job.stderr) == (True, False)
    assert restart(begin(body, "--no-standby", ranks=2)) == [False, found]
