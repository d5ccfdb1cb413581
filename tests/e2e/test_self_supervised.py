"""DINO and SwAV, beside their formulas in plain PyTorch and on real data."""

import pytest
import torch
from checkpoints import checkpoint_of, read_checkpoint
from harness import FASHION, ROOT
from reference import SGD, batches, largest_difference, make_model, weights
from torch import nn
from torch.nn.functional import cross_entropy, gelu, normalize

# An input of a ReLU that is within rounding of zero passes its gradient on one processor and not on
# another. With this seed there is none, which the test checks.
SEED = 8


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = make_model("mlp", side=12, classes=1)[:-1]
        self.head = nn.Module()
        self.head.fc1, self.head.bn1 = nn.Linear(256, 256, bias=False), nn.BatchNorm1d(256)
        self.head.fc2, self.head.prototypes = nn.Linear(256, 64), nn.Parameter(torch.ones(256, 64))

    def forward(self, views):
        x = self.head.fc2(gelu(self.head.bn1(self.head.fc1(self.backbone(views)))))
        return (normalize(x) @ normalize(self.head.prototypes).T).chunk(2)


def sinkhorn(scores, epsilon):
    plan = (scores.double() / epsilon).exp().T
    for _ in range(3):
        plan = plan / plan.sum(1, keepdim=True) / plan.shape[0]
        plan = plan / plan.sum(0, keepdim=True) / plan.shape[1]
    return (plan * plan.shape[1]).T.float()


@pytest.mark.parametrize(("method", "buffers"), [("dino", "own"), ("swav", "copy")])
def test_self_distillation_follows_the_papers(launch, config, data, method, buffers):
    # A crop of the whole image leaves both views as they are, which Python can then follow.
    arguments = [
        config,
        f"seed={SEED}",
        f"loss.name={method}",
        "data={augment: pad_crop, pad: 0}",
        "ddp.sync_batchnorm=true",
    ]
    arguments += [f"teacher={{momentum: 0.5, buffers: {buffers}}}"]
    still = launch(1, *arguments, "train.max_steps=1", "optimizer.lr=0").finish()
    start = read_checkpoint(checkpoint_of(still, 1), "teacher")
    student, teacher = Projected(), Projected().requires_grad_(False).train(buffers == "own")
    for network in (student, teacher):
        network.load_state_dict({k: start[k] for k, _ in network.named_parameters()}, strict=False)
    nearest_to_zero = []
    for layer in (student.backbone.fc1, student.backbone.fc2):
        layer.register_forward_hook(lambda _, __, y: nearest_to_zero.append(y.abs().min().item()))
    optimizer, center = SGD(student.parameters()), 0
    for images, _ in batches(data, 3, seed=SEED):
        views = torch.cat([images, images])
        scores = teacher(views)
        if method == "dino":
            targets = [((one - center) / 0.04).softmax(1) for one in scores]
            center = 0.9 * center + 0.1 * torch.cat(scores).mean(0)
        else:
            targets = [sinkhorn(one, 0.04) for one in scores]
        optimizer.zero_grad()
        (
            sum(cross_entropy(s / 0.1, t) for s, t in zip(student(views), targets[::-1])) / 2
        ).backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.lerp_(fast.detach(), 0.5)
        for slow, fast in zip(teacher.buffers(), student.buffers() if buffers == "copy" else []):
            slow.copy_(fast)

    assert min(nearest_to_zero) > 5e-7
    job = launch(3, *arguments, "train.max_steps=3").finish()
    ours = read_checkpoint(checkpoint_of(job, 3), "teacher")
    assert largest_difference(ours, teacher.state_dict()) < 2e-5
    assert largest_difference(weights(job), student.backbone.state_dict()) < 2e-5
    assert largest_difference(weights(job), weights(still)) > 2e-3


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs scripts/get-data fashion-mnist")
@pytest.mark.parametrize("method", ["dino", "swav"])
def test_features_learned_without_labels_beat_untrained_ones(launch, method):
    job = launch(2, ROOT / "configs" / f"{method}.yaml", "train.epochs=1").finish(timeout=280)
    untrained, trained = job.metrics("test")
    assert (untrained["step"], trained["samples"]) == (0, 10_000)
    assert trained["accuracy"] > untrained["accuracy"]
