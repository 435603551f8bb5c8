"""Run by `torchrun`: each rank plays every scenario through real Trainers, and saves what it saw."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.strategies import DDPStrategy

import datamodules
from datamodules.errors import DataModulesError
from tests.support import NumbersDataModule, Recorder, SaveEverywhere, listed, quiet_trainer

FOLDER, RANK, RANKS = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICES = int(os.environ["LOCAL_WORLD_SIZE"])


class OneReplica(DDPStrategy):
    """Stands for model parallelism over all the processes."""

    @property
    def distributed_sampler_kwargs(self):
        return {"rank": 0, "num_replicas": 1}


class PeekOnOneRank(Callback):
    def on_train_start(self, trainer, model):
        if trainer.is_global_zero:
            next(iter(trainer.datamodule.train_dataloader()))


def fit(module, *, direct=False, checkpoint=None, **options):
    options = {"max_epochs": 2, "strategy": "ddp", "num_sanity_val_steps": 0} | options
    model, trainer = Recorder(), quiet_trainer(devices=DEVICES, num_nodes=RANKS // DEVICES, **options)
    data = (module.train_dataloader(), module.val_dataloader()) if direct else (module,)
    try:
        trainer.fit(model, *data, ckpt_path=checkpoint)
    except DataModulesError as error:
        return str(error)
    return {"trained": model.trained, "validated": model.validated}


def pictures(backend):
    module = datamodules.create("cityscapes", data_dir="demo", with_index=True, batch_size=5, backend=backend)
    return [index for batch in module.val_dataloader() for index in batch.index.tolist()]


seed_everything(10 + RANK)
even = {"train_size": 24, "val_size": 11, "global_batch_size": 6}
saver = SaveEverywhere(FOLDER, "on_train_batch_end")
seen = {
    "direct": fit(NumbersDataModule(**even), direct=True),
    "even": fit(NumbersDataModule(**even), callbacks=[saver, PeekOnOneRank()]),
    "resumed": fit(NumbersDataModule(**even), checkpoint=FOLDER / "alone.ckpt"),
    "tail": fit(NumbersDataModule(train_size=2 * RANKS + 1, val_size=2 * RANKS + 1, drop_last=False)),
    "ones": fit(NumbersDataModule(train_size=RANKS + 1, val_size=RANKS + 1, batch_size=1, drop_last=False)),
    "emptied": fit(NumbersDataModule(val_size=RANKS, batch_size=1, unreadable=(1,), on_error="skip")),
    "too_few": fit(NumbersDataModule(val_size=RANKS - 1)),
    "unequal": fit(NumbersDataModule(train_size=12 + (RANK == 1))),
    "one_replica": fit(NumbersDataModule(), strategy=OneReplica(), max_epochs=1),
    "plain": [listed(batch) for batch in NumbersDataModule(**even).train_dataloader()],
    "pictures": {
        backend: pictures(backend) for backend in (["torch", "dali"] if sys.platform == "linux" else ["torch"])
    },
}
(FOLDER / f"{RANK}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
