"""Our loaders and their peers, timed in turn in one run. See `python -m benchmarks --help`."""
