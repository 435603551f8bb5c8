"""Every module in a bare loop and inside `Trainer.fit`, around a model that costs nothing."""

import argparse
import importlib
import logging
import tempfile
import warnings
from pathlib import Path

import datamodules
from benchmarks.contenders import Ours, warmed
from benchmarks.interfaces import in_fit, in_loop

_PHOTOGRAPHS = ("image_folder", "imagenet", "imagenet_sota", "simclr", "simclr_overhead", "byol", "dino")
_TEXTS = ("gpt_text", "huggingface", "eli5", "chat", "preference")
_OTHER_WORKLOADS = {"mask_folder": "coco"}
_REPEATS = 100


def _prepared(name: str, data: Path) -> Ours:
    """Write the module's data, and return how to load it: with its defaults, or as its workload does."""
    if name == "dummy":
        return Ours(name, "warm", data_dir=None)
    if name in _TEXTS:
        datamodules.create(name, data_dir="demo").write_demo(data)
        for path in data.glob("*.jsonl"):
            path.write_text(path.read_text() * _REPEATS)
        return Ours(name, "warm", tokenizer=str(data), val_fraction=0)
    source = "imagenet" if name in _PHOTOGRAPHS else _OTHER_WORKLOADS.get(name, name)
    workload = importlib.import_module(f"benchmarks.workloads.{source}")
    workload.generate(data)
    return Ours(name, "warm", val_fraction=0) if name in _PHOTOGRAPHS else next(iter(workload.OURS.values()))


def _row(name: str, scratch: Path) -> str:
    (data := scratch / "data").mkdir()
    ours, cache = _prepared(name, data), scratch / "cache"
    module = ours.module(data, cache)
    in_loop(warmed(module))  # Not counted, since kernels may still have to compile.
    rates = [in_loop(module.train_dataloader()), in_fit(ours.module(data, cache))]
    return f"| `{name}` | {module.batch_size} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modules", description=__doc__)
    parser.add_argument("names", nargs="*", default=datamodules.names(), help="the modules to time (default: all)")
    names = parser.parse_args().names
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print("| Samples/s, warm | Batch | A bare loop | `Trainer.fit` |\n| --- | --: | --: | --: |")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            print(_row(name, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
