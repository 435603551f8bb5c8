"""The commands and their help."""

import textwrap
from typing import NamedTuple

from datamodules.registry import names


class Command(NamedTuple):
    function: str
    arguments: str
    summary: str
    details: str = ""


_DATA = """\
  data=NAME             a dataset; `datamodules describe NAME` lists its fields
  data.data_dir=DIR     its folder, archive, shards or URL; `demo` generates a small one
  data.FIELD=VALUE      as in data.backend=dali or data.crop_shape=[256,256]
  config=FILE.yaml      settings from a file; the command line wins
  params=FILE.yaml      the data of a ModelZoo params file
"""
_TRAIN = """\
  model=NAME            default: the dataset's reference model
  model._target_=a.b.C  your own LightningModule; likewise data._target_
  trainer=NAME          and any Trainer argument, as in trainer.max_epochs=5
  stage=fit             or validate, test, predict
  ckpt_path=PATH        a checkpoint or run folder; data and model default to that run's
  init_from=PATH        the same, to start a new run from its weights alone
  seed=0                seeds the weights, the order and the augmentation
  output_dir=runs       each run makes a folder of its own in here
  checkpoint_minutes=10 save this often, besides at each epoch's end
  --print-config        print the resolved config and stop
  --traceback           show where an error came from

examples:
  python train.py data=cityscapes
  python train.py data=image_folder data.data_dir=~/photos model=timm
  python train.py data=imagenet data.data_dir=~/imagenet data.backend=dali model=resnet50 trainer=ddp
  python train.py ckpt_path=runs/NAME stage=validate
"""
_PREVIEW = """\
  split=train           or val, test, predict
  count=8               samples to draw
  epoch=0               whose order and augmentation to draw
  output=preview.png    the file to write
"""
_CACHE = """\
  clear                 remove every dataset that no run has open
  cache_dir=DIR         the folder that data.cache_dir names, if you set it
"""
_DESCRIBE = "  all=true              explain every field\n"
_CHECK = "  most=20               faults of each kind to list\n"
_BENCH = "  seconds=3             the length of each trial\n"
_EXPORT = "  output=DIR            a new or empty folder\n"
_INDEX = "  output=DIR            write there; by default beside the data or, for a URL, in the working folder\n"
_SETTINGS = "NAME [KEY=VALUE ...]"

COMMANDS = {
    "train": Command("training.train.train", "[KEY=VALUE ...]", "Fit, validate, test or predict.", _DATA + _TRAIN),
    "list": Command("commands.catalog.list_datasets", "", "Name every dataset."),
    "describe": Command(
        "commands.catalog.describe", "NAME", "Give a dataset's layout, source and main fields.", _DESCRIBE
    ),
    "preview": Command("commands.outputs.preview", _SETTINGS, "Draw a batch as the model gets it.", _DATA + _PREVIEW),
    "check": Command(
        "commands.check.check", _SETTINGS, "Read a whole dataset, and report faults and statistics.", _DATA + _CHECK
    ),
    "bench": Command(
        "commands.bench.bench", _SETTINGS, "Time the loader here, and say what to change.", _DATA + _BENCH
    ),
    "export": Command(
        "commands.outputs.export", _SETTINGS, "Write a dataset's prepared form to a folder.", _DATA + _EXPORT
    ),
    "index": Command(
        "commands.index.index",
        _SETTINGS,
        "Save what a scan of tars and shards finds, for later starts.",
        _DATA + _INDEX,
    ),
    "cache": Command("commands.cache.cache", "[clear]", "List or clear the cache of decoded data.", _CACHE),
    "reference": Command("commands.reference.reference", "", "Print every dataset's fields as Markdown."),
}


def usage(name: str | None) -> str:
    """One command's help, or the list of commands."""
    if name is None:
        rows = "\n".join(f"  {name:<11}{command.summary}" for name, command in COMMANDS.items())
        return f"usage: datamodules COMMAND [KEY=VALUE ...]\n\n{rows}\n\nEach command takes --help."
    command = COMMANDS[name]
    parts = [f"usage: datamodules {name} {command.arguments}", command.summary, command.details]
    if command.arguments:
        groups = ("data", "model", "trainer") if name == "train" else ("data",) if name != "cache" else ()
        choices = (f"{group + ':':<9}{', '.join(names(group))}" for group in groups)
        parts.append("\n".join(textwrap.fill(line, 100, subsequent_indent=" " * 9) for line in choices))
    return "\n\n".join(part.rstrip() for part in parts if part)
