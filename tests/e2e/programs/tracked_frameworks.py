"""The same training in a framework's loop. The kind is transformers, lightning or ignite."""

import importlib
import os

import dtrain
import torch
from tracked_parts import (
    OWN,
    RANK,
    RANKS,
    Samples,
    keep_result,
    make_loader,
    make_model,
    make_test_loader,
    maybe_die,
    options,
    shard,
)

# This names a checkpoint of the framework's own to resume from.
RESUMED = os.environ.get("OWN_CHECKPOINT")
net = make_model()


def attach(framework, *arguments, **more):
    if not options.untracked:
        framework.attach(*arguments, every_steps=options.every_steps, **more)


def with_transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Reaper(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            maybe_die(state.global_step + 1)

    arguments = TrainingArguments(
        OWN or "unused",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=options.steps,
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        dataloader_num_workers=options.workers,
        dataloader_persistent_workers=options.persistent,
        lr_scheduler_type="inverse_sqrt",
        warmup_steps=4,
        learning_rate=1e-3,
        logging_steps=3,
        eval_strategy="steps",
        eval_steps=5,
        save_strategy="steps" if OWN else "no",
        save_steps=8,
        report_to=[],
        disable_tqdm=True,
    )
    data = {"train_dataset": Samples(), "eval_dataset": make_test_loader().dataset}
    trainer = Trainer(net, arguments, **data, callbacks=[Reaper()])
    attach(dtrain.integrations.transformers, trainer)
    trainer.train(RESUMED)


def with_lightning():
    lightning = importlib.import_module(
        "pytorch_lightning" if options.old_name else "lightning.pytorch"
    )

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def configure_model(self):
            if options.sharded:
                shard(net)

        def training_step(self, batch):
            maybe_die(self.global_step + 1)
            loss = net(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", net(**batch)["loss"], sync_dist=True, batch_size=1)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
            every_step = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 9)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, threshold=0.1
            )
            return [optimizer], [
                {"scheduler": every_step, "interval": "step"},
                {"scheduler": plateau, "monitor": "val_loss"},
            ]

    saver = lightning.callbacks.ModelCheckpoint(OWN, "{step}", save_top_k=-1, every_n_train_steps=8)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=lightning.strategies.ModelParallelStrategy(RANKS, 1) if options.sharded else "ddp",
        max_steps=options.steps,
        accumulate_grad_batches=2,
        val_check_interval=5,
        log_every_n_steps=1,
        logger=False,
        enable_checkpointing=bool(OWN),
        callbacks=[saver] if OWN else [],
        enable_model_summary=False,
    )
    attach(dtrain.integrations.lightning, trainer)
    sampler = torch.utils.data.DistributedSampler(Samples(), RANKS, RANK)
    loader = make_loader(
        batch_size=6, **{"sampler": sampler} if options.stateful else {"shuffle": True}
    )
    trainer.fit(Task(), loader, make_test_loader(is_kept=True), ckpt_path=RESUMED)


def with_ignite():
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint, DiskSaver
    from ignite.metrics import Average

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    def train(engine, batch):
        maybe_die(engine.state.iteration)
        loss = model.train()(**batch)["loss"]
        loss.backward()
        if engine.state.iteration % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    trainer = Engine(train)
    evaluator = Engine(torch.no_grad()(lambda _, batch: model.eval()(**batch)["loss"]))
    Average().attach(evaluator, "loss")
    sampler = torch.utils.data.DistributedSampler(Samples())
    loader = make_loader(batch_size=6, sampler=sampler)
    trainer.on(Events.EPOCH_STARTED)(lambda: sampler.set_epoch(trainer.state.epoch))
    trainer.on(Events.EPOCH_STARTED)(lambda _: scheduler.step())
    trainer.on(Events.ITERATION_COMPLETED(every=5))(lambda: evaluator.run(make_test_loader()))
    trainer.on(Events.ITERATION_COMPLETED(once=options.steps))(trainer.terminate)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "trainer": trainer}
    if OWN:
        saver = Checkpoint(state, DiskSaver(OWN, require_empty=False), n_saved=None)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=8), saver)
    if RESUMED:
        Checkpoint.load_objects(state, RESUMED)
    attach(dtrain.integrations.ignite, trainer, state, evaluator=evaluator)
    trainer.run(loader, max_epochs=options.steps)


globals()[f"with_{options.kind}"]()
keep_result(net)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
