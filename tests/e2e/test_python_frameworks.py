"""The package beside what the frameworks do themselves: their checkpoints and their sharding."""

import importlib
import json
import sys
import textwrap

import dtrain
import pytest
import torch
from checkpoints import saved_steps
from harness import PROGRAMS
from safetensors.torch import load_file
from tracked import assert_same_run, case, forked, needing


@pytest.mark.parametrize(
    ("ranks", "words"), [case(2, kind) for kind in ("transformers", "lightning", "ignite")]
)
def test_a_frameworks_own_checkpoints_work_beside_ours(launch, tmp_path, ranks, words):
    arguments = [*forked(words), "--no-augmentation", "--steps=24"]
    own = {"OWN_FOLDER": str(tmp_path / "own")}
    first = launch(ranks, "--max-restarts=1", *arguments, "--die-at=14", env=own).finish()
    name = {
        "transformers": "checkpoint-16",
        "lightning": "step=16.ckpt",
        "ignite": "checkpoint_16.pt",
    }
    resumed = {"OWN_CHECKPOINT": str(tmp_path / "own" / name[words])}
    launch(ranks, *arguments, "--untracked", "--output=theirs.pt", env=resumed).finish()
    job = launch(ranks, *arguments, "--output=ours.pt", env=resumed).finish()
    assert min(line["step"] for line in job.metrics("train")) > 16
    weights = (torch.load(tmp_path / name) for name in ("ours.pt", "theirs.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    # Once the run has state of ours, that wins, and a run that has ended takes no further step.
    again = launch(
        ranks, "--resume", *arguments, "--output=again.pt", run_dir=first.run_dir, env=resumed
    )
    assert (
        "the training goes on after dtrain's step 24, and not after step" in again.finish().stderr
    )
    weights = torch.load(tmp_path / "again.pt")
    ours = dtrain.load(first.run_dir, only="model")["model"]
    torch.testing.assert_close(list(weights.values()), list(ours.values()), rtol=0, atol=0)
    assert saved_steps(again)[-1] == 24


@pytest.mark.parametrize(("ranks", "words"), [case(2, "accelerate --steps=16")])
def test_accelerates_save_state_works_beside_ours(launch, tmp_path, ranks, words):
    dying = ["--max-restarts=1", *forked(words), "--die-at=11"]
    job = launch(ranks, *dying, env={"OWN_FOLDER": str(tmp_path / "own")}).finish()
    theirs = load_file(tmp_path / "own" / "16" / "model.safetensors")
    torch.testing.assert_close(theirs, dtrain.load(job.run_dir)["model"], rtol=0, atol=0)
    assert_same_run(job, launch(ranks, *forked(words)).finish(), ranks)


@pytest.mark.parametrize(("ranks", "words"), [case(2, "transformers")])
def test_a_model_that_transformers_loads_in_shards_keeps_its_bits(python, tmp_path, ranks, words):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, attention_dropout=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    source = """
        import os, torch, dtrain, transformers
        from transformers.distributed import DistributedConfig

        class Reaper(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, **_):
                if state.global_step == int(os.environ["DIE_AFTER"]) and not restarts:
                    os.kill(os.getpid(), 9)

        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        torch.distributed.init_process_group("gloo")
        model = transformers.LlamaForCausalLM.from_pretrained(
            "llama", distributed_config=DistributedConfig(fsdp_size=2)
        )
        assert hasattr(model.lm_head.weight, "placements")
        texts = torch.randint(50, (80, 9), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": text, "labels": text} for text in texts]
        arguments = transformers.TrainingArguments(
            "unused", use_cpu=True, ddp_backend="gloo", max_steps=12, logging_steps=1,
            eval_strategy="steps", eval_steps=3, save_strategy="no", disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, eval_dataset=data[:16], callbacks=[Reaper()]
        )
        dtrain.integrations.transformers.attach(trainer, every_steps=1)
        trainer.train()
        torch.distributed.destroy_process_group()
    """
    flags = ["--max-restarts=1", *forked(words)[:2]]
    killed, unbroken = (
        python(ranks, source, *flags, env={"DIE_AFTER": step}).finish() for step in ("6", "-1")
    )
    assert "resuming after step 6" in killed.stdout
    assert_same_run(killed, unbroken, ranks)


RATES = {
    "transformers": """
        import transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                rates.append(trainer.optimizer.param_groups[0]["lr"])
                return {"loss": super().forward(x).sum()}
        arguments = transformers.TrainingArguments(
            "unused", use_cpu=True, learning_rate=rate, max_steps=steps, warmup_steps=2,
            weight_decay=rate, save_strategy="no", disable_tqdm=True,
        )
        rows = [{"x": x} for x in data]
        trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=rows)
        attach(dtrain.integrations.transformers, trainer).train()
        decay = trainer.optimizer.param_groups[0]["weight_decay"]
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, x, _):
                rates.append(trainer.optimizers[0].param_groups[0]["lr"])
                return self.layer(x).sum()
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), rate, weight_decay=rate)
                cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
                return [optimizer], [{"scheduler": cosine, "interval": "step"}]
        model = Model()
        model.layer = torch.nn.Linear(4, 1)
        trainer = lightning.Trainer(max_steps=steps, logger=False, enable_checkpointing=False)
        loader = torch.utils.data.DataLoader(data, 8)
        attach(dtrain.integrations.lightning, trainer).fit(model, loader)
        decay = trainer.optimizers[0].param_groups[0]["weight_decay"]
    """,
}


@pytest.mark.parametrize(("ranks", "words"), [case(1, kind) for kind in RATES])
def test_a_frameworks_new_rate_decay_and_length_take_effect(python, ranks, words):
    source = f"""
        import json, torch, dtrain
        def attach(integration, trainer):
            if folder != "none":
                integration.attach(trainer, folder=folder)
            return trainer
        data, found = torch.randn(32, 4), []
        runs = [("named", 0.1, 6), ("named", 0.01, 12), ("none", 0.01, 12), *[(None, 0.1, 3)] * 2]
        for folder, rate, steps in runs:
            rates = []
            exec({textwrap.dedent(RATES[words])!r})
            found.append([rates, decay])
        print("\\nfound", json.dumps(found))
    """
    job = python(ranks, source).finish()
    _, resumed, plain, first_fold, second_fold = json.loads(job.stdout.rpartition("found")[2])
    assert resumed == [plain[0][6:], 0.01]
    assert "lr was 0.1 and is now 0.01" in job.stderr
    assert len(first_fold[0]) == len(second_fold[0]) == 3


@pytest.mark.parametrize(
    ("framework", "count"),
    [
        pytest.param("lightning", 5, marks=needing("lightning")),
        pytest.param("transformers", 4, marks=needing("transformers")),
        pytest.param("trl", 2, marks=needing("trl")),
        ("ignite", 2),
    ],
)
def test_what_a_framework_keeps_beside_its_model_comes_back(start, framework, count):
    job = start(sys.executable, PROGRAMS / "framework_habits.py", framework).finish()
    results = [line for line in job.stdout.splitlines() if line.startswith("RESULT")]
    assert len(results) == count
    assert [line for line in results if not line.endswith(": True, True, 0, True")] == []


OTHER_RANKS = {
    "transformers": """
        import transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                note(trainer.state.global_step, x, trainer.optimizer)
                return {"loss": super().forward(x).sum()}
        arguments = transformers.TrainingArguments(
            "unused", use_cpu=True, ddp_backend="gloo", num_train_epochs=2, save_strategy="no",
            per_device_train_batch_size=2, disable_tqdm=True,
        )
        data = [{"x": x} for x in rows]
        trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=data)
        dtrain.integrations.transformers.attach(trainer, every_steps=1)
        trainer.train()
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, x, _):
                note(self.global_step, x, trainer.optimizers[0])
                return self.layer(x).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        model = Model()
        model.layer = torch.nn.Linear(1, 1)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp", max_epochs=2,
            logger=False, enable_checkpointing=False, enable_progress_bar=False,
        )
        dtrain.integrations.lightning.attach(trainer, every_steps=1)
        trainer.fit(model, torch.utils.data.DataLoader(rows, 2, shuffle=True))
    """,
}


@pytest.mark.parametrize(("ranks", "words"), [case(3, kind) for kind in OTHER_RANKS])
def test_on_more_ranks_a_framework_trains_on_each_remaining_sample_once(python, ranks, words):
    source = f"""
        import os, torch, dtrain
        rows = torch.arange(48.0)[:, None]
        def note(step, x, optimizer):
            if str(step) == os.environ.get("LAST"):
                raise SystemExit(1)
            assert optimizer.param_groups[0]["lr"] > 0
            print("trained", *x.int().flatten().tolist(), flush=True)
        exec({textwrap.dedent(OTHER_RANKS[words])!r})
    """
    flags = forked(words)[:2]
    first = python(2, source, *flags, env={"LAST": "8"}).finish(1)
    second = python(ranks, source, *flags, "--resume", run_dir=first.run_dir).finish()
    lines = [one for one in (first.stdout + second.stdout).splitlines() if "trained " in one]
    seen = [int(row) for line in lines for row in line.split("trained ")[1].split()]
    assert sorted(seen) == sorted([*range(48)] * 2)


@pytest.mark.parametrize(
    ("name", "package"),
    [
        pytest.param("transformers", "transformers", marks=needing("transformers")),
        pytest.param("lightning", "lightning.pytorch", marks=needing("lightning")),
        ("ignite", "ignite"),
    ],
)
def test_an_older_release_is_refused_in_attach(monkeypatch, name, package):
    integration, module = getattr(dtrain.integrations, name), importlib.import_module(package)
    trainer = module.Trainer(logger=False) if name == "lightning" else None
    monkeypatch.setattr(module, "__version__", "0.4.13")
    with pytest.raises(dtrain.CheckpointError, match=f"0.4.13 exactly; .* {integration.OLDEST} or"):
        integration.attach(trainer, {})
