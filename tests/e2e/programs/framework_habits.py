"""Trains each case without the line, and then with it and a failure at every step in turn.

An exception stands for the kill, so that one process can try many. The argument is the framework.
"""

import copy
import gc
import logging
import os
import random
import sys
import warnings

import dtrain
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
# A loader that is collected in a cycle waits so long for each of its persistent workers.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1


class Failure(Exception):
    pass


class Rows:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {"x": ROWS[index] + random.random()}


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": row + torch.rand(())} for row in ROWS[:14])


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))


def with_lightning(case, folder, attach, at_step):
    import lightning
    import torchmetrics
    from lightning.pytorch import callbacks

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.error = layers(), torchmetrics.MeanSquaredError()
            self.automatic_optimization = case != "manual"
            self.seen, self.factor = 0, 0

        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = self.seen

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint["seen"]

        def on_train_epoch_start(self):
            self.factor = 1 + self.current_epoch

        def on_after_batch_transfer(self, batch, _):
            x = sum(one["x"] for one in batch) if isinstance(batch, list) else batch["x"]
            return x + torch.rand(())

        def training_step(self, x, index):
            at_step()
            self.seen += 1
            output = self.net(x)
            loss = (output - 1).square().mean() * self.factor / self.seen
            self.error(output, x[:, :1])
            self.log("error", self.error, on_step=False, on_epoch=True)
            self.log("loss", loss, on_step=False, on_epoch=True)
            if case == "manual":
                self.manual_backward(loss)
                if index % 2:
                    self.trainer.optimizers[0].step(), self.trainer.optimizers[0].zero_grad()
            return loss

        def on_train_epoch_end(self):
            sums = self.trainer.callback_metrics
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 / float(
                sums["loss"] + sums["error"]
            )

        def validation_step(self, x, _):
            self.log("score", self.net(x).mean() - (self.current_epoch == 1) * 9, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2 if case == "thaw" else slice(3)].parameters(), 0.01)

    class Thaw(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    # Lightning has WeightAveraging from 2.6 on.
    averaging = getattr(callbacks, "WeightAveraging", callbacks.Callback)
    best = callbacks.ModelCheckpoint(monitor="score")
    more = {"average": averaging, "thaw": Thaw}.get(case, callbacks.Callback)()
    trainer = lightning.Trainer(
        max_epochs=3,
        accumulate_grad_batches=2 if case == "stream" else 1,
        callbacks=[best, more],
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    attach(dtrain.integrations.lightning, trainer)
    kept = {"num_workers": 1, "persistent_workers": True} if case == "several" else {}
    loader = DataLoader(Stream(), 4) if case == "stream" else DataLoader(Rows(), 4, True, **kept)
    shorter = DataLoader(torch.utils.data.Subset(Rows(), range(12)), 4, True)
    task = Task()
    trainer.fit(task, [loader, shorter] if kept else loader, DataLoader(Rows(), 8, **kept))
    files = best.best_model_path and os.listdir(os.path.dirname(best.best_model_path))
    return task.net, os.path.basename(best.best_model_path), files


def with_transformers(case, folder, attach, at_step):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = layers()

        def forward(self, x, return_loss=True):
            if self.training:
                at_step()
            return {"loss": (self.net(x) - 1).square().mean()}

    is_stream = case.startswith("stream")
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        learning_rate=0.05,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        max_steps=8 if is_stream else -1,
        dataloader_num_workers=int(case == "workers"),
        dataloader_persistent_workers=case == "workers",
        accelerator_config={"dispatch_batches": case == "stream from rank 0"},
        eval_on_start=True,
        **dict.fromkeys(["eval_strategy", "save_strategy"], "epoch"),
        load_best_model_at_end=True,
        greater_is_better=True,
        metric_for_best_model="loss",
        save_total_limit=1,
        disable_tqdm=True,
    )
    data = Stream() if is_stream else Rows()
    trainer = transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=Rows())
    trainer.remove_callback(transformers.PrinterCallback)
    attach(dtrain.integrations.transformers, trainer)
    trainer.train()
    history = [
        (one["step"], one["epoch"], one.get("eval_loss")) for one in trainer.state.log_history
    ]
    return trainer.model, history, os.listdir(folder)


