"""Trains one kind of state with its real library, and writes what it ends with.

Usage: real_models.py KIND... For each kind it trains without the package and then with it. The
second time, the last rank is killed once, before the update of step 5.
"""

import functools
import os
import sys
from pathlib import Path

import dtrain
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def layers():
    return nn.Sequential(nn.Linear(128, 128), nn.Dropout(0.1), nn.Linear(128, 128))


def loss_of(model):
    return model(torch.randn(16, 128) + RANK).float().square().mean()


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def language_model(**options):
    import transformers

    if RANK == 0 and not Path("phi").exists():
        config = transformers.Phi3Config(
            vocab_size=64, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
            num_attention_heads=4, pad_token_id=0, eos_token_id=1,
        )  # fmt: skip
        with torch.random.fork_rng():
            transformers.Phi3ForCausalLM(config).save_pretrained("phi")
    dist.barrier()
    return transformers.AutoModelForCausalLM.from_pretrained("phi", **options).train()


def text_loss(model):
    tokens = torch.randint(64, (2, 8))
    return model(tokens, labels=tokens).loss


def lora(**options):
    import peft

    config = peft.LoraConfig(target_modules=["qkv_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(language_model(**options), config)
    return nn.parallel.DistributedDataParallel(model), torch.optim.AdamW, text_loss


def qlora():
    import transformers

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return lora(quantization_config=config, device_map={"": "cpu"})


def bnb_adam():
    import bitsandbytes

    return nn.parallel.DistributedDataParallel(layers()), bitsandbytes.optim.AdamW8bit, loss_of


def ao_adam(wrap=nn.parallel.DistributedDataParallel):
    from torchao.optim import AdamW8bit

    return wrap(layers()), AdamW8bit, loss_of


def ao_float8():
    from torchao import float8

    config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return float8.convert_to_float8_training(layers(), config=config), torch.optim.AdamW, loss_of


def ao_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = layers()
    quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
    return model, torch.optim.AdamW, loss_of


def tensor_parallel():
    from transformers.distributed import DistributedConfig

    plan = {
        "model.layers.*.mlp.gate_up_proj": "packed_colwise",
        "model.layers.*.mlp.down_proj": "rowwise",
    }
    model = language_model(distributed_config=DistributedConfig(tp_size=RANKS, tp_plan=plan))
    return model, functools.partial(torch.optim.AdamW, foreach=False), text_loss


def strided():
    from torch.distributed.tensor.placement_types import _StridedShard

    model, mesh = nn.ParameterDict(), init_device_mesh("cpu", (RANKS,))
    placements = {"rows": _StridedShard(0, split_factor=2), "even": Shard(1)}
    placements["columns"] = _StridedShard(1, split_factor=3)
    for name, placement in placements.items():
        model[name] = nn.Parameter(distribute_tensor(torch.randn(12, 18), mesh, [placement]))
    return model, torch.optim.Adam, lambda _: sum(p.to_local().sin().sum() for p in model.values())


class LocalMomentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            moment = self.state[one].setdefault("moment", torch.zeros_like(one.to_local()))
            one.to_local().sub_(moment.mul_(0.9).add_(one.grad.to_local()), alpha=0.01)


def with_pytorch(make):
    model, make_optimizer, loss = make()
    optimizer = make_optimizer([one for one in model.parameters() if one.requires_grad], lr=0.01)

    def update():
        optimizer.step()
        optimizer.zero_grad()

    def weights():
        return {k.removeprefix("module."): v for k, v in model.state_dict().items()}

    state = {"model": model, "optimizer": optimizer}
    return state, lambda: loss(model).backward(), update, weights


def with_deepspeed(stage, **more):
    import deepspeed

    # That spares it a compiler, and leaves the collectives to Gloo.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = layers()
    model[0].bias.requires_grad_(False)
    groups = [{"params": [model[0].weight]}, {"params": model[2].parameters()}]
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": 2,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10000},
        **more,
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    dtype = model[0].weight.dtype

    def weights():
        with deepspeed.zero.GatheredParameters([*model.parameters()]):
            return {key: value.clone() for key, value in model.state_dict().items()}

    def backward():
        engine.backward(loss_of(lambda rows: engine(rows.to(dtype))))

    return {"model": engine}, backward, engine.step, weights


KINDS = {
    **{
        one.__name__: functools.partial(with_pytorch, one)
        for one in (lora, qlora, bnb_adam, ao_adam, ao_float8, ao_int8, tensor_parallel, strided)
    },
    "ao_adam_sharded": lambda: with_pytorch(lambda: ao_adam(sharded)),
    "local_state": lambda: with_pytorch(lambda: (sharded(layers()), LocalMomentum, loss_of)),
    **{f"zero{stage}": functools.partial(with_deepspeed, stage) for stage in range(4)},
    "zero2_bf16": lambda: with_deepspeed(2, bf16={"enabled": True}),
}


def plain(tensor):
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    tensor = getattr(tensor, "_tensor", tensor)
    return tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor


def train(kind, is_tracked):
    torch.manual_seed(0)
    state, backward, update, weights = KINDS[kind]()
    steps = dtrain.Checkpointer(state, kind, every_steps=2).steps(8) if is_tracked else range(1, 9)
    for step in steps:
        backward()
        if is_tracked and step == 5 and RANK == RANKS - 1 and not Path(f"{kind}.died").exists():
            Path(f"{kind}.died").touch()
            os.kill(os.getpid(), 9)
        update()
    return {key: plain(value) for key, value in weights().items()}


dist.init_process_group("gloo")
for name in sys.argv[1:]:
    for mode in ("plain", "tracked"):
        if not Path(f"{name}.{mode}.pt").exists():
            found = train(name, mode == "tracked")
            if RANK == 0:
                torch.save(found, f"{name}.{mode}.pt")
            dist.barrier()
dist.destroy_process_group()
