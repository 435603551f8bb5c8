"""Run by torchrun: the example's plain loop and a Fabric loop, each of them whole and then resumed."""

import json
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import torch.distributed as dist
from lightning.fabric import Fabric

from tests.support import NumbersDataModule

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()

train = runpy.run_path(str(Path(__file__).parents[2] / "examples/plain_loop.py"))["train"]
for name in ("whole", "resumed"):
    with open(f"{name}{fabric.global_rank}.txt", "w") as log, redirect_stdout(log):
        train(Path("state.pt"))
    dist.barrier()

seen = {"whole": [], "resumed": []}
for name, batches in seen.items():
    loader = NumbersDataModule(train_size=16).train_dataloader().to(fabric.device)
    if name == "resumed":
        fabric.load("fabric.ckpt", {"loader": loader})
    for _ in range(2):
        for batch in loader:
            batches.append(batch.tolist())
            if name == "whole" and len(batches) == 3:
                fabric.save("fabric.ckpt", {"loader": loader})
Path(f"fabric{fabric.global_rank}.json").write_text(json.dumps(seen))
