"""What the launcher makes of its machine: GPUs, cores, limits, and an old kernel or C library."""

import ctypes
import os
import platform
import re
import shutil
import struct
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from harness import BIN, DTRAIN, ROOT

CPUS = sorted(os.sched_getaffinity(0))
LIBRARY = ROOT / "build" / "lib" / "libdtrain.so"
OLD_GLIBC = Path(sys.base_prefix, f"{platform.machine()}-conda-linux-gnu", "sysroot", "lib64")
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs 2 cores")


def ranks_of(job):
    return job.finish().stdout.count("# rank ")


def pinned_cpus(job):
    return [int(cpu) for cpu in re.findall(r"--cpu-list (\d+) ", job.finish().stdout)]


@pytest.fixture
def nvidia(tmp_path):
    """The environment of a machine with the given GPUs; fake_nvml.cpp says how to name them."""
    folder = tmp_path / "driver"
    folder.mkdir()
    (folder / "libnvidia-ml.so.1").symlink_to(BIN / "fake-nvml" / "libnvidia-ml.so.1")

    def environment(gpus, visible=None, cuda=None, **more):
        (folder / "libcuda.so.1").unlink(missing_ok=True)
        if cuda is None:
            (folder / "libcuda.so.1").touch()  # It hides a real one, and cannot be loaded.
        else:
            (folder / "libcuda.so.1").symlink_to("libnvidia-ml.so.1")
        return {
            "LD_LIBRARY_PATH": str(folder),
            "FAKE_NVML_GPUS": gpus,
            "FAKE_CUDA_BUSES": cuda,
            "CUDA_VISIBLE_DEVICES": visible,
            "CUDA_DEVICE_ORDER": None,
            **more,
        }

    return environment


@pytest.fixture
def plan(launch):
    return lambda ranks, *flags, **options: launch(
        ranks, "--dry-run", *flags, "--no-python", "true", **options
    )


def two_numa_nodes(gpu_nodes):
    """A CPU on each, and the GPU on bus i + 1 at the node gpu_nodes[i]."""
    files = {f"sys/devices/system/cpu/cpu{CPUS[node]}/node{node}": "" for node in (0, 1)}
    for bus, node in enumerate(gpu_nodes, start=1):
        files[f"sys/bus/pci/devices/0000:{bus:02x}:00.0/numa_node"] = node
    return files


@pytest.mark.parametrize(
    ("gpus", "visible", "count"),
    [
        ("a1 a2 b1", None, 3),
        ("a1 a2 b1", "2,0", 2),
        ("a1 a2 b1", "0, 1x,-1,2", 2),
        ("a1 a2 b1", "1,3,0", 1),
        ("a1 a2 b1", "0,1,0", 0),
        ("a1 a2 b1", "", 0),
        ("a1 a2 b1", "GPU-b,GPU-a2", 2),
        ("a1 a2 b1", "GPU-b1,GPU-a,GPU-a1", 1),
        ("a1 a2 b1", "GPU-b1,GPU-b", 0),
        ("a1 a2 b1", "GPU-c1,GPU-a1", 0),
        ("a1 a2 b1", "0,GPU-b1", 1),
        ("a1 a2 b1", "GPU-A-1,MIG-b1", 2),
        ("a1:denied a2 b1:denied", None, 1),
        ("a1:denied a2 b1", "1,2", 1),
        ("a1:denied a2", "GPU-a1", 0),
        ("a:mig3 b", None, 1),
        ("a:mig3 b c", "1,2", 2),
        ("a:mig0 b c", None, 2),
        ("a:mig3", "MIG-a2,MIG-a3", 1),
        ("a:mig3", "MIG-GPU-a/3/0", 1),
        ("a:mig3", "MIG-a4", 0),
        ("", None, 0),
    ],
)
def test_gpus_are_counted_as_cuda_would(plan, nvidia, gpus, visible, count):
    job = plan("gpu", env=nvidia(gpus, visible))
    assert ranks_of(job) == count if count else "no visible NVIDIA GPU" in job.finish(2).stderr


def test_the_count_is_that_of_the_ranks_own_environment(plan, nvidia):
    assert (
        ranks_of(plan("auto", "--env=CUDA_VISIBLE_DEVICES=1,2,3", env=nvidia("a b c d", ""))) == 3
    )
    instances = nvidia("a:mig4", "MIG-a1,MIG-a2,MIG-a4", cuda="11")
    assert ranks_of(plan("gpu", env=instances)) == 2
    assert ranks_of(plan("gpu", "--virtual-local-rank", env=instances)) == 3


