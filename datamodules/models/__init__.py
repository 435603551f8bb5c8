"""Small reference LightningModules, so that `train.py` really trains."""
