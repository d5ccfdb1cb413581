"""One small training, with the mistake or in the sound way that its argument names.

Each is a function that changes the Training before it runs. The mistakes restate those that users
of PyTorch, Accelerate, Lightning, icefall and other projects have reported in public.
"""

import contextlib
import copy
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def say(*words):
    """torchrun would mix the parts of two ranks' lines."""
    sys.stdout.write(" ".join(map(str, words)) + "\n")


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.data = [*zip(torch.randn(128, 8), torch.randn(128, 8))]
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
        self.sampler = DistributedSampler(self.data, SIZE, RANK)
        self.loader = DataLoader(self.data, 8, sampler=self.sampler)
        self.epochs, self.step, self.has_group = 3, 0, True
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def wrap(self):
        return DistributedDataParallel(self.net)

    def parameters(self):
        return self.model.parameters()

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def begin_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def loss(self, x, y):
        return (self.model(x) - y).square().mean()

    def around_passes(self):
        return contextlib.nullcontext()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def train_step(self, x, y):
        with self.around_passes():
            self.scaler.scale(self.loss(x, y)).backward()
        self.before_update()
        self.update()

    def prepared(self): ...
    def before_update(self): ...
    def after_step(self): ...
    def after_epoch(self): ...

    def run(self):
        if self.has_group:
            dist.init_process_group("gloo")
        self.model = self.wrap()
        self.optimizer = self.make_optimizer()
        self.prepared()
        for epoch in range(self.epochs):
            self.begin_epoch(epoch)
            for x, y in self.loader:
                self.step += 1
                self.train_step(x, y)
                self.after_step()
            self.after_epoch()
        say("weights", RANK, [float(one.detach().sum()) for one in self.net.parameters()][:4])


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])


def sharded(net, mesh=None):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(net, mesh=mesh or mesh_of(SIZE))


def tensor_parallel(net, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(net, mesh, plan)


def average(tensors):
    for one in tensors:
        dist.all_reduce(one)
        one.div_(SIZE)


def until_found(t, action):
    """Goes on until the test has seen what it waits for."""
    t.epochs = 10**6

    def after_step():
        action()
        enough = torch.tensor(float(Path("enough").exists()))
        dist.all_reduce(enough)
        if enough:
            dist.destroy_process_group()
            sys.exit()

    t.after_step = after_step


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


# The mistakes.


def forward_of_the_module(t):
    t.loss = lambda x, y: (t.model.module(x) - y).square().mean()


def wrapper_thrown_away(t):
    def wrap():
        t.wrapper = DistributedDataParallel(t.net)
        return t.wrapper.module

    t.wrap = wrap


def loaded_on_rank_0(t):
    halved = {name: one / 2 for name, one in t.net.state_dict().items()}
    t.prepared = lambda: RANK == 0 and t.net.load_state_dict(halved)


def scheduler_on_rank_0(t):
    def after_epoch():
        t.optimizer.param_groups[0]["lr"] *= 0.5 if RANK == 0 else 1

    t.after_epoch = after_epoch


def unfrozen_later(t):
    t.net[0].requires_grad_(False)
    t.after_step = lambda: t.net[0].requires_grad_(t.step >= 3)


def always_no_sync(t):
    t.around_passes = lambda: DistributedDataParallel.no_sync(t.model)


def update_skipped_on_one_rank(t):
    t.before_update = lambda: RANK == 1 and t.step == 5 and t.optimizer.zero_grad()


def weights_written_by_hand(t):
    t.after_step = lambda: t.net[2].bias.data.add_(RANK * 1e-3)


def flipped_bit(t):
    def after_step():
        if RANK == 1 and t.step == 5:
            t.net[0].weight.data.view(torch.int32)[3, 3] ^= 1

    t.after_step = after_step


def replicated_dtensor_drifts(t):
    t.loader = DataLoader(t.data, 8)
    t.wrap = lambda: tensor_parallel(t.net, mesh_of(SIZE))
    t.before_update = lambda: t.net[2].bias.grad.to_local().add_(RANK)


def no_sampler(t):
    t.loader = DataLoader(t.data, 8, shuffle=True)


def no_sampler_under_fsdp2(t):
    no_sampler(t)
    t.wrap = lambda: sharded(t.net)


def stream_not_sharded(t):
    t.loader = DataLoader(Stream(t.data), 8)


def random_batches_from_one_seed(t):
    t.loss = lambda x, y: t.model(torch.randn(8, 8)).square().mean()


def no_set_epoch(t):
    t.begin_epoch = lambda epoch: None


def set_epoch_misses_the_batch_sampler(t):
    inner = DistributedSampler(t.data, SIZE, RANK)
    batches = BatchSampler(inner, 8, drop_last=False)
    t.loader = DataLoader(t.data, batch_sampler=batches, num_workers=1, persistent_workers=True)


def seeded_in_each_epoch(t):
    t.loader = DataLoader(t.data[RANK::SIZE], 8, shuffle=True)
    t.begin_epoch = lambda epoch: torch.manual_seed(1)


def optimizer_of_a_copy(t):
    t.parameters = copy.deepcopy(t.net).parameters


def optimizer_before_sharding(t):
    earlier = [*t.net.parameters()]
    t.wrap, t.parameters = lambda: sharded(t.net), lambda: earlier


def zero_grad_before_step(t):
    t.before_update = t.net.zero_grad


def head_replaced_after_optimizer(t):
    earlier = [*t.net.parameters()]
    t.net[2], t.parameters = nn.Linear(16, 8), lambda: earlier


def scaler_skips_all(t):
    t.scaler, t.epochs = torch.amp.GradScaler("cpu"), 5
    t.loss = lambda x, y: t.model(x).sum() * (float("inf") if t.step > 7 else 1)


def weights_become_nan(t):
    t.loss = lambda x, y: t.model(x.log() if t.step > 18 and RANK else x).square().mean()


def no_process_group(t):
    t.has_group, t.wrap = False, lambda: t.net


def slow_loader(t):
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)

    t.loader = DataLoader(Slow(t.data), 8, sampler=t.sampler)
    until_found(t, lambda: None)


