"""Train a model on any DataModule: `python train.py data=cityscapes`. See `python train.py --help`."""

import sys

from datamodules.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
