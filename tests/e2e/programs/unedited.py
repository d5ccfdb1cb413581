"""Trainers that know nothing of dtrain. With KILL_AT, rank 1 dies once at that step."""

import os
import sys
from pathlib import Path

import torch

KIND, RANK = sys.argv[1], int(os.environ["RANK"])


def maybe_die(step):
    is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first and RANK == 1 and str(step) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), 9)


def with_transformers():
    import transformers

    class Killer(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            maybe_die(state.global_step)

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (96, 12))]
    if KIND == "lora":
        import peft

        model.save_pretrained("base")
        model.name_or_path = model.config.name_or_path = str(Path("base").resolve())
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["ln_f"])
        )
    arguments = transformers.TrainingArguments(
        "unused", use_cpu=True, ddp_backend="gloo", save_strategy="no", disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Killer()])
    trainer.train()
    trainer.save_model("theirs")
    sys.stdout.write(f"precision {trainer.accelerator.mixed_precision}\n")
    return model


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

        def training_step(self, batch, _):
            maybe_die(self.global_step)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0)
    model, loader = Model(), torch.utils.data.DataLoader(torch.randn(96, 4), 8, shuffle=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, **quiet).fit(model, loader)
    return model


result = with_lightning() if KIND == "lightning" else with_transformers()
sys.stdout.write(f"bits {[one.sum().item() for one in result.parameters()]}\n")