@needs_two_cpus
@pytest.mark.parametrize(
    ("gpus", "options", "nodes"),
    [
        ("a b c", {}, [1, 0, 0]),
        ("a b c", {"visible": "GPU-c,GPU-a"}, [0, 1]),
        ("a:denied b c", {"visible": "1,0"}, [0, 0]),
        ("a:mig2 b c", {"visible": "MIG-a2"}, [1]),
        ("a:old b c", {"cuda": "231"}, [0, 0, 1]),
        ("a:old b c", {"cuda": "231", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [1, 0, 0]),
    ],
)
def test_a_rank_is_bound_beside_its_gpu(plan, nvidia, with_files, gpus, options, nodes):
    prefix = with_files(["sys"], two_numa_nodes([1, 0, 0]))
    prefix += ["taskset", "--cpu-list", f"{CPUS[0]},{CPUS[1]}"]
    job = plan("gpu", "--numa-binding=node", prefix=prefix, env=nvidia(gpus, **options))
    assert pinned_cpus(job) == [CPUS[node] for node in nodes]


def test_nvml_is_started_only_for_a_count_and_never_in_the_launcher(shell, nvidia, tmp_path):
    environment = nvidia("a b", FAKE_NVML_CALLERS="callers")
    shell(2, "true", "--tune", env=environment).finish()
    assert not (tmp_path / "callers").exists()
    job = shell("auto", "cat /proc/$PPID/maps", env=environment).finish()
    assert job.summary["world_size"] == 2
    assert "libc" in job.stdout and "nvidia" not in job.stdout
    assert int((tmp_path / "callers").read_text().split()[0]) != job.process.pid


@pytest.mark.parametrize(("status", "reason"), [("18", "version mismatch"), ("crash", "crashed")])
def test_a_broken_driver_is_named(shell, start, nvidia, status, reason):
    environment = nvidia("a", FAKE_NVML_INIT=status)
    assert reason in shell("gpu", "true", env=environment).finish(2).stderr
    assert reason in shell("auto", "true", env=environment).finish().stderr
    assert reason in start(DTRAIN, "doctor", env=environment).finish(1).stdout


def test_a_node_with_the_library_but_no_driver_has_no_gpu(shell, nvidia):
    assert shell("auto", "true", env=nvidia("a", FAKE_NVML_INIT="9")).finish().stderr == ""


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        (["--hosts=localhost:8"], ["0,1,2"] * 3),
        (["--hosts=localhost:2"], ["0,1"] * 2),
        (["--hosts=localhost:8", "--include=localhost:2,5"], ["2"]),
    ],
)
def test_a_host_uses_those_of_its_slots_that_have_a_gpu(shell, nvidia, flags, devices):
    for word in ("gpu", "auto"):
        job = shell(word, "echo $CUDA_VISIBLE_DEVICES", *flags, env=nvidia("a b c"))
        assert job.finish().stdout.split() == devices


def test_slots_are_no_gpus(shell, nvidia):
    job = shell("gpu", "echo ran", "--hosts=localhost:2", env=nvidia("")).finish(2)
    assert (job.stdout, "no visible NVIDIA GPU" in job.stderr) == ("", True)


@needs_two_cpus
@pytest.mark.parametrize(
    ("variables", "nodes"),
    [
        ({}, [1, 0, 1]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-f000000000000003,GPU-f000000000000001"}, [0, 1]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,GPU-f000000000000004"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "2,0"}, [1, 1]),
    ],
)
def test_amd_gpus_are_found_as_rocm_would(plan, nvidia, with_files, variables, nodes):
    files = {**two_numa_nodes([1, 0, 0, 1]), "dev/null": ""}
    for node in range(5):
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = (
            f"cpu_cores_count 0\nsimd_count {node and 304}\nlocation_id {node << 8}\ndomain 0\n"
            f"drm_render_minor {127 + node}\nunique_id {(15 << 60) + node}"
        )
    # Node 0 is the CPU, and the container was not given node 2.
    files.update({f"dev/dri/renderD{127 + node}": "" for node in (0, 1, 3, 4)})
    prefix = [*with_files(["sys", "dev"], files), "taskset", "-c", f"{CPUS[0]},{CPUS[1]}"]
    job = plan("auto", "--numa-binding=node", prefix=prefix, env={**nvidia(""), **variables})
    assert pinned_cpus(job) == [CPUS[node] for node in nodes]


@needs_two_cpus
def test_the_quota_of_a_real_parent_cgroup_counts(plan):
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    v1 = [path for _, controllers, path in lines if "cpu" in controllers.split(",")]
    pod = Path(f"/sys/fs/cgroup/cpu{v1[0]}" if v1 else f"/sys/fs/cgroup{lines[-1][2]}")
    pod /= f"dtrain-test-{uuid.uuid4().hex}"
    try:
        try:
            (pod / "container").mkdir(parents=True)
            (pod / ("cpu.cfs_quota_us" if v1 else "cpu.max")).write_text("90000")
        except OSError as error:
            pytest.skip(f"cannot make a CPU cgroup: {error}")
        enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', pod / "container"]
        assert ranks_of(plan("cpu", prefix=enter)) == 1
    finally:
        for group in filter(Path.exists, (pod / "container", pod)):
            group.rmdir()


