"""What release 0.1.0 stored goes on with the samples and the validation set that it would have had there."""

import json

import pytest
import torch

from datamodules import train_input_dataloader
from datamodules.errors import ConfigError
from datamodules.modelzoo.section import _DEFAULTS
from tests.released.datasets import CASES, STORED, Witness, fields_of, module_of, picture, tokens, trainer

REDRAWN = ["classification_roots", "classification_links", "token_holdout", "token_mixture", "text", "huggingface"]


def expected(case):
    return json.loads((STORED / f"{case}.json").read_text())


def resumed(case, fields, checkpoint, **options):
    data = module_of(case, fields)
    (fit := trainer(**{"max_epochs": 2} | options)).fit(
        model := Witness(data), data, ckpt_path=checkpoint, weights_only=True
    )
    return fit, model


@pytest.mark.parametrize("moment", ["mid", "end"])
@pytest.mark.parametrize("case", CASES)
def test_a_released_checkpoint_resumes(case, moment, tmp_path):
    _, model = resumed(case, fields_of(case, tmp_path / "data"), STORED / f"{case}-{moment}.ckpt")
    then = expected(case)
    assert model.trained == then["trained"][then["before"][moment] :]
    assert model.validated == then["validated"] != []


@pytest.mark.parametrize("case", REDRAWN)
def test_its_holdout_outlives_the_next_checkpoint_and_serves_validate(case, tmp_path):
    fields, then = fields_of(case, tmp_path / "data"), expected(case)
    fit, first = resumed(case, fields, STORED / f"{case}-mid.ckpt", max_steps=4)
    fit.save_checkpoint(later := tmp_path / "later.ckpt")
    _, second = resumed(case, fields, later)
    found = first.trained + second.trained
    assert second.trained and found == then["trained"][then["before"]["mid"] :][: len(found)]
    assert second.validated == then["validated"]
    for checkpoint, same in ((later, True), (STORED / f"{case}-end.ckpt", True), (None, False)):
        data = module_of(case, fields)
        trainer().validate(model := Witness(data), data, ckpt_path=checkpoint, verbose=False, weights_only=True)
        assert (model.validated == then["validated"]) == same


@pytest.mark.parametrize("case", ["classification_roots", "token_holdout"])
def test_loaders_outside_a_trainer_follow_a_released_state(case, tmp_path, backend):
    data, then = module_of(case, fields_of(case, tmp_path / "data") | {"backend": backend}), expected(case)
    training, validation, model = data.train_dataloader(), data.val_dataloader(), Witness(data)
    saved = torch.load(STORED / f"{case}-mid.ckpt", weights_only=True)
    training.load_state_dict(saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0])
    found = [sample for batch in training for sample in model.samples(batch, "train")]
    assert found == then["trained"][then["before"]["mid"] : then["before"]["end"]]
    assert [sample for batch in validation for sample in model.samples(batch, "val")] == then["validated"]


@pytest.mark.parametrize("case", ["classification", "token_holdout"])
def test_changed_data_is_refused_since_its_old_holdout_cannot_be_known(case, tmp_path):
    fields = fields_of(case, tmp_path / "data")
    picture(tmp_path / "data/a/new.png", 999) if case == "classification" else tokens(tmp_path / "data/more", 300)
    with pytest.raises(ConfigError, match="allow_overlap"):
        resumed(case, fields, STORED / f"{case}-end.ckpt")
    assert resumed(case, fields | {"val_fraction": 0}, STORED / f"{case}-end.ckpt")[1].trained


@pytest.mark.parametrize("case", ["classification", "token_holdout"])
def test_validating_it_on_changed_data_is_refused_too(case, tmp_path):
    fields = fields_of(case, tmp_path / "data")
    picture(tmp_path / "data/a/new.png", 999) if case == "classification" else tokens(tmp_path / "data/more", 300)

    def validated(**more):
        data = module_of(case, fields | more)
        trainer().validate(model := Witness(data), data, ckpt_path=STORED / f"{case}-end.ckpt", weights_only=True)
        return model.validated

    with pytest.raises(ConfigError, match="allow_overlap"):
        validated()
    assert validated(allow_overlap=True)


def test_the_modelzoo_loader_of_a_mixture_follows_a_released_state(tmp_path, monkeypatch):
    monkeypatch.setitem(_DEFAULTS, "GptHDF5MapDataProcessor", {})  # The stored run had our defaults.
    fields, then = fields_of("token_mixture", tmp_path / "data"), expected("token_mixture")
    loader = train_input_dataloader({"train_input": fields | {"data_processor": "GptHDF5MapDataProcessor"}})
    saved = torch.load(STORED / "token_mixture-mid.ckpt", weights_only=True)
    loader.load_state_dict(saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0])
    found = [sample for batch in loader for sample in Witness(None).samples(batch, "train")]
    assert found == then["trained"][then["before"]["mid"] : then["before"]["end"]]
