"""dtrain's models and data format, written again in plain PyTorch."""

import gzip
import struct
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

IDX_NAMES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


def make_model(name, side, classes):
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