@needs_two_cpus
@pytest.mark.parametrize(("pod", "own", "ranks"), [(50, "max", 1), (50, 200, 1), ("max", 150, 2)])
def test_the_smallest_quota_of_cgroup_v2_counts(plan, with_files, pod, own, ranks):
    files = {
        "proc/self/cgroup": "0::/pod/own",
        "sys/fs/cgroup/pod/cpu.max": f"{pod} 100",
        "sys/fs/cgroup/pod/own/cpu.max": f"{own} 100",
    }
    assert ranks_of(plan("cpu", prefix=with_files(["sys", "proc/self/cgroup"], files))) == ranks


@needs_two_cpus
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; exit', "-"]], ids=["bare", "wrapped"])
def test_mpirun_does_not_silently_put_all_ranks_on_one_core(start, shell, wrapper):
    def cpus_under(*flags):
        mpirun = ["mpirun", "--allow-run-as-root", "-n", "1", *flags, *wrapper]
        job = shell(2, "env -u OMP_NUM_THREADS nproc", prefix=mpirun).finish()
        return set(map(int, re.findall(r"(\d+)\s", job.stdout))), job.stderr

    assert cpus_under("--bind-to", "none") == ({len(CPUS)}, "")
    chosen, warning = cpus_under("--bind-to", "hwthread")
    assert chosen == {1}
    assert "warning: mpirun bound this launcher, and so its 2 ranks, to 1 of" in warning
    if psutil.cpu_count(logical=False) > 1:
        by_default, note = cpus_under()
        assert "give mpirun --bind-to none" in note
        if ") 4." in start("mpirun", "--version").finish().stdout:
            assert by_default == {len(CPUS)}


def under_limit(descriptors):
    return ["prlimit", f"--nofile={descriptors}"]


@pytest.mark.parametrize("flags", [[], ["--hosts=localhost:240"]], ids=["alone", "hosts"])
def test_too_few_descriptors_are_refused_before_a_rank_starts(shell, flags):
    job = shell(240, "echo ran", *flags, prefix=under_limit(1024)).finish(2)
    assert (job.stdout, "raise `ulimit -Hn`" in job.stderr) == ("", True)


def least_limit(job):
    needed, left = map(int, re.search(r"need (\d+) .* leaves (\d+)", job.finish(2).stderr).groups())
    return under_limit(needed + 32 - left)


def test_the_descriptors_that_are_asked_for_suffice_for_programs(shell):
    script = "echo out; echo err >&2; touch $RANK.up; until [ -e 99.up ]; do sleep 0.1; done"
    prefix = least_limit(shell(100, script, "--tee=3", prefix=under_limit(32)))
    job = shell(100, script, "--tee=3", prefix=prefix).finish()
    assert (job.stdout.count("out\n"), len(job.stderr.splitlines())) == (100, 100)


def test_the_descriptors_that_are_asked_for_suffice_for_python_with_restarts(launch):
    example = ["--max-restarts=1", ROOT / "examples" / "language_model.py", "--steps=9"]
    prefix = least_limit(launch(2, *example, prefix=under_limit(32)))
    job = launch(2, *example, "--kill-at=8", prefix=prefix).finish()
    assert "resuming after step" in job.stdout
    assert "Too many open files" not in job.stderr


def refuse_new_system_calls():
    """Every call from pidfd_send_signal on, which is all since Linux 5.1, gives ENOSYS."""
    steps = [(0x20, 0, 0, 0), (0x35, 0, 1, 424), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong()
    assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(22, ctypes.c_ulong(2), program) == 0  # PR_SET_SECCOMP, with a filter


@pytest.mark.parametrize("flags", [[], ["--start-method=fork"], ["--hosts=localhost:2"]])
def test_a_kernel_without_pidfd_open_or_close_range_will_do(python, flags):
    source = """
        import ctypes, errno, os, subprocess, sys
        assert ctypes.CDLL(None, use_errno=True).syscall(434, os.getpid(), 0) == -1
        assert ctypes.get_errno() == errno.ENOSYS
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    job = python(
        2, source, "--max-restarts=1", *flags, light=True, preexec_fn=refuse_new_system_calls
    )
    assert job.finish().summary["restarts"] == 1


@pytest.mark.parametrize("file", [DTRAIN, LIBRARY], ids=["launcher", "package"])
def test_only_glibc_2_28_is_needed(start, file):
    readelf = Path(sys.base_prefix, "bin", "readelf")
    text = start(readelf, "--dynamic", "--version-info", file).finish().stdout
    versions = set(re.findall(r"Name: (\S+)", text))
    assert versions and all(re.fullmatch(r"GLIBC_2\.(1?\d|2[0-8])(\.\d+)?", v) for v in versions)
    libraries = {
        name.split(".")[0] for name in re.findall(r"Shared library: \[(?!ld-)(.+)\]", text)
    }
    assert libraries <= {"libc", "libm", "libdl", "libpthread", "librt", "libutil"}


def test_the_launcher_runs_on_a_real_glibc_2_28(shell):
    loader = [OLD_GLIBC / "ld-2.28.so", "--library-path", OLD_GLIBC]
    job = shell(2, "cat /proc/$PPID/maps", prefix=loader).finish()
    assert job.stdout.count("libc-2.28.so") >= 2
