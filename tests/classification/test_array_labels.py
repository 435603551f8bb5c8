"""Labels of arrays in the forms that people have them in, and what is said of the fields beside them."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from datamodules.classification import IndexableDataModule
from datamodules.errors import ConfigError, DataError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = np.array([2, 0, 1, 1, 0, 2])
NAMES = np.array(["ant", "bee", "cat"])


def module(train, **fields):
    return IndexableDataModule(train=train, **{"image_size": 8, "val_fraction": 0, "num_workers": 0} | fields)


def labels(dataset):
    return [int(sample[1]) for sample in dataset]


@pytest.mark.parametrize(
    "train",
    [
        (IMAGES, LABELS.astype(np.float32)),
        (IMAGES, LABELS.reshape(-1, 1, 1, 1)),
        (IMAGES, np.eye(3)[LABELS]),
        (IMAGES, pd.Series(NAMES[LABELS], index=range(6, 0, -1))),
        [{"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)],
    ],
    ids=["floats", "as in PatchCamelyon", "one-hot", "names", "dictionaries"],
)
def test_forms_of_labels(train):
    assert labels(module(train).train_dataset) == LABELS.tolist()


def test_names_have_the_numbers_of_training():
    dm = module((IMAGES, NAMES[LABELS]), val=(IMAGES[:2], ["cat", "bee"]))
    assert dm.class_names == NAMES.tolist() and labels(dm.val_dataset) == [2, 1]
    with pytest.raises(DataError, match="val has the class 'dog'"):
        module((IMAGES, NAMES[LABELS]), val=(IMAGES[:2], ["cat", "dog"])).setup("fit")


@pytest.mark.parametrize(
    "train", [(IMAGES, LABELS / 4), (IMAGES, np.ones((6, 3))), (["a.png", "b.png"], [0, 1])], ids=range(3)
)
def test_what_needs_a_table_says_so_without_printing_the_arrays(train):
    with pytest.raises(ConfigError, match="use the `table` module") as error:
        module(train)
    assert len(str(error.value)) < 250


def test_idle_fields_are_named(caplog):
    module((IMAGES, LABELS), cache_size="1GB", transforms=[{"name": "to_tensor"}])
    assert "train is set, so these fields have no effect: cache_size." in caplog.text
    assert "transforms is set, so these fields have no effect: image_size." in caplog.text


def test_evaluation_takes_the_scale_of_a_transform_from_timm():
    data = pytest.importorskip("timm.data")
    own = data.create_transform(8, is_training=True, auto_augment="rand-m9", re_prob=1, mean=[0.5] * 3, std=[0.1] * 3)
    image = module((IMAGES, LABELS), val=(IMAGES[:1], [0]), transform=own, full_crop=True).val_dataset[0][0]
    assert torch.allclose(image, (torch.from_numpy(IMAGES[0]).permute(2, 0, 1) / 255 - 0.5) / 0.1, atol=1e-4)


def test_image_folders_that_have_other_classes_share_their_numbers(tmp_path):
    for split, names in {"train": "abc", "val": "ac", "test": "ax"}.items():
        for name in names:
            (tmp_path / split / name).mkdir(parents=True)
            Image.fromarray(IMAGES[0]).save(tmp_path / split / name / "0.png")
    train, val, test = (ImageFolder(tmp_path / split) for split in ("train", "val", "test"))
    assert labels(module(train, val=val).val_dataset) == [0, 2]
    assert labels(module(Subset(train, [2, 1, 0]), val=Subset(val, [1])).val_dataset) == [2]
    with pytest.raises(DataError, match="test has the class 'x'"):
        module(train, test=test).setup("test")
    val.samples = [(path, 2 * target) for path, target in val.samples]  # The usual way to mend it by hand.
    assert labels(module(train, val=val).val_dataset) == [0, 2]