def graphs_kept(t):
    kept = []
    until_found(t, lambda: (kept.append(torch.ones(250_000)), time.sleep(0.05)))


def checkpoints_never_pruned(t):
    def save():
        time.sleep(0.05)
        if RANK == 0:
            Path(os.environ["DTRAIN_RUN_DIR"], f"{t.step}.pt").write_bytes(bytes(2_000_000))

    until_found(t, save)


def head_outside_ddp(t):
    head = nn.Linear(8, 8)
    t.parameters = lambda: [*t.model.parameters(), *head.parameters()]
    t.loss = lambda x, y: (head(t.model(x)) - y).square().mean()


# The sound ways.


def plain(t): ...


def accumulation(t):
    t.around_passes = lambda: t.model.no_sync() if t.step % 2 else contextlib.nullcontext()
    update = t.update
    t.update = lambda: t.step % 2 or update()


def own_local_sgd(t):
    always_no_sync(t)
    t.after_step = lambda: t.step % 20 or average(one.data for one in t.net.parameters())


def post_local_sgd(t):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    inner = t.make_optimizer
    t.make_optimizer = lambda: PostLocalSGDOptimizer(inner(), PeriodicModelAverager(5, 3))

    def prepared():
        state = hooks.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=3)
        t.model.register_comm_hook(state, hooks.post_localSGD_hook)

    t.prepared = prepared


def compressed_gradients(t):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    t.prepared = lambda: t.model.register_comm_hook(None, fp16_compress_hook)


def zero(t):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    t.make_optimizer = lambda: ZeroRedundancyOptimizer(t.parameters(), torch.optim.AdamW)


def fsdp2(t):
    t.wrap = lambda: sharded(t.net)


def hybrid_shards(t):
    t.wrap = lambda: sharded(t.net, mesh_of(2, SIZE // 2))


def tensor_parallelism(t):
    t.loader = DataLoader(t.data, 8, shuffle=True)
    t.wrap = lambda: tensor_parallel(t.net, mesh_of(SIZE))


def fsdp2_over_tensor_parallelism(t):
    t.sampler = DistributedSampler(t.data, 2, RANK // 2)
    t.loader = DataLoader(t.data, 8, sampler=t.sampler)
    t.wrap = lambda: sharded(tensor_parallel(t.net, (mesh := mesh_of(2, 2))["tp"]), mesh["dp"])


def pipeline(t):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    t.loader, t.wrap = DataLoader(t.data, 8), lambda: t.net[2] if RANK else t.net[:2]

    def prepared():
        stage = PipelineStage(t.model, RANK, 2, torch.device("cpu"))
        t.schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)

    def train_step(x, y):
        t.schedule.step(target=y) if RANK else t.schedule.step(x)
        t.update()

    t.prepared, t.train_step = prepared, train_step


def experts(t):
    t.net._ddp_params_and_buffers_to_ignore = ["2.weight", "2.bias"]


def gan(t):
    def prepared():
        t.critic = DistributedDataParallel(nn.Linear(8, 1))
        t.second = torch.optim.Adam(t.critic.parameters())

    def train_step(x, y):
        # The noise is the same on all ranks, and the critic joins in late.
        fake = t.model(torch.randn(8, 8))
        if t.step > 10:
            (t.critic(torch.cat([x, fake.detach()])) * torch.arange(16.0)).mean().backward()
        t.second.step()
        t.second.zero_grad()
        (fake - x).square().mean().backward()
        t.update()

    t.prepared, t.train_step = prepared, train_step
    torch.manual_seed(RANK)


def ensemble(t):
    t.loader, t.wrap = DataLoader(t.data, 8), lambda: t.net
    nn.init.normal_(t.net[0].weight, RANK)


def own_all_reduce(t):
    t.wrap = lambda: t.net
    t.before_update = lambda: average(one.grad for one in t.net.parameters())


def evaluation(t):
    held_out = t.data[:64]
    loader = DataLoader(held_out, 8, sampler=DistributedSampler(held_out, SIZE, RANK))

    @torch.no_grad()
    def evaluate():
        for x, _ in [*loader, *DataLoader(held_out, 8)]:
            t.model(x)

    t.after_step = lambda: t.step % 2 or evaluate()


def best_weights_on_rank_0_at_the_end(t):
    t.after_epoch = lambda: t.step == 24 and RANK == 0 and nn.init.ones_(t.net[0].weight)


def batch_divided_by_hand(t):
    no_sampler(t)
    t.loss = lambda x, y: (t.model(x[RANK::SIZE]) - y[RANK::SIZE]).square().mean()


def one_batch_as_a_benchmark(t):
    t.loss = lambda x, y: t.model(torch.ones(8, 8)).square().mean()


def order_fixed_on_purpose(t):
    t.loader = DataLoader(t.data, 8, sampler=DistributedSampler(t.data, SIZE, RANK, shuffle=False))


def batch_norm_and_dropout(t):
    t.net.insert(1, nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2)))
    torch.manual_seed(RANK)


