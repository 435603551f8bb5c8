import csv

import pytest
import torch
from lightning.pytorch import seed_everything

import datamodules
from datamodules.models.classifier import Classifier
from tests.support import quiet_trainer


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("smallnorb", {"camera": "both", "task": None}),
        pytest.param("imagenet_sota", {"backend": "dali", "mixup_alpha": 0.1}, marks=pytest.mark.dali),
    ],
)
def test_the_classifier_learns_and_its_predictions_are_saved_by_name(name, fields, tmp_path):
    seed_everything(0)
    module = datamodules.create(name, data_dir="demo", **fields)
    model, trainer = Classifier(**module.model_arguments()), quiet_trainer(max_epochs=3, check_val_every_n_epoch=3)
    trainer.fit(model, module)
    assert trainer.callback_metrics["val/accuracy"] > 0.7
    quiet_trainer(callbacks=[module.prediction_writer(tmp_path)]).predict(model, module)
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    truth = module.source("predict").labels.reshape(len(rows), -1)[:, 0]
    assert [row["name"] for row in rows] == list(map(module.predict_dataset.name, range(len(truth))))
    hits = [row["class"] == module.class_names[label] for row, label in zip(rows, truth, strict=True)]
    assert torch.tensor(hits).float().mean() > 0.7
