"""Run by `torchrun`: each rank plays every scenario through real Trainers, and saves what it saw."""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import datamodules
from datamodules.core.loader import agreement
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


class Sharded(Recorder):
    """Every forward pass waits for all ranks."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layer = nn.Linear(2, 4)

    def configure_model(self):
        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            parallelize_module(self.layer, mesh, ColwiseParallel(output_layouts=Replicate()))
        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def training_step(self, batch):
        self.trained.append(listed(batch))
        return self.layer(batch.float() / batch.new_tensor([10, 1 << 30])).square().mean()

    def validation_step(self, batch):
        super().validation_step(batch)
        self.layer(batch.float())


def sharding_trainer(tensor_parallel, **options):
    strategy = ModelParallelStrategy(RANKS // tensor_parallel, tensor_parallel)
    return quiet_trainer(devices=DEVICES, num_nodes=RANKS // DEVICES, strategy=strategy, **options)


def train_sharded(tensor_parallel):
    """Uneven tails in both splits, an unreadable sample, and a resume from a sharded checkpoint."""
    seen, saver = {}, SaveEverywhere(FOLDER / f"sharded{tensor_parallel}", "on_train_batch_end")
    for name in ("whole", "resumed"):
        sizes = {"train_size": 2 * RANKS + 1, "val_size": 2 * RANKS + 1, "batch_size": 1, "drop_last": False}
        module, model = NumbersDataModule(**sizes, unreadable=(1,), on_error="skip"), Sharded()
        callbacks, checkpoint = ([saver], None) if name == "whole" else ([], saver.saved[0][0])
        trainer = sharding_trainer(tensor_parallel, max_epochs=2, num_sanity_val_steps=0, callbacks=callbacks)
        trainer.fit(model, module, ckpt_path=checkpoint)
        weights = model.layer.weight.full_tensor().tolist()
        seen[name] = {"trained": model.trained, "validated": model.validated, "weights": weights}
    return seen


def evaluate_sharded(tensor_parallel):
    trainer = sharding_trainer(tensor_parallel, inference_mode=False)
    module = NumbersDataModule(val_size=2 * RANKS + 1, batch_size=1, unreadable=(1,), on_error="skip")
    trainer.validate(model := Sharded(), module, verbose=False)
    return {"validated": model.validated}


def plain(module):
    """Two epochs, with a look at a batch on another rank before each."""
    batches = []
    for looking in range(2):
        if looking == RANK:
            next(iter(module.train_dataloader()))
        batches += map(listed, module.train_dataloader())
        dist.barrier()
    return batches


def with_solo_reads(module):
    """Two epochs. Before them, one rank reads a few batches and keeps its iterator, then reads a whole pass."""
    loader, batches = module.train_dataloader(), []
    for epoch in range(2):
        if epoch == RANK:
            list(islice(kept := iter(loader), 3))
            assert len(list(loader)) == len(loader)
            del kept
        dist.barrier()
        batches += in_step(loader)
    return batches


def in_step(loader, accumulate=1):
    batches = []
    for batch in loader:
        batches.append(listed(batch))
        if len(batches) % accumulate == 0:
            dist.all_reduce(torch.zeros(1))
    return batches


def with_a_late_rank(module):
    """The others give up waiting for it, and are three batches on before they first need it."""
    loader, batches = module.train_dataloader(), []
    for _ in range(2):
        time.sleep(2 * agreement.PATIENCE_SECONDS * (RANK == 0))
        batches += in_step(loader, accumulate=3)
    return batches


def refusal(loader, epoch=0):
    loader.set_epoch(epoch)
    dist.barrier()
    try:
        list(loader)
    except DataModulesError as error:
        return str(error)
    finally:
        dist.barrier()


def training_on_one_ranks_loader():
    """Rank 0 would train on its share alone, and the rest of the data would be lost."""
    batches = iter(NumbersDataModule(train_size=60).train_dataloader()) if RANK == 0 else iter(range(5))
    for _ in range(5):
        try:
            next(batches)
        except DataModulesError as error:
            found = str(error)
        dist.barrier()
    return found if RANK == 0 else None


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
    "sharded": evaluate_sharded(1),
    "tensor_parallel": evaluate_sharded(2) if RANKS % 2 == 0 else None,
    "trained_sharded": [train_sharded(size) for size in (1, 2) if RANKS % size == 0],
    "too_few": fit(NumbersDataModule(val_size=RANKS - 1)),
    "unequal": fit(NumbersDataModule(train_size=12 + (RANK == 1))),
    "one_replica": fit(NumbersDataModule(), strategy=OneReplica(), max_epochs=1),
    "plain": plain(NumbersDataModule(**even)),
    "pictures": {
        backend: pictures(backend) for backend in (["torch", "dali"] if sys.platform == "linux" else ["torch"])
    },
}
agreement.PATIENCE_SECONDS = 0.4
seeded = even | {"shuffle_seed": 10}
seen["solo"] = with_solo_reads(NumbersDataModule(**seeded))
seen["late"] = with_a_late_rank(NumbersDataModule(**seeded))
seen["one_reader"] = training_on_one_ranks_loader()
agreement.PATIENCE_SECONDS = 2
seen["plain_unequal"] = refusal(NumbersDataModule(train_size=12 + (RANK == 1), shuffle_seed=0).train_dataloader())
seen["other_epoch"] = refusal(NumbersDataModule(**seeded).train_dataloader(), epoch=RANK)
(FOLDER / f"{RANK}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
