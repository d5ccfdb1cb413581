"""Jobs under a real SLURM of three nodes."""

import json
import re
import shlex
import shutil
import sys
import time

import psutil
import pytest
import yaml
from harness import DTRAIN, PROGRAMS, ROOT, SMOKE, read_json_lines, wait_until
from slurm import running_slurm, why_no_slurm
from tracked import assert_same_state, needing, program

pytestmark = pytest.mark.skipif(bool(reason := why_no_slurm()), reason=reason or "")

ENVIRONMENT = {"DTRAIN_SECRET": "open sesame", "DTRAIN": str(DTRAIN), "OMP_NUM_THREADS": "1"}
NAMES = ("PROCID", "LOCALID", "NODEID", "NTASKS", "NTASKS_PER_NODE", "NNODES")
PLACE = f"echo place {' '.join(f'$SLURM_{name}' for name in NAMES)} $(hostname)"
SHOW_PLACES = [DTRAIN, "launch", "--nproc-per-node=2", "--no-python", "sh", "-c", PLACE]
ON_ONE_NODE = ["0 0 0 2 2 1 n1", "1 1 0 2 2 1 n1"]
ON_TWO_NODES = ["0 0 0 4 2 2 n1", "1 1 0 4 2 2 n1", "2 0 1 4 2 2 n2", "3 1 1 4 2 2 n2"]


@pytest.fixture
def slurm(tmp_path_factory):
    # The daemons' sockets need a short path.
    with running_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def login(start, slurm, tmp_path):
    """Starts a command on the login node."""

    def start_there(*command, env=None, **options):
        env = {**ENVIRONMENT, **(env or {})}
        return start(*slurm.enter(tmp_path), *command, env=env, **options)

    return start_there


class Batch:
    """A job of configs/train.sbatch."""

    def __init__(self, slurm, folder, submission):
        assert submission.process.wait() == 0, submission.stderr
        self._slurm, self._submission = slurm, submission
        self.id = submission.stdout.strip()
        self.run_dir = folder / "runs" / f"slurm-{self.id}"
        self._log = folder / f"slurm-{self.id}.out"

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def state(self):
        return self._slurm.show(self.id, "State")

    @property
    def requeues(self):
        return int(self._slurm.show(self.id, "RestartCnt"))

    def events(self, name):
        return [e for e in read_json_lines(self.run_dir / "events.jsonl") if e["event"] == name]

    def is_frozen(self):
        ours = [one for one in self._submission.processes() if one.name().startswith("dtrain")]
        return {one.status() for one in ours} == {psutil.STATUS_STOPPED}

    def wait_for(self, condition, what):
        def met_or_ended():
            has_ended = self.state in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            result = condition()
            assert result or not has_ended, f"ended before {what}:\n{self.output}"
            return result

        wait_until(met_or_ended, what)

    def wait_until_training(self):
        self.wait_for(lambda: re.search("samples/s|advancing", self.output), "a step")

    def wait_until_requeued(self):
        self.wait_for(lambda: self.requeues and self.state == "PENDING", "the requeue")

    def finish(self, state="COMPLETED"):
        self.wait_for(lambda: self.state == state, state)
        self._submission.wait_until_nothing_is_left()


@pytest.fixture
def sbatch(login, slurm, tmp_path):
    def submit(options, *arguments, env=None):
        script = ROOT / "configs" / "train.sbatch"
        return Batch(
            slurm, tmp_path, login("sbatch", "--parsable", *options, script, *arguments, env=env)
        )

    return submit


def places_in(text):
    return sorted(re.findall(r"place (\d.* n\d)", text))


