import csv
import os

import numpy as np
import torch
from lightning.pytorch import Callback, seed_everything
from torch.nn.functional import cross_entropy, normalize

import datamodules
from datamodules.models.simclr import SimCLR, nt_xent
from tests.support import quiet_trainer, smooth_picture


def test_the_loss_over_uneven_ranks_is_the_papers_over_the_whole_batch():
    everyone = normalize(torch.randn(2, 3, 2, 8, generator=torch.Generator().manual_seed(0)), dim=3)
    present = torch.tensor([[True, True, False], [True, True, True]])
    ours = torch.stack([nt_xent(everyone, present, rank, 0.5) for rank in range(2)])[present]
    flat = everyone[present].flatten(0, 1)
    expected = cross_entropy((flat @ flat.T / 0.5).fill_diagonal_(-torch.inf), torch.arange(10) ^ 1, reduction="none")
    assert torch.allclose(ours.flatten(), expected, atol=1e-5)


def test_the_loss_falls_and_the_probe_learns():
    class Losses(Callback):
        def on_train_batch_end(self, trainer, *_):
            losses.append(trainer.callback_metrics["train/loss"].item())

    seed_everything(0)
    module, losses = datamodules.create("simclr", data_dir="demo"), []
    trainer = quiet_trainer(max_epochs=4, check_val_every_n_epoch=4, callbacks=[Losses()])
    trainer.fit(SimCLR(**module.model_arguments()), module)
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) - 0.2
    assert trainer.callback_metrics["val/accuracy"] > 0.6


def _rank(rank, folder):
    os.environ |= {"LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    fields = {"input_height": 32, "batch_size": 2, "drop_last": False, "val_fraction": 0, "num_workers": 0}
    module, model = datamodules.create("simclr", data_dir=folder / "data", **fields), SimCLR()
    writer = module.prediction_writer(folder / f"rank{rank}")
    trainer = quiet_trainer(devices=2, strategy="ddp", max_epochs=1, callbacks=[writer])
    trainer.fit(model, module)
    trainer.predict(model, module, return_predictions=False)
    if rank == 0:
        alone = [model.eval().predict_step(batch) for batch in module.predict_dataloader().shard(0, 1)]
        np.save(folder / "alone.npy", torch.cat(alone).detach())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_uneven_ranks_train_and_write_one_embedding_for_each_file(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(7):
        smooth_picture(number, 40, 40).save(tmp_path / "data" / f"{number},x.png")
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=2)
    with (tmp_path / "rank0" / "names.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == [f"{number},x.png" for number in range(7)]
    assert np.allclose(np.load(tmp_path / "rank0" / "embeddings.npy"), np.load(tmp_path / "alone.npy"), atol=1e-3)
    assert not (tmp_path / "rank1").exists()
