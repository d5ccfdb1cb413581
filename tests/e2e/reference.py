"""dtrain's models and data format, written again in plain PyTorch."""

import functools
import gzip
import struct
from collections import OrderedDict

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

torch.set_num_threads(1)

# The optimizer of the `config` fixture.
SGD = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=1e-3)

IDX_NAMES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


class BasicBlock(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shortcut * (before != after))

    def forward(self, x):
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (branch + self.downsample(x)).relu()


def make_resnet18(channels, classes):
    layers = OrderedDict(
        conv1=nn.Conv2d(channels, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for n, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"layer{n}"] = nn.Sequential(BasicBlock(before, after), BasicBlock(after, after))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    return nn.Sequential(layers)


class Vit(nn.Module):
    def __init__(self, side, classes, patch=4, width=64, depth=4, heads=4):
        super().__init__()
        self.heads = heads
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + (side // patch) ** 2, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(1, width, patch, patch)})
        self.blocks = nn.ModuleList(self.make_block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-6)
        self.head = nn.Linear(width, classes)

    @staticmethod
    def make_block(width):
        block = nn.Module()
        block.norm1, block.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        block.attn, block.mlp = nn.Module(), nn.Module()
        block.attn.qkv, block.attn.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        block.mlp.fc1, block.mlp.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        return block

    def forward(self, images):
        patches = self.patch_embed.proj(images).flatten(2).mT
        x = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1) + self.pos_embed
        for block in self.blocks:
            parts = block.attn.qkv(block.norm1(x)).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
            x = x + block.attn.proj(mixed.transpose(1, 2).flatten(2))
            x = x + block.mlp.fc2(functional.gelu(block.mlp.fc1(block.norm2(x))))
        return self.head(self.norm(x[:, 0]))


class Gpt(nn.Module):
    """GPT-2 as nanoGPT writes it. Hugging Face's files hold the linear weights transposed."""

    def __init__(self, vocabulary, positions, width, depth, heads):
        super().__init__()
        self.heads = heads
        self.transformer = body = nn.Module()
        body.wte, body.wpe = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        body.h = nn.ModuleList(self.make_block(width) for _ in range(depth))
        body.ln_f = nn.LayerNorm(width)
        for table in (body.wte, body.wpe):
            nn.init.normal_(table.weight, std=0.02)

    @staticmethod
    def make_block(width):
        block = nn.Module()
        block.ln_1, block.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        block.attn, block.mlp = nn.Module(), nn.Module()
        block.attn.c_attn, block.attn.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        block.mlp.c_fc, block.mlp.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        return block

    @staticmethod
    def transposed(state):
        return {k: v.t().contiguous() if ".c_" in k else v for k, v in state.items()}

    def forward(self, tokens):
        body = self.transformer
        x = body.wte(tokens) + body.wpe.weight[: tokens.shape[1]]
        for block in body.h:
            parts = block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
            wide = functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
            x = x + block.mlp.c_proj(wide)
        return functional.linear(body.ln_f(x), body.wte.weight)


def make_model(name, side, classes):
    if name == "resnet18":
        return make_resnet18(1, classes)
    if name == "vit":
        return Vit(side, classes)
    layers = OrderedDict()
    features, hidden = side * side, [512, 256]
    if name == "convnet":
        for n, (before, after) in enumerate([(1, 16), (16, 32)], start=1):
            layers[f"conv{n}"] = nn.Conv2d(before, after, 3, padding=1, bias=False)
            layers[f"bn{n}"] = nn.BatchNorm2d(after)
            layers[f"pool{n}"] = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
        features, hidden = 32 * (side // 4) ** 2, [128]
    layers["flatten"] = nn.Flatten()
    for n, width in enumerate(hidden, start=1):
        layers[f"fc{n}"] = nn.Linear(features, width)
        layers[f"relu{n}"] = nn.ReLU()
        features = width
    layers[f"fc{len(hidden) + 1}"] = nn.Linear(features, classes)
    return nn.Sequential(layers)


def write_idx_folder(folder, train=400, test=101, side=12, classes=4, gzipped=True):
    """Noisy images in which one bright row tells the class; some labels are wrong."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("test", test)):
        labels = random.integers(classes, size=count, dtype=np.uint8)
        images = random.integers(150, size=(count, side, side), dtype=np.uint8)
        images[np.arange(count), labels * 2] += 100
        labels[::7] = 0
        for name, array in zip(IDX_NAMES[split], (images, labels)):
            data = (
                struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            )
            (folder / (name + ".gz" * gzipped)).write_bytes(
                gzip.compress(data) if gzipped else data
            )
    return folder


def read_split(folder, split):
    arrays = []
    for name in IDX_NAMES[split]:
        data = gzip.decompress((folder / f"{name}.gz").read_bytes())
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        arrays.append(
            torch.tensor(np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape))
        )
    return arrays[0].unsqueeze(1) / 255, arrays[1].long()


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def weights(job):
    return load_file(job.run_dir / "model.safetensors")


def batches(folder, steps, size=50, seed=7):
    """The global batches that dtrain trains on, in order."""
    images, labels = read_split(folder, "train")
    orders = (
        torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed + epoch))
        for epoch in range(steps)
    )
    rows = [part for order in orders for part in order.split(size)][:steps]
    return [(images[part], labels[part]) for part in rows]
