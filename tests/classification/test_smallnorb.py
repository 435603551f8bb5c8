import gzip
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.classification import SmallNORBDataModule
from datamodules.classification.norb_format import read_matrix
from datamodules.errors import DataError

TRAINING, TESTING = "smallnorb-5x46789x9x18x6x2x96x96-training", "smallnorb-5x01235x9x18x6x2x96x96-testing"
BYTES, INTEGERS = 0x1E3D4C55, 0x1E3D4C54
PAIRS = np.random.default_rng(0).integers(0, 256, (10, 2, 6, 6), np.uint8)
CATEGORY = np.arange(10, dtype="<i4") % 5
INFO = np.array([[(4, 6, 7, 8, 9)[row // 2], row % 9, 34 - 2 * row, row % 6] for row in range(10)], "<i4")
RAW = {"image_size": 6, "mean": 0, "std": 1 / 255, "num_workers": 0}


def matrix(values, magic=INTEGERS):
    sizes = [*values.shape, 1, 1][: max(values.ndim, 3)]
    return struct.pack(f"<{2 + len(sizes)}i", magic, values.ndim, *sizes) + values.tobytes()


def write(folder, ending=".mat", **files):
    folder.mkdir(exist_ok=True)
    for kind, data in ({"dat": matrix(PAIRS, BYTES), "cat": matrix(CATEGORY), "info": matrix(INFO)} | files).items():
        for stem in (TRAINING, TESTING):
            (folder / f"{stem}-{kind}{ending}").write_bytes(gzip.compress(data) if "gz" in ending.lower() else data)
    return folder


@pytest.mark.parametrize(("place", "ending"), [(".", ".mat"), ("smallnorb", ".mat.gz"), ("NORB", ".MAT.GZ")])
@pytest.mark.parametrize(("camera", "planes"), [("left", [0, 0, 0]), ("right", [1, 1, 1]), ("both", [0, 1])])
def test_pixels_are_as_stored(tmp_path, place, ending, camera, planes, backend):
    write(tmp_path / place, ending)
    module = SmallNORBDataModule(
        data_dir=tmp_path, camera=camera, backend=backend, val_fraction=0, batch_size=10, **RAW
    )
    module.with_index = True
    for loader in (module.train_dataloader(), pickle.loads(pickle.dumps(module.test_dataloader()))):
        ((image, target, index),) = loader
        assert np.allclose(image, PAIRS[index][:, planes], atol=1e-3)
        assert target.tolist() == CATEGORY[index].tolist()


def test_every_task_has_its_labels_and_its_number_of_classes(tmp_path):
    columns = np.column_stack([CATEGORY, INFO[:, 0], INFO[:, 1], INFO[:, 2] // 2, INFO[:, 3]])
    tasks = {
        "label_category": 5,
        "instance": 10,
        "label_elevation": 9,
        "label_azimuth": 18,
        "label_lighting": 6,
        None: 5,
    }
    for (task, count), expected in zip(tasks.items(), [*columns.T, columns], strict=True):
        module = SmallNORBDataModule(data_dir=write(tmp_path), task=task, **RAW)
        (batch,) = module.test_dataloader()
        assert (batch.target.dtype, batch.target.tolist(), module.num_classes) == (
            torch.int64,
            expected.tolist(),
            count,
        )
        assert module.label_counts(batch).sum() == 10


def test_validation_is_whole_instances(tmp_path):
    module = SmallNORBDataModule(data_dir=write(tmp_path), task="instance")
    train, val = (set(module.source(split).labels.tolist()) for split in ("train", "val"))
    assert (len(val), train | val, train & val) == (1, {4, 6, 7, 8, 9}, set())


def test_tensorflows_sample_files_open(samples):
    (batch,) = SmallNORBDataModule(data_dir=samples, task=None).test_dataloader()
    assert batch.image.shape == (5, 3, 96, 96)
    assert batch.target[0].tolist() == [1, 9, 2, 6, 3]


@pytest.mark.parametrize("ending", [".mat", ".mat.gz"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dat": b"MATLAB 5.0 MAT-file"}, r"dat\.mat.* magic number 0x4C54414D"),
        ({"dat": matrix(PAIRS, 0x1E3D4C52)}, "packed"),
        ({"dat": matrix(PAIRS, BYTES)[:-1]}, r"dat\.mat.* too short: it has 719 bytes"),
        ({"dat": struct.pack("<6i", BYTES, 4, 1 << 30, 2, 96, 96)}, "more than max_pixels"),
        ({"cat": b""}, r"cat\.mat.* too short"),
        ({"cat": matrix(CATEGORY[:9])}, r"cat\.mat.* needs integers \(10,\)"),
        ({"cat": matrix(CATEGORY + 1)}, "row 4: 5 is not a value of label_category"),
        ({"info": matrix(INFO | np.int32([0, 0, 1, 0]))}, "row 0: 35 is not a value of label_azimuth"),
    ],
)
def test_a_faulty_file_is_named_at_setup(tmp_path, ending, files, message):
    with pytest.raises(DataError, match=message):
        SmallNORBDataModule(data_dir=write(tmp_path, ending, **files)).setup("fit")


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    zipped=st.booleans(),
    edits=st.dictionaries(st.integers(0, 40) | st.integers(0, 800), st.integers(0, 255), max_size=3),
    length=st.none() | st.integers(0, 800),
    tail=st.binary(max_size=4),
)
def test_a_damaged_matrix_is_named_or_read_as_its_bytes_say(tmp_path_factory, zipped, edits, length, tail):
    data = bytearray(gzip.compress(matrix(PAIRS, BYTES), mtime=0) if zipped else matrix(PAIRS, BYTES))
    for place, value in edits.items():
        data[place % len(data)] = value
    (path := tmp_path_factory.getbasetemp() / "damaged.mat").write_bytes(data := data[:length] + tail)
    try:
        values = read_matrix(path, 10_000)
    except DataError as error:
        assert str(path) in str(error)
    else:
        assert np.array_equal(values, PAIRS) if zipped else data.endswith(values.tobytes())


@pytest.mark.parametrize(("kind", "ending"), [("zip", ".mat"), ("tar", ".mat"), ("gztar", ".mat.gz")])
def test_an_archive_with_a_top_folder(tmp_path, kind, ending):
    loose = write(tmp_path / "norb", ending)
    shutil.make_archive(tmp_path / "data/download", kind, tmp_path, "norb")
    (tmp_path / "data/other.mat").write_bytes(b"another dataset")
    packed, expected = (
        SmallNORBDataModule(data_dir=each, **RAW).test_dataset[3] for each in (tmp_path / "data", loose)
    )
    assert torch.equal(packed.image, expected.image) and packed.target == expected.target
