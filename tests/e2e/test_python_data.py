"""ShardedSampler, and data loaders that go on as they would have without the package."""

import concurrent.futures
import itertools
import random
import shutil

import dtrain
import numpy as np
import pytest
import torch
from dtrain.data import samplers
from harness import ROOT
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from tracked import needing

pytestmark = [
    pytest.mark.usefixtures("in_own_folder"),
    pytest.mark.filterwarnings("ignore:This process:DeprecationWarning", "ignore:'set_vital'"),
]


def test_global_batches_are_the_same_on_any_number_of_ranks():
    dice = random.Random(1)
    for _ in range(200):
        ranks = dice.randint(1, 6)
        batch = dice.randint(ranks, 12)
        samples, evaluation = dice.randint(batch, 60), dice.random() < 0.5

        def two_epochs(rank, size, shape=(samples, batch), evaluation=evaluation):
            sampler = dtrain.ShardedSampler(
                *shape, evaluation=evaluation, rank=rank, world_size=size
            )
            epochs = [list(sampler), list(sampler)]
            assert len(epochs[0]) == len(sampler)
            return epochs

        shards = [two_epochs(rank, ranks) for rank in range(ranks)]
        for epoch, alone in enumerate(two_epochs(0, 1)):
            steps = list(zip(*(one[epoch] for one in shards), strict=True))
            assert all(max(map(len, step)) - 1 <= min(map(len, step)) > 0 for step in steps)
            joined = [sorted(itertools.chain(*step)) for step in steps]
            if evaluation:
                assert list(itertools.chain(*joined)) == list(range(samples))
            else:
                assert joined == [sorted(one) for one in alone]
                assert len({*itertools.chain(*joined)}) == samples // batch * batch


def test_the_order_is_that_of_a_distributed_sampler():
    theirs = DistributedSampler(range(24), 3, 1, seed=5)
    ours = dtrain.ShardedSampler(24, 6, seed=5, rank=1, world_size=3)
    for epoch in (0, 1, 7):
        theirs.set_epoch(epoch)
        if epoch == 7:
            ours.set_epoch(7)
        assert list(itertools.chain(*ours)) == list(theirs)
    with pytest.raises(ValueError, match="must be at least 3, not 2"):
        dtrain.ShardedSampler(24, 2, rank=1, world_size=3)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(()).item() + random.random() + np.random.rand()


class Stream(IterableDataset):
    def __iter__(self):
        return (random.random() for _ in range(7))


class Resumable(IterableDataset):
    """It keeps its place in a way that only its own state shows."""

    def __init__(self):
        self.kept = {"at": 0, "round": 0}

    def __iter__(self):
        while self.kept["at"] < 5:
            self.kept["at"] += 1
            yield self.kept["at"] + 10 * self.kept["round"] + random.random()
        self.kept.update(at=0, round=self.kept["round"] + 1)

    def state_dict(self):
        return dict(self.kept)

    def load_state_dict(self, state):
        self.kept.update(state)


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def seeded():
    return torch.Generator().manual_seed(3)


WORKERS = {"num_workers": 2}
KEPT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own-generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=seeded(), **WORKERS),
    "persistent": lambda: DataLoader(Noisy(), 5, shuffle=True, generator=seeded(), **KEPT),
    "unbatched": lambda: DataLoader(Noisy(), None, sampler=WeightedRandomSampler([1, 2, 3], 3)),
    "sharded": lambda: DataLoader(Noisy(), batch_sampler=dtrain.ShardedSampler(12, 4), **WORKERS),
    "stream": lambda: DataLoader(Stream(), 3),
    "streams": lambda: DataLoader(Stream(), 4, **WORKERS),
    "sampler-alone": lambda: dtrain.ShardedSampler(12, 4),
    "stateful-stream": lambda: stateful(Resumable(), 2),
    "stateful-streams": lambda: stateful(Resumable(), 2, **WORKERS),
    "stateful-kept-streams": lambda: stateful(Resumable(), 3, **KEPT),
    "stateful": lambda: stateful(Noisy(), 4, shuffle=True),
    "stateful-workers": lambda: stateful(Noisy(), 4, shuffle=True, **WORKERS),
    "stateful-sharded": lambda: stateful(
        Noisy(), batch_sampler=dtrain.ShardedSampler(12, 4), **KEPT
    ),
}


