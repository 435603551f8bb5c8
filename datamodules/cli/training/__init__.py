"""The train command: its Trainer, run folder and checkpoints."""
