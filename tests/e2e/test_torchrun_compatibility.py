"""torchrun's command line, and programs that were written for it."""

import importlib.util
import json
import os

import psutil
import pytest
from harness import DTRAIN, PROGRAMS, ROOT, free_port
from torch.distributed.run import get_args_parser

PLACE = ["--no-python", "sh", "-c", "echo $MASTER_ADDR $MASTER_PORT $TORCHELASTIC_RUN_ID"]
VALUES = {
    "print_completion": "bash",
    "nnodes": "1:1",
    "rdzv_endpoint": "localhost:0",
    "rdzv_conf": "join_timeout=5",
    "local_addr": "127.0.0.1",
    "master_port": "0",
    "log_dir": "logs",
    "logs_specs": "default",
    "numa_binding": "node",
    "shutdown_timeout": "5",
    "local_ranks_filter": "0",
}


def test_every_flag_of_the_installed_torchrun_is_accepted_and_documented(start, tmp_path):
    (tmp_path / "script.py").touch()
    manual = "".join(
        (ROOT / "docs/reference" / page).read_text() for page in ("launching.md", "torchrun.md")
    )
    actions = [action for action in get_args_parser()._actions if action.option_strings]
    assert len(actions) > 25
    for action in actions:
        value = [] if action.nargs == 0 else [VALUES.get(action.dest, action.default)]
        value = ["x" if word in (None, "", []) else word for word in value]
        for flag in action.option_strings:
            start(DTRAIN, "launch", "--dry-run", flag, *value, "script.py").finish()
        assert action.dest == "help" or "--" + action.dest.replace("_", "-") in manual


@pytest.mark.parametrize(
    "flag",
    [
        "--rdzv-backend=etcd",
        "--rdzv-conf=protocol=https",
        "--logs-specs=mine",
        "--event-log-handler=console",
        "--nproc-per-node=xpu",
        "--signals-to-handle=SIGKILL",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(start, flag):
    assert flag.partition("=")[0] in start(DTRAIN, "launch", flag, *PLACE).finish(2).stderr


def test_pet_variables(start):
    variables = {
        "PET_NPROC_PER_NODE": "2",
        "PET_NO_PYTHON": "7",
        "PET_MODULE": "0",
        "PET_ROLE": "coach",
    }
    job = start(DTRAIN, "launch", "printenv", "ROLE_NAME", env=variables).finish()
    assert job.stdout == "coach\ncoach\n"
    assert (
        "PET_TEE must be" in start(DTRAIN, "launch", "true", env={"PET_TEE": "9"}).finish(2).stderr
    )


def test_where_the_store_listens(launch):
    port = free_port()
    endpoint = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}", "--rdzv-id=mine"]
    assert (
        launch(1, *endpoint, "--master-port=1", *PLACE).finish().stdout
        == f"localhost {port} mine\n"
    )
    address, chosen, run_id = launch(1, *endpoint, "--standalone", *PLACE).finish().stdout.split()
    assert (address, chosen != "0", run_id != "mine") == ("127.0.0.1", True, True)


@pytest.mark.parametrize("flag", ["--master-port={}", "--rdzv-endpoint=127.0.0.1:{}"])
def test_two_jobs_never_share_a_store(shell, flag):
    running = shell(1, "echo $MASTER_PORT; exec sleep 1000")
    running.wait_for_output("\n")
    assert shell(1, "echo $MASTER_PORT").finish().stdout != running.stdout
    (line,) = shell(1, "true", flag.format(running.stdout.strip())).finish(2).stderr.splitlines()
    assert "already in use" in line


def test_garbage_sent_to_a_jobs_store_is_logged_and_harmless(shell):
    script = "exec 3<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT; echo 'GET /' >&3; cat <&3"
    assert "not a TCPStore client" in shell(1, script).finish().stderr


def test_the_legacy_local_rank_argument(python):
    source = "import sys; print(sys.argv[1:])"
    assert sorted(python(2, source, "--local_rank").finish().stdout.split()) == [
        "['--local-rank=0']",
        "['--local-rank=1']",
    ]
    assert python(1, source, "--local-rank", "--use_env").finish().stdout == "[]\n"
    assert python(1, source, "--run-path", "--no-python").finish().stdout == "[]\n"


def test_virtual_local_rank(shell):
    script = "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"
    visible = {"CUDA_VISIBLE_DEVICES": "5, 7"}
    job = shell(2, script, "--virtual-local-rank", env=visible).finish()
    assert sorted(job.stdout.splitlines()) == ["0 0 5", "1 0 7"]
    assert (
        "needs a device for each"
        in shell(3, script, "--virtual-local-rank", env=visible).finish(2).stderr
    )


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two cores")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_exclusive_numa_binding_shares_no_core(python, method):
    source = "import os; print(sorted(os.sched_getaffinity(0)))"
    job = python(
        2, source, "--numa-binding=exclusive", "--start-method", method, light=True
    ).finish()
    first, second = (set(json.loads(line)) for line in job.stdout.splitlines())
    assert not first & second
    assert first | second <= os.sched_getaffinity(0)


def test_the_users_own_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    source = "import sys; print(sys.modules['sitecustomize'].MINE, '/proc' in str(sys.path))"
    assert (
        python(1, source, env={"PYTHONPATH": str(tmp_path / "site")}).finish().stdout
        == "True False\n"
    )


@pytest.mark.frameworks
@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("framework", ["ignite", "accelerate", "lightning", "transformers"])
def test_unchanged_framework_programs_train(launch, framework, method):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}: scripts/test-frameworks runs this")
    preload = ["--preload=pyarrow,transformers.trainer"] * (
        (framework, method) == ("transformers", "fork")
    )
    job = launch(
        2, "--start-method", method, *preload, "--max-restarts=1", PROGRAMS / f"with_{framework}.py"
    ).finish()
    assert "dtrain:" not in job.stderr
    assert job.summary["goodput"] > 0
    results = sorted(
        line.split()[1:] for line in job.stdout.splitlines() if line.startswith("result")
    )
    assert [(rank, size) for rank, size, _ in results] == [("0", "2"), ("1", "2")]
    assert results[0][2] == results[1][2]
    assert float(results[0][2]) == pytest.approx(3, abs=0.05)


@pytest.mark.frameworks
def test_unchanged_framework_programs_restart_from_a_standby(launch, tmp_path):
    if importlib.util.find_spec("transformers") is None:
        pytest.skip("needs transformers: scripts/test-frameworks runs this")
    stepping = tmp_path / "pid"
    job = launch(2, "--max-restarts=1", PROGRAMS / "with_transformers.py", stepping)
    standby = job.wait_for(
        lambda: [e["pid"] for e in job.events("standby_ready") if e["rank"] == 1], "a standby"
    )[0]
    job.wait_for(stepping.exists, "a step")
    job.kill_rank(0)
    job.wait_for(lambda: stepping.read_text() == f"{standby}\n", "a step of the standby")
    assert job.stderr.count("dtrain:") == 1