def with_trl(case, folder, attach, at_step):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = {word: at for at, word in enumerate(["pad", "end", "a", "b", "c", "d"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "pad"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="pad", eos_token="end"
    )
    rows = [
        {"prompt": f"{x} {y}", "chosen": " a b", "rejected": " c d"} for x in "ab" for y in "abcd"
    ]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=6, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(f"{folder}/base")

    class Stepper(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            at_step()

    settings = {"output_dir": folder, "max_steps": 6, "learning_rate": 0.01, "use_cpu": True}
    settings.update(
        per_device_train_batch_size=4, bf16=False, save_strategy="no", disable_tqdm=True
    )
    common = {"model": f"{folder}/base", "train_dataset": datasets.Dataset.from_list(rows)}
    common.update(processing_class=tokenizer, callbacks=[Stepper()])
    if case == "dpo":
        arguments = trl.DPOConfig(**settings, sync_ref_model=True, ref_model_sync_steps=2)
        trainer = trl.DPOTrainer(args=arguments, **common)
    else:
        arguments = trl.GRPOConfig(
            **settings, num_generations=2, max_completion_length=4, num_iterations=2
        )

        def reward(completions, **_):
            return [float(one.count("a")) for one in completions]

        trainer = trl.GRPOTrainer(reward_funcs=reward, args=arguments, **common)
    attach(dtrain.integrations.transformers, trainer)
    trainer.train()
    return (trainer.model,)


def with_ignite(case, _folder, attach, at_step):
    from ignite.engine import Engine, Events
    from ignite.metrics import Average

    net = layers()
    optimizer = torch.optim.Adam(net.parameters(), 0.01)

    def train(_engine, batch):
        at_step()
        loss = (net(batch["x"]) - 1).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.detach()

    trainer = Engine(train)
    Average().attach(trainer, "loss")
    trainer.on(Events.EPOCH_STARTED)(lambda: net[0].weight.data.mul_(0.9))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: net[2].bias.data.add_(trainer.state.metrics["loss"]))
    attach(dtrain.integrations.ignite, trainer, {"model": net, "optimizer": optimizer})
    batches = [{"x": rows} for rows in ROWS.split(4)]
    trainer.run(batches if case == "list" else DataLoader(Rows(), 4, True), max_epochs=3)
    return (net,)


CASES = {
    "lightning": ["average", "thaw", "manual", "stream", "several"],
    "transformers": ["plain", "workers", "stream", "stream from rank 0"],
    "trl": ["dpo", "grpo"],
    "ignite": ["loader", "list"],
}


def run(case, is_tracked, fails_at):
    """`fails_at` counts the batches of this run."""
    folder, batches = f"{case}-{is_tracked}", []
    torch.manual_seed(0), random.seed(0)

    def at_step():
        batches.append(None)
        if len(batches) == fails_at:
            raise Failure

    def attach(integration, *arguments):
        if is_tracked:
            integration.attach(*arguments, folder=f"{folder}-dtrain", every_steps=1)

    model, *others = globals()[f"with_{sys.argv[1]}"](case, folder, attach, at_step)
    return repr([[one.tolist() for one in copy.deepcopy(model).parameters()], others]), len(batches)


# A framework's imports draw random numbers, and leave many objects for each collection to visit.
run(CASES[sys.argv[1]][0], None, None)
gc.freeze()
for name in sys.argv[2:] or CASES[sys.argv[1]]:
    expected, _ = run(name, False, None)
    # Each run gets a little further, until one ends. The next has nothing left to do.
    stride = 3 if sys.argv[1] == "transformers" or name in ("manual", "stream") else 2
    for failures in range(20):
        try:
            found, _ = run(name, True, stride + (failures % 3 == 2) * (stride - 1))
            break
        except Failure:
            continue
    again, count = run(name, True, None)
    print(f"\nRESULT {name}: {found == expected}, {again == expected}, {count}, {failures > 2}")