def frozen_and_unused(t):
    t.net[0].requires_grad_(False)
    t.net.spare = nn.Parameter(torch.full([3], -torch.inf))
    t.wrap = lambda: DistributedDataParallel(t.net, find_unused_parameters=True)


def scaler_that_starts_too_high(t):
    t.scaler, t.epochs = torch.amp.GradScaler("cpu"), 6
    t.loss = lambda x, y: t.model(x).square().mean() * (float("inf") if 7 < t.step < 37 else 1)


def closure(t):
    def train_step(x, y):
        t.optimizer.zero_grad()
        t.optimizer.step(lambda: t.loss(x, y).backward())

    t.train_step = train_step


def optimizer_without_gradients(t):
    class Search(torch.optim.Optimizer):
        def step(self):
            for one in self.param_groups[0]["params"]:
                one.data.add_(torch.randn_like(one), alpha=1e-3)

    t.make_optimizer, t.train_step = lambda: Search(t.parameters(), {}), lambda *_: t.update()


def uneven_inputs(t):
    t.loader, t.epochs = DataLoader(t.data[RANK :: 1 + RANK], 8), 1

    joining = contextlib.ExitStack()
    t.prepared, t.after_epoch = lambda: joining.enter_context(t.model.join()), joining.close


def ddp_in_pairs(t):
    t.sampler = DistributedSampler(t.data, 2, RANK % 2)
    t.loader = DataLoader(t.data, 8, sampler=t.sampler)
    nn.init.normal_(t.net[0].weight, RANK // 2)
    t.wrap = lambda: DistributedDataParallel(t.net, process_group=dist.new_subgroups(2)[0])


def averaged_weights(t):
    t.prepared = lambda: setattr(t, "mean", torch.optim.swa_utils.AveragedModel(t.net))
    t.after_step = lambda: RANK == 0 and t.mean.update_parameters(t.net)


def compiled(t):
    def after_epoch():
        counts = torch._dynamo.utils.counters
        say("graphs", RANK, counts["stats"]["unique_graphs"], counts["stats"]["calls_captured"])
        say("breaks", sum(counts["graph_break"].values()))

    t.wrap = lambda: DistributedDataParallel(torch.compile(t.net, backend="aot_eager"))
    t.update, t.after_epoch = torch.compile(t.update, backend="eager"), after_epoch


def compiled_around_ddp(t):
    compiled(t)
    t.wrap = lambda: torch.compile(DistributedDataParallel(t.net), backend="aot_eager")


def checkpointer(t):
    import dtrain

    def prepared():
        state = {"model": t.model, "optimizer": t.optimizer, "data": t.loader}
        t.checkpoints = dtrain.Checkpointer(state)
        t.checkpoints.restore()

    t.prepared, t.after_step = prepared, lambda: t.checkpoints.after_step(t.step)


def with_accelerate(t):
    from accelerate import Accelerator

    def wrap():
        t.accelerator = Accelerator(cpu=True)
        t.loader = t.accelerator.prepare(DataLoader(t.data, 8, shuffle=True))
        return t.accelerator.prepare(t.net)

    t.wrap, t.has_group = wrap, False


def with_deepspeed(t):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}

    def wrap():
        deepspeed.init_distributed("gloo")
        optimizer = torch.optim.AdamW(t.net.parameters())
        return deepspeed.initialize(model=t.net, optimizer=optimizer, config=config)[0]

    t.wrap, t.has_group = wrap, False
    t.train_step = lambda x, y: (t.model.backward(t.loss(x, y)), t.model.step())


training = Training()
globals()[sys.argv[1]](training)
training.run()
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
