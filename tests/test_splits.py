"""Validation data is not trained on unawares, however the paths are given."""

import numpy as np
import pytest

import datamodules
from datamodules.errors import DataError


def demo_root(name):
    return datamodules.create(name, data_dir="demo").roots[0]


def test_severstal_named_twice_is_divided_as_usual():
    root = demo_root("severstal")
    once, twice = (datamodules.create("severstal", data_dir=root, val_data_dir=val) for val in (None, f"{root}/"))
    assert [len(twice.dataset(split)) for split in ("train", "val")] == [len(once.train_dataset), len(once.val_dataset)]


@pytest.mark.parametrize(("name", "pattern"), [("mask_folder", "images"), ("hdf5_segmentation", "*.h5")])
def test_pictures_in_both_folders_are_reported(name, pattern, caplog):
    folder = next(demo_root(name).rglob(pattern)).parent
    datamodules.create(name, data_dir=folder, val_data_dir=folder).setup("fit")
    assert "in both data_dir and val_data_dir" in caplog.text


def test_a_stray_file_does_not_put_val_bin_into_training(tmp_path):
    for name in ("train", "val", "extra"):
        np.arange(100, 900, dtype=np.uint16).tofile(tmp_path / f"{name}.bin")
    with pytest.raises(DataError, match=r"'val\.bin'.*beside 'extra\.bin'"):
        datamodules.create("gpt_hdf5", data_dir=tmp_path, token_dtype="uint16", max_sequence_length=8).setup("fit")


def test_predict_covers_all_data_that_has_only_a_holdout(tmp_path):
    np.arange(100, 901, dtype=np.uint16).tofile(tmp_path / "new.bin")
    module = datamodules.create("gpt_hdf5", data_dir=tmp_path, token_dtype="uint16", max_sequence_length=8)
    assert len(module.predict_dataset) == 100 > len(module.train_dataset)