def test_srun_trains_on_two_nodes(login, launch, tmp_path):
    arguments = [SMOKE, "train.epochs=1"]
    job = login("srun", "--nodes=2", DTRAIN, "launch", "--run-dir=two", *arguments).finish()
    assert job.stdout.count("accuracy") == 1
    events = read_json_lines(tmp_path / "two" / "events.jsonl")
    assert sorted(e["host"] for e in events if e["event"] == "worker_started") == ["n1", "n2"]
    alone = launch(2, *arguments, env=ENVIRONMENT).finish()
    weights = [run / "model.safetensors" for run in (tmp_path / "two", alone.run_dir)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_slurms_variables_describe_the_rank_however_the_launcher_started(login, tmp_path):
    for srun, launcher, places in [
        (["--nodes=2", "--ntasks-per-node=1"], SHOW_PLACES, ON_TWO_NODES),
        (["--nodes=1", "--ntasks-per-node=1"], SHOW_PLACES, ON_ONE_NODE),
        (["--nodes=1"], [*SHOW_PLACES[:2], "--standalone", *SHOW_PLACES[2:]], ON_ONE_NODE),
    ]:
        assert places_in(login("srun", *srun, *launcher).finish().stdout) == places
    script = shlex.join(map(str, SHOW_PLACES))
    login("sbatch", "--nodes=2", "--ntasks=4", "--output=batch.out", "--wrap", script)
    log = tmp_path / "batch.out"
    wait_until(lambda: log.exists() and len(places_in(log.read_text())) == 2, "the batch script")
    assert places_in(log.read_text()) == ON_ONE_NODE


def test_the_shell_of_srun_pty_is_one_node_and_its_own_srun_is_two(login, terminal, tmp_path):
    (tmp_path / "places").write_text(shlex.join(map(str, SHOW_PLACES)))
    job = login("srun", "--ntasks=4", "--pty", "bash", "--norc", **terminal.popen_options())
    terminal.wait_for("bash-")
    terminal.type("sh places >one && srun --overlap --ntasks=2 --nodes=2 sh places >two; exit\n")
    terminal.finish(job)
    assert places_in((tmp_path / "one").read_text()) == ON_ONE_NODE
    assert places_in((tmp_path / "two").read_text()) == ON_TWO_NODES


def test_launchers_that_srun_pty_starts_itself_are_nodes(login, terminal):
    terminal.finish(login("srun", "--nodes=2", "--pty", *SHOW_PLACES, **terminal.popen_options()))
    assert places_in(terminal.raw())[:2] == ON_TWO_NODES[:2]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
def test_mpirun_in_a_batch_script_makes_one_job(login, slurm, tmp_path):
    script = shlex.join(map(str, ["mpirun", "--bind-to", "none", *SHOW_PLACES]))
    options = ["--parsable", "--nodes=2", "--ntasks-per-node=1"]
    job = Batch(slurm, tmp_path, login("sbatch", *options, "--wrap", script))
    job.finish()
    assert places_in(job.output) == ON_TWO_NODES


def requeue_and_finish(slurm, job, warn, limit_steps):
    """The training has no end until it has been requeued. Returns the limit that it then gets."""
    job.wait_until_training()
    slurm.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    warn()
    job.wait_until_requeued()
    saved = job.events("checkpoint_saved")[-1]["step"]
    assert re.search(rf"stopp(ed|ing) after step {saved}\b", job.output)
    limit_steps(steps := saved // 2 * 2 + 20)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    slurm.run("scontrol", "update", "PartitionName=main", "State=UP")
    job.finish()
    assert f"resuming after step {saved}" in job.output
    assert job.requeues == 1
    return steps


def test_the_worker_saves_before_the_time_limit_and_goes_on(sbatch, slurm, launch, tmp_path):
    config = tmp_path / "job.yaml"

    def limit_steps(steps):
        train = {"max_steps": steps, "batch_size": 64}
        config.write_text(json.dumps({**yaml.safe_load(SMOKE.read_text()), "train": train}))

    limit_steps(10**8)
    job = sbatch(["--time=60"], "--nproc-per-node=1", config)
    # SLURM itself sends the warning, when it next looks at the limits.
    shorten = ["scontrol", "update", f"JobId={job.id}", "TimeLimit=3"]
    requeue_and_finish(slurm, job, lambda: slurm.run(*shorten), limit_steps)
    assert job.events("attempt_failed") == []
    unbroken = launch(2, config, env=ENVIRONMENT).finish()
    weights = [run / "model.safetensors" for run in (job.run_dir, unbroken.run_dir)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize(
    ("words", "nodes", "plugin"),
    [
        ("ddp --workers=1", 2, False),
        pytest.param("lightning", 1, False, marks=[*needing("lightning"), pytest.mark.slow]),
        pytest.param("lightning", 1, True, marks=needing("lightning")),
    ],
)
def test_python_saves_requeues_and_keeps_its_bits(
    sbatch, slurm, launch, tmp_path, words, nodes, plugin
):
    script = tmp_path / "train.py"

    def limit_steps(steps):
        script.write_text(
            f"import runpy, sys\nsys.path.insert(0, {str(PROGRAMS)!r})\n"
            # This is how Lightning comes to choose its SLURMEnvironment.
            + "import os\ndel os.environ['TORCHELASTIC_RUN_ID']\n" * plugin
            + f"sys.argv = {[*map(str, program(words)), f'--steps={steps}']!r}\n"
            + "runpy.run_path(sys.argv[0], run_name='__main__')\n"
        )

    limit_steps(10**6)
    job = sbatch([f"--nodes={nodes}"], f"--nproc-per-node={2 // nodes}", script)
    # Lightning's own recipe signals every process, and ours only the batch script.
    warning = ["scancel", "--signal=USR1", *["--batch"] * (not plugin), job.id]
    steps = requeue_and_finish(slurm, job, lambda: slurm.run(*warning), limit_steps)
    unbroken = launch(2, *program(words), f"--steps={steps}").finish()
    assert_same_state(job.run_dir, unbroken.run_dir)


@pytest.mark.parametrize(
    "plugin", [pytest.param(value, marks=needing("lightning")) for value in ("1", "")]
)
def test_lightning_alone_saves_and_requeues_on_slurms_signal(sbatch, slurm, tmp_path, plugin):
    unseen = ["--no-python", "env", "-u", "TORCHELASTIC_RUN_ID", sys.executable, "-u"]
    command = [*unseen * (not plugin), PROGRAMS / "requeued_lightning.py"]
    options = ["--nodes=1", "--signal=USR1@180"]
    # Once it has saved, Lightning may hang in its handler for SIGTERM.
    flags = ["--nproc-per-node=2", "--shutdown-timeout=1"]
    job = sbatch(options, *flags, *command, env={"SLURM_PLUGIN": plugin})
    job.wait_for(lambda: len([*tmp_path.glob("waiting?")]) == 2, "step 5")
    slurm.run("scancel", "--signal=USR1", job.id)
    job.finish()
    assert job.requeues == 1
    assert job.output.count("Handling auto-requeue signal") == 1
    starts = re.findall(r"rank (\d) of 2 from (\d+)", job.output)
    assert sorted(starts) == [("0", "0"), ("0", "5"), ("1", "0"), ("1", "5")]
    first, second = re.findall(r"result 10 .*", job.output)
    assert first == second


@pytest.mark.parametrize("has_spare", [True, False])
def test_a_job_outlives_a_failed_node(sbatch, slurm, launch, has_spare):
    arguments = [SMOKE, "train={max_steps: 3000, epochs: 1000, batch_size: 64}"]
    flags = ["--nnodes=2", "--nproc-per-node=1", "--rdzv-conf=join_timeout=5"]
    job = sbatch([f"--nodes={2 + has_spare}"], *flags, *arguments)
    job.wait_for(lambda: job.events("copy_ready"), "a copy")
    (victim,) = (one["host"] for one in job.events("worker_started") if one["rank"] == 1)
    slurm.fail(victim)
    job.finish()
    assert [one["host"] for one in job.events("node_lost")] == [victim]
    assert (job.requeues, "resuming after step" in job.output) == (not has_spare, True)
    unbroken = launch(2, *arguments, env=ENVIRONMENT).finish()
    weights = [run / "model.safetensors" for run in (job.run_dir, unbroken.run_dir)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize(("command", "state"), [("scancel", "CANCELLED"), ("stop", "FAILED")])
def test_a_job_that_the_user_ends_saves_and_is_not_requeued(sbatch, slurm, command, state):
    job = sbatch([], "--nproc-per-node=1", SMOKE, "train.epochs=100000")
    job.wait_until_training()
    if command == "scancel":
        slurm.run("scancel", job.id)
    else:
        slurm.run(DTRAIN, "stop", job.run_dir, host="n1")
    job.finish(state)
    assert job.requeues == 0
    assert "next attempt" not in job.output
    assert f"stopped after step {job.events('checkpoint_saved')[-1]['step']}," in job.output


def test_a_suspended_job_goes_on_without_a_restart(sbatch, slurm):
    flags = ["--nproc-per-node=1", "--heartbeat-timeout=2"]
    job = sbatch([], *flags, SMOKE, "train.epochs=100000")
    job.wait_until_training()
    slurm.run("scontrol", "suspend", job.id)
    # SLURM sends SIGTSTP, and SIGSTOP two seconds later.
    wait_until(job.is_frozen, "every process to stop")
    time.sleep(3)  # The gap itself is the fault, and must outlast the heartbeat timeout.
    epochs = job.output.count("accuracy")
    slurm.run("scontrol", "resume", job.id)
    job.wait_for(lambda: job.output.count("accuracy") > epochs + 3, "more epochs")
    assert [event["attempt"] for event in job.events("worker_started")] == [0, 0]
    assert job.events("attempt_failed") == []
