"""Each kind of state saves, resumes to the bits of the plain program, and loads whole."""

import importlib
import shutil
import textwrap

import dtrain
import pytest
import torch
from harness import PROGRAMS

# torchao would compile its optimizer's step.
ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}


def kinds(words, *packages):
    return pytest.param(
        words.split(), packages, marks=[pytest.mark.models] * bool(packages), id=words
    )


@pytest.mark.parametrize(
    ("names", "packages"),
    [
        kinds("strided local_state"),
        kinds("lora qlora bnb_adam tensor_parallel", "peft", "bitsandbytes"),
        kinds("ao_adam ao_adam_sharded ao_float8 ao_int8", "torchao"),
        kinds("zero0 zero1 zero2 zero2_bf16 zero3", "deepspeed"),
    ],
)
def test_it_resumes_exactly_and_loads_whole(launch, tmp_path, names, packages):
    flags = [f"--max-restarts={len(names)}", "--max-backoff=0", "--start-method=fork"]
    flags += [f"--preload={one}" for one in ("torch.distributed.fsdp", *packages)]
    job = launch(2, *flags, PROGRAMS / "real_models.py", *names, env=ENVIRONMENT).finish(
        timeout=None
    )
    assert [event["kind"] for event in job.events("attempt_failed")] == ["signal"] * len(names)
    assert job.stdout.count("resuming after step") == len(names)
    for name in names:
        plain, tracked = (torch.load(tmp_path / f"{name}.{one}.pt") for one in ("plain", "tracked"))
        torch.testing.assert_close(
            tracked, plain, rtol=0, atol=0, msg=lambda text, n=name: f"{n}: {text}"
        )
        if name.startswith("ao_"):
            importlib.import_module("torchao.optim")
        loaded = dtrain.load(tmp_path / name)
        weights = {
            k: v.dequantize() if type(v) is not torch.Tensor else v
            for k, v in loaded["model"].items()
        }
        torch.testing.assert_close(
            weights, plain, rtol=0, atol=0, msg=lambda text, n=name: f"{n}: {text}"
        )
        if name.startswith("ao_adam"):
            assert loaded["optimizer"]["state"]["0.weight"]["exp_avg"].shape == (128, 128)


@pytest.mark.models
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_under_the_trainer_keeps_its_bits(python, tmp_path, stage):
    source = f"""
        import os, sys, torch, dtrain, deepspeed, transformers
        import dtrain.integrations.transformers
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

        class Reaper(transformers.TrainerCallback):
            def on_substep_end(self, args, state, control, **_):
                if state.global_step == 5 and not restarts:
                    os.kill(os.getpid(), 9)

        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        torch.distributed.init_process_group("gloo")
        texts = torch.randint(50, (48, 9), generator=torch.Generator().manual_seed(0))
        for name in ["plain", "tracked"][restarts:]:
            config = {{"zero_optimization": {{"stage": {stage}, "reduce_bucket_size": 10000}},
                      "train_micro_batch_size_per_gpu": "auto",
                      "gradient_accumulation_steps": "auto"}}
            arguments = transformers.TrainingArguments(
                "unused", use_cpu=True, ddp_backend="gloo", max_steps=9, deepspeed=config,
                per_device_train_batch_size=2, gradient_accumulation_steps=2, optim="adamw_torch",
                save_strategy="no", disable_tqdm=True,
            )
            torch.manual_seed(0)
            sizes = {{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24}}
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
                **sizes, num_attention_heads=2, num_hidden_layers=1, attention_dropout=0.1))
            data = [{{"input_ids": text, "labels": text}} for text in texts]
            trainer = transformers.Trainer(model, arguments, train_dataset=data)
            if name == "tracked":
                trainer.add_callback(Reaper())
                dtrain.integrations.transformers.attach(trainer, every_steps=1)
            trainer.train()
            assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
            with deepspeed.zero.GatheredParameters([*model.parameters()]):
                torch.save(model.state_dict(), f"{{name}}.{{os.environ['RANK']}}.pt")
    """
    flags = ["--max-restarts=1", "--start-method=fork", "--preload=transformers.trainer,deepspeed"]
    job = python(2, source, *flags, env=ENVIRONMENT).finish(timeout=None)
    assert "resuming after step" in job.stdout
    plain, tracked = (torch.load(tmp_path / f"{name}.0.pt") for name in ("plain", "tracked"))
    torch.testing.assert_close(tracked, plain, rtol=0, atol=0)
    torch.testing.assert_close(dtrain.load(job.run_dir)["model"], dict(plain), rtol=0, atol=0)


PIPELINE = """
    import os, sys, torch, dtrain
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    class Model(torch.nn.ModuleDict):
        def forward(self, x):
            for layer in self.values():
                x = layer(x).tanh()
            return x

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    steps, layers, names = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.manual_seed(0)
    own = [(at, torch.nn.Linear(4, 4)) for at in range(layers)]
    own = [(at, one) for at, one in own if at * ranks // layers == rank]
    model = Model({f"{at if names == 'whole' else at - own[0][0]}": one for at, one in own})
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, torch.nn.functional.mse_loss)
    checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer}, sys.argv[4])
    for step in checkpoints.steps(steps):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        schedule.step(*[x] * (rank == 0), **{"target": x.flip(1)} if rank == ranks - 1 else {})
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
"""
FORKED = ["--start-method=fork", "--preload=torch.distributed.pipelining"]


@pytest.fixture
def pipeline(launch, tmp_path):
    (tmp_path / "pipeline.py").write_text(textwrap.dedent(PIPELINE))
    return lambda ranks, *words: launch(ranks, *FORKED, "pipeline.py", *words)


def test_stages_load_as_one_model_and_resume_on_another_layout(pipeline, tmp_path):
    pipeline(1, 6, 5, "whole", "unbroken").finish()
    for ranks, steps in [(2, 2), (3, 4), (1, 5), (2, 6)]:
        pipeline(ranks, steps, 5, "whole", "moved").finish()
    moved, unbroken = (dtrain.load(tmp_path / name) for name in ("moved", "unbroken"))
    assert len(moved["model"]) == len(moved["optimizer"]["param_groups"][0]["params"]) == 10
    torch.testing.assert_close(moved["model"], unbroken["model"])
    torch.testing.assert_close(moved["optimizer"]["state"], unbroken["optimizer"]["state"])
    assert [*dtrain.load(tmp_path / "moved", rank=1)["model"]][::2] == ["3.weight", "4.weight"]

    shutil.copytree(tmp_path / "moved", tmp_path / "shorter")
    refused = pipeline(3, 7, 4, "whole", "shorter").finish(1)
    assert "it has 'model/4.weight', 'model/4.bias', which the module here lacks" in refused.stderr


def test_stages_that_number_their_own_layers_are_never_joined(pipeline, tmp_path, capfd):
    pipeline(2, 2, 5, "own", "run").finish()
    assert len(dtrain.load(tmp_path / "run")["model"]) == 6
    assert "so this is only rank 0's part" in capfd.readouterr().err
    assert "does not fit" in pipeline(1, 3, 5, "own", "run").finish(1).stderr
