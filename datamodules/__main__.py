"""`python -m datamodules`, which also lets `torchrun -m datamodules` start the command line."""

import sys

from datamodules.cli import main

if __name__ == "__main__":
    sys.exit(main())