def train(make_loader, folder, steps, is_early):
    """Returns each step's batch, and a number that the step draws."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    loader = make_loader()
    sampler = getattr(loader, "batch_sampler", None)
    checkpoints = folder and dtrain.Checkpointer({"data": loader, "sampler": sampler}, folder)
    batches = iter(loader if is_early else [])
    seen = []
    for _ in checkpoints.steps(steps) if folder else range(steps):
        while (batch := next(batches, None)) is None:
            batches = iter(loader)
        seen.append((torch.as_tensor(batch).tolist(), torch.rand(()).item(), random.random()))
    return seen


@pytest.mark.parametrize("is_early", [False, True], ids=["lazy", "iterator-before-restore"])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=needing("torchdata") if "stateful" in kind else [])
        for kind in LOADERS
    ],
)
def test_a_loader_that_is_restarted_after_any_step_gives_the_same(kind, is_early, capfd):
    unbroken = train(LOADERS[kind], None, 9, is_early)
    pieces = [train(LOADERS[kind], "broken", steps, is_early) for steps in (1, 3, 4, 6, 9)]
    assert list(itertools.chain(*pieces)) == unbroken
    assert len({str(batch) for batch, *_ in unbroken}) > 6
    assert "warning:" not in capfd.readouterr().err


def by_epochs(make_loader, folder, steps, first_epoch):
    sampler = DistributedSampler(range(12), 1, 0)
    loader = make_loader(range(12), 4, sampler=sampler)
    checkpoints = dtrain.Checkpointer({"data": loader}, folder)
    step, seen = checkpoints.restore(), []
    for epoch in itertools.count(first_epoch(step)):
        sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(batch.tolist())
            checkpoints.after_step(step := step + 1)
            if step == steps:
                checkpoints.save()
                checkpoints.close()
                return seen


def test_a_loop_over_epochs_goes_on_and_a_wrong_epoch_is_noticed(capfd):
    pieces = [by_epochs(DataLoader, "broken", n, lambda step: step // 3) for n in (2, 3, 7, 10)]
    assert list(itertools.chain(*pieces)) == by_epochs(DataLoader, "whole", 10, lambda _: 0)
    assert "warning:" not in capfd.readouterr().err
    by_epochs(DataLoader, "broken", 11, lambda _: 0)
    assert "goes on in the epoch in which it was saved" in capfd.readouterr().err


def test_a_place_that_cannot_be_kept_is_said(capfd):
    class Unseeded(list):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    for steps in (1, 2):
        train(lambda: DataLoader(range(1000), 50, sampler=Unseeded(range(1000))), "a", steps, False)
    assert "does not give the batches that it gave before" in capfd.readouterr().err

    train(lambda: DataLoader(range(40), 4), "b", 5, False)
    assert train(lambda: DataLoader(range(40), 2), "b", 6, False)[0][0] == [20, 21]
    assert "goes on with the 20 samples that remain" in capfd.readouterr().err

    loader = DataLoader(range(40), 4)
    untracked = iter(loader)
    with pytest.raises(dtrain.CheckpointError, match="its iterator is older than the Checkpointer"):
        for _ in dtrain.Checkpointer({"data": loader}, "c").steps(1):
            next(untracked)

    sampler = dtrain.ShardedSampler(12, 4)
    dtrain.Checkpointer({"data": sampler})
    with pytest.raises(dtrain.CheckpointError, match="the DataLoader in place of its"):
        next(iter(DataLoader(range(12), batch_sampler=sampler)))


def test_batches_that_a_restart_would_lose_are_refused_at_the_first_step():
    def threaded(loader):
        pool = concurrent.futures.ThreadPoolExecutor(1)
        batches = iter(loader)
        return iter(lambda: pool.submit(next, batches).result(), None)

    def held(loader):
        return itertools.chain([next(batches := iter(loader)), next(batches)][1:], batches)

    for make, remedy in [
        (itertools.cycle, "use itertools.chain.from_iterable"),
        (threaded, "leave that to its num_workers"),
        (held, "before you take the first batch"),
    ]:
        loader = DataLoader(range(40))
        checkpoints = dtrain.Checkpointer({"data": loader}, make.__name__)
        batches = make(loader)
        with pytest.raises(dtrain.CheckpointError, match=remedy):
            for _ in checkpoints.steps(9):
                next(batches)
        assert checkpoints.step < 2
        checkpoints.close()


def test_a_look_at_a_batch_after_the_restore_costs_no_batch():
    def run(folder, count):
        torch.manual_seed(0)
        loader = DataLoader(Noisy(), 2, shuffle=True, generator=seeded(), **KEPT)
        steps = dtrain.Checkpointer({"data": loader}, folder).steps(count)
        next(iter(loader))
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return [next(batches).tolist() for _ in steps]

    assert run("a", 3) + run("a", 6) + run("a", 9) == run("b", 9)


@pytest.mark.parametrize("drop_last", [False, True])
def test_on_any_number_of_ranks_each_remaining_sample_comes_once(drop_last):
    dice = random.Random(2)
    for _ in range(200):
        samples, ranks, batch = dice.randint(20, 60), dice.randint(1, 5), dice.randint(1, 4)
        used = dice.randint(1, samples - ranks)
        order = list(DistributedSampler(range(samples), 1, 0))
        dealt = []
        for rank in range(ranks):
            sampler = DistributedSampler(range(samples), ranks, rank)
            loader = DataLoader(range(samples), batch, sampler=sampler, drop_last=drop_last)
            dealt.append(samplers.remaining_batches(samplers.chain_of(loader), used))
        assert len({len(one) for one in dealt}) == 1
        assert all(one for each in dealt for one in each)
        left = samples - used
        end = used + (left - left % (ranks * batch) if drop_last else left)
        assert sorted(one for each in dealt for part in each for one in part) == sorted(
            order[used:end]
        )


@pytest.mark.parametrize(
    "kind", ["persistent", pytest.param("stateful", marks=needing("torchdata"))]
)
def test_a_place_in_the_first_format_goes_on_in_the_same_order(kind):
    """The fixture is of the first four steps."""
    makers = {
        "persistent": lambda: DataLoader(range(12), 4, True, generator=seeded(), **KEPT),
        "stateful": lambda: stateful(range(12), 4, True),
    }
    shutil.copytree(ROOT / "tests" / "fixtures" / "loaders-python-v1" / kind, "old")
    assert train(makers[kind], "old", 9, False) == train(makers[kind], None, 9, False)[4:]
