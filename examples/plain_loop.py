"""A training loop without a Trainer, which resumes in the middle of an epoch.

python examples/plain_loop.py STATE.pt, or torchrun --nproc-per-node 2 examples/plain_loop.py STATE.pt
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import datamodules

EPOCHS, SAVE_EVERY = 2, 5


def train(state_file: Path) -> None:
    data = datamodules.create("imagenet", data_dir="demo", global_batch_size=64)
    loader = data.train_dataloader()  # It takes its rank from torch.distributed. On a GPU, add `.to(device)`.
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, data.num_classes))
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.01), 0
    parts = {"model": network, "optimizer": optimizer, "loader": loader}
    if state_file.exists():
        state = torch.load(state_file, weights_only=True)
        step = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
    while step < EPOCHS * len(loader):
        for image, target in loader:
            loss = nn.functional.cross_entropy(model(image), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if os.environ.get("RANK", "0") == "0":
                print(f"step {step}: loss {loss.item():.4f}")
                if step % SAVE_EVERY == 0:
                    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, state_file)


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(Path(sys.argv[1]))
    if dist.is_initialized():
        dist.destroy_process_group()
