"""An ordinary torchrun script that knows nothing of dtrain. Usage: DATA OUTPUT_FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

sys.path.insert(0, str(Path(__file__).parents[1]))
from reference import make_model, read_split

dist.init_process_group("gloo")
dataset = TensorDataset(*read_split(Path(sys.argv[1]), "train"))
for name in ("mlp", "convnet"):
    torch.manual_seed(7)
    model = torch.nn.parallel.DistributedDataParallel(make_model(name, side=12, classes=4))
    optimizer = torch.optim.SGD(
        model.parameters(), 0.02, momentum=0.9, nesterov=True, weight_decay=1e-3
    )
    sampler = DistributedSampler(dataset, seed=7)
    loader = DataLoader(dataset, batch_size=50 // dist.get_world_size(), sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        save_file(model.module.state_dict(), Path(sys.argv[2]) / f"{name}.safetensors")
dist.barrier()
dist.destroy_process_group()
