"""Mistakes that raise nothing are found, and sound jobs are left in peace."""

import pytest
from harness import DTRAIN, PROGRAMS, TORCHRUN, free_port

PROGRAM = PROGRAMS / "mistakes.py"
SLOW, FRAMEWORKS, ANY = pytest.mark.slow, pytest.mark.frameworks, pytest.mark.any_pytorch


def mistake(name, kind, words, *marks):
    return pytest.param(name, kind, words, id=name, marks=marks)


def lines_of(job, word):
    return sorted(line for line in job.stdout.splitlines() if word in line)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        mistake("forward_of_the_module", "replicas_differ", "Call the wrapper itself", SLOW, ANY),
        mistake("wrapper_thrown_away", "replicas_differ", "Call the wrapper itself", SLOW),
        mistake("loaded_on_rank_0", "replicas_differ", "Load on every rank", SLOW),
        mistake("scheduler_on_rank_0", "replicas_differ", "0.005 on rank 0 and 0.01 on", SLOW),
        mistake("unfrozen_later", "replicas_differ", "It was frozen or missing", SLOW),
        mistake("always_no_sync", "replicas_differ", "outside no_sync()"),
        mistake("update_skipped_on_one_rank", "replicas_differ", "skipped an update", SLOW),
        mistake("weights_written_by_hand", "replicas_differ", "'2.bias'", SLOW),
        mistake("replicated_dtensor_drifts", "replicas_differ", "replicated DTensor", SLOW),
        mistake("no_sampler", "same_data", "DistributedSampler", SLOW),
        mistake("no_sampler_under_fsdp2", "same_data", "DistributedSampler"),
        mistake("stream_not_sharded", "same_data", "IterableDataset", SLOW),
        mistake("random_batches_from_one_seed", "same_data", "depends on the rank", SLOW),
        mistake("no_set_epoch", "same_order", "set_epoch(epoch)", SLOW),
        mistake("set_epoch_misses_the_batch_sampler", "same_order", "set_epoch(epoch)"),
        mistake("seeded_in_each_epoch", "same_order", "Do not seed", SLOW),
        mistake("optimizer_of_a_copy", "no_gradient", "None of the 4 parameters of AdamW", ANY),
        mistake("optimizer_before_sharding", "no_gradient", "or sharded", SLOW),
        mistake("zero_grad_before_step", "no_gradient", "zero_grad()", SLOW),
        mistake("head_replaced_after_optimizer", "no_gradient", "'2.weight'", SLOW),
        mistake("scaler_skips_all", "updates_skipped", "30 updates in a row", ANY),
        mistake("weights_become_nan", "not_finite", "held none at step 16"),
        mistake("no_process_group", "alone", "init_process_group"),
    ],
)
def test_a_mistake_is_found_and_said_once(launch, name, kind, words):
    job = launch(2, PROGRAM, name).finish()
    (finding,) = job.summary["findings"]
    assert (finding["kind"], finding["ranks"]) == (kind, [0, 1])
    assert words in finding["message"]
    assert 0 < finding["step"] <= 40
    assert job.stderr.count(finding["message"]) == 1


def test_the_odd_rank_is_named_wherever_the_run_is_shown(launch, start, status, tmp_path):
    job = launch(3, PROGRAM, "flipped_bit").finish()
    (finding,) = job.summary["findings"]
    assert (finding["kind"], finding["step"], finding["ranks"]) == ("replicas_differ", 8, [1])
    assert finding["message"].startswith("The parameter '0.weight' on rank 1 is not that of the")
    assert status(job.run_dir)["findings"] == [finding]
    assert finding["message"] in start(DTRAIN, "status", job.run_dir).finish().stdout
    start(DTRAIN, "report", job.run_dir, "--output", "page.html").finish()
    assert "replicas_differ at step 8, on rank 1" in (tmp_path / "page.html").read_text()


def test_checks_fail_ends_the_job_without_a_restart(launch):
    job = launch(2, "--checks=fail", "--max-restarts=2", PROGRAM, "no_sampler").finish(1)
    assert (job.summary["restarts"], job.summary["root_cause"]["kind"]) == (0, "finding")
    assert "same_data" in job.summary["root_cause"]["detail"]


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        mistake("slow_loader", "waits_for_data", "num_workers"),
        mistake("graphs_kept", "memory_grows", "will be gone in", SLOW),
        mistake("checkpoints_never_pruned", "disk_fills", "will be gone in", SLOW),
    ],
)
def test_trouble_that_is_coming_is_told_while_the_job_runs(launch, status, name, kind, words):
    job = launch(2, PROGRAM, name)
    job.wait_for_output(f"found {kind}")
    now = status(job.run_dir)
    (job.run_dir.parent / "enough").touch()
    assert words in next(one["message"] for one in now["findings"] if one["kind"] == kind)
    assert [rank["data_wait"] > 0.4 for rank in now["ranks"]] == [kind == "waits_for_data"] * 2
    job.finish()


def sound(names, *marks, ranks=2):
    return [pytest.param(name, ranks, id=name, marks=marks) for name in names.split()]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *sound("own_local_sgd evaluation scaler_that_starts_too_high tensor_parallelism"),
        *sound(
            """plain accumulation post_local_sgd compressed_gradients zero fsdp2 pipeline experts
            gan ensemble own_all_reduce best_weights_on_rank_0_at_the_end batch_divided_by_hand
            one_batch_as_a_benchmark order_fixed_on_purpose batch_norm_and_dropout closure
            frozen_and_unused optimizer_without_gradients uneven_inputs averaged_weights
            checkpointer head_outside_ddp""",
            SLOW,
        ),
        *sound("hybrid_shards fsdp2_over_tensor_parallelism ddp_in_pairs", SLOW, ranks=4),
        *sound("with_accelerate", SLOW, FRAMEWORKS),
        *sound("with_deepspeed", pytest.mark.models),
    ],
)
def test_a_sound_job_raises_no_alarm(launch, name, ranks):
    pytest.importorskip(name.removeprefix("with_") if name.startswith("with_") else "json")
    job = launch(ranks, "--checks=fail", PROGRAM, name, env={"DS_ACCELERATOR": "cpu"}).finish()
    assert job.summary["findings"] == []
    assert "dtrain:" not in job.stderr


@FRAMEWORKS
@SLOW
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_frameworks_trainer_raises_no_alarm(launch, framework):
    pytest.importorskip(framework)
    job = launch(2, "--checks=fail", PROGRAMS / f"with_{framework}.py").finish()
    assert job.summary["findings"] == []


@pytest.mark.parametrize("name", ["compiled", pytest.param("compiled_around_ddp", marks=SLOW)])
def test_the_checks_change_no_bit_and_no_graph(launch, start, name):
    port = f"--master-port={free_port()}"
    theirs = start(TORCHRUN, "--nproc-per-node=2", port, PROGRAM, name).finish()
    ours = launch(2, PROGRAM, name, env={"OMP_NUM_THREADS": "1"}).finish()
    assert len(lines_of(ours, "weights")) == 2
    assert lines_of(ours, "weights") == lines_of(theirs, "weights")
    assert lines_of(ours, "graphs") == lines_of(theirs, "graphs")
    assert lines_of(ours, "breaks")[-1] <= lines_of(theirs, "breaks")[-1]
    assert "dtrain:" not in ours.stderr


@SLOW
def test_checks_off_finds_nothing(launch):
    assert launch(2, "--checks=off", PROGRAM, "no_sampler").finish().summary["findings"] == []
