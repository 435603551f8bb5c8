"""Two ranks over gloo train on `data`, and then validate the checkpoint on `some` with none of its settings."""

import torch

from tests.classification.test_checkpoints import Echo, folder
from tests.support import quiet_trainer

trainer = quiet_trainer(max_steps=1, devices=2, strategy="ddp", limit_val_batches=0)
trainer.fit(Echo(), folder(data_dir="data", image_size=24, mean=0.3, classes=["c", "b", "a"]))
trainer.save_checkpoint("run.ckpt")
trainer.limit_val_batches = 1.0
trainer.validate(model := Echo(), folder(data_dir="some", with_index=True), ckpt_path="run.ckpt", verbose=False)
torch.save([torch.cat(parts) for parts in zip(*model.seen, strict=True)], f"{trainer.global_rank}.pt")
