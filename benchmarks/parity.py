"""How far the DALI backend's pixels are from the torch backend's, on the 0 to 255 scale."""

import argparse
from itertools import islice

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import datamodules


def compare(name: str, data: str, split: str, batches: int) -> str:
    settings = {"data_dir": data, "batch_size": 8, "with_index": True, "use_worker_cache": False}
    modules = [datamodules.create(name, backend=backend, **settings) for backend in ("torch", "dali")]
    scale = modules[0].build_rendering(modules[0].source(split), split).normalization.scale[:, None, None]
    errors, others_equal = [], True
    loaders = (islice(getattr(module, f"{split}_dataloader")(), batches) for module in modules)
    for pair in zip(*loaders, strict=True):
        for host, dali in zip(*map(tree_leaves, pair), strict=True):
            if host.ndim == 4 and host.is_floating_point():
                error = (host - dali).abs().numpy() / scale
                errors.append((error.mean(), (error > 1.5).mean(), error.max()))
            else:
                others_equal &= torch.equal(host, dali)
    mean, beyond, _ = np.mean(errors, axis=0)
    return f"| {name}, {split} | {mean:.3f} | {beyond:.3%} | {np.max(errors, axis=0)[2]:.0f} | {others_equal} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parity", description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="NAME[=DIR]")
    parser.add_argument("--batches", type=int, default=125, help="of 8 samples (default: 125)")
    options = parser.parse_args()
    print(
        "| Data | Mean | Share off by over 1 | Largest | Targets and indices equal |\n| --- | --: | --: | --: | --- |"
    )
    for name, _, data in (entry.partition("=") for entry in options.datasets):
        for split in ("train", "val"):
            print(compare(name, data or "demo", split, options.batches), flush=True)


if __name__ == "__main__":
    main()
