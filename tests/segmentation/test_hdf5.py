import gc
import pickle
import shutil

import h5py
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from datamodules.core.runtime.lru import OPEN_FILES
from datamodules.errors import ConfigError, DataError
from datamodules.segmentation import export_hdf5
from tests.segmentation.helpers import everything, module, names, noise

IMAGES, LABELS = noise(6, 3, 8, 10), noise(6, 8, 10, top=2, dtype=np.int32, seed=1)
FORMATS = {
    "ssce": LABELS,
    "bce": LABELS[:, None].astype(np.float32),
    "multilabel_bce": np.stack([1 - LABELS, LABELS], axis=1).astype(np.float32),
}


def write(folder, labels=LABELS, images=IMAGES, **options):
    folder.mkdir(exist_ok=True)
    for number in range(2):
        with h5py.File(folder / f"preprocessed_data-{number}_p0.h5", "w") as file:
            file.attrs["n_examples"] = 3
            for i in range(3):
                file.create_dataset(f"example_{i}/image", data=images[3 * number + i], **options)
                file.create_dataset(f"example_{i}/label", data=labels[3 * number + i], **options)
    return folder


@pytest.mark.parametrize("stored", FORMATS)
def test_any_stored_label_serves_any_loss(tmp_path, stored):
    write(tmp_path, FORMATS[stored], compression="gzip")
    for loss, expected in FORMATS.items():
        dm = module("hdf5_segmentation", tmp_path, loss=loss)
        image, target = everything(dm)
        assert dm.num_classes == 2 and np.array_equal(image, IMAGES) and np.array_equal(target, expected)


GZIP = {"compression": "gzip", "chunks": (2, 3, 4)}


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
@pytest.mark.parametrize(
    ("options", "direct"),
    [
        ({}, True),
        ({"dtype": "u2"}, True),
        (GZIP, True),
        (GZIP | {"shuffle": True, "dtype": "f4"}, True),
        (GZIP | {"maxshape": (3, None, 10)}, False),
        (GZIP | {"maxshape": (3, 8, None)}, False),
        (GZIP | {"maxshape": (None, None, 40)}, False),
        (GZIP | {"maxshape": (3, 20, 20)}, False),
        (GZIP | {"maxshape": (3, 20, 20), "chunks": (1, 16, 16)}, False),
        (GZIP | {"fletcher32": True}, False),
        ({"dtype": ">u2"}, False),
        ({"compression": "lzf"}, False),
        ({"chunks": (1, 4, 4), "shuffle": True, "dtype": "i2"}, False),
    ],
)
def test_any_storage_is_read_and_the_usual_ones_without_h5py(tmp_path, monkeypatch, file_options, options, direct):
    with h5py.File(tmp_path / "a.h5", "w", **file_options) as file:
        file.attrs["n_examples"] = 6
        for number in range(6):
            file.create_dataset(f"example_{number}/image", data=IMAGES[number], **options)
            file[f"example_{number}/label"] = LABELS[number]
    if direct and "userblock_size" not in file_options:
        monkeypatch.delattr(h5py.Dataset, "__getitem__")
    dm = module("hdf5_segmentation", tmp_path, use_worker_cache=False)
    for image, target in (everything(dm), everything(dm)):
        assert np.array_equal(image, IMAGES) and np.array_equal(target, LABELS)


def test_unwritten_chunks_are_the_fill_value_and_damaged_ones_are_named(tmp_path):
    path = write(tmp_path, compression="gzip") / "preprocessed_data-0_p0.h5"
    with h5py.File(path, "r+") as file:
        replace("example_0/image", shape=(3, 8, 10), dtype="u1", fillvalue=9, **GZIP)(file)
        file["example_0/image"][:, 3:] = 5
        chunk = file["example_2/image"].id.get_chunk_info(0)
    image = everything(module("hdf5_segmentation", tmp_path))[0][0]
    assert (image[:, :3] == 9).all() and (image[:, 3:] == 5).all()
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(b"damage")
    with pytest.raises(DataError, match=r"data-0_p0\.h5"):
        everything(module("hdf5_segmentation", tmp_path))


@pytest.mark.parametrize("dtype", ["?", "i1", ">i4", "u8", "f2", "f8"])
def test_labels_of_any_type_are_read(tmp_path, dtype):
    assert np.array_equal(everything(module("hdf5_segmentation", write(tmp_path, LABELS.astype(dtype))))[1], LABELS)


def test_splits(tmp_path):
    train, val = write(tmp_path / "train_input"), write(tmp_path / "eval_input", images=IMAGES // 2)
    for dm in (module("hdf5_segmentation", tmp_path), module("hdf5_segmentation", train, val_data_dir=val)):
        assert np.array_equal(everything(dm)[0], IMAGES) and np.array_equal(everything(dm, "val")[0], IMAGES // 2)
    assert module("hdf5_segmentation", train).val_dataloader() == []
    dm = module("hdf5_segmentation", train, val_fraction=0.5)
    assert len({*names(dm, "train"), *names(dm, "val")}) == 6 and len(dm.val_dataset) == 3
    for split in ("train", "val") * 2:
        expected = [3 * int(name[18]) + int(name[-1]) for name in names(dm, split)]
        assert np.array_equal(everything(dm, split)[0], IMAGES[expected])
        dm.teardown()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_the_same_bytes_after_the_parent_has(tmp_path, start):
    dm = module("hdf5_segmentation", write(tmp_path, compression="gzip"), use_worker_cache=False, num_workers=3)
    assert np.array_equal(everything(dm)[0], IMAGES)
    workers = 2 if start == "fork" else 1
    loader = DataLoader(dm.train_dataset, sampler=[*range(6)] * 10, num_workers=workers, multiprocessing_context=start)
    assert np.array_equal(torch.cat([image for image, _ in loader]), np.tile(IMAGES, (10, 1, 1, 1)))
    assert np.array_equal(everything(pickle.loads(pickle.dumps(dm)))[0], IMAGES)


def test_files_open_once_however_many_samples_are_read(tmp_path, monkeypatch):
    loader = module("hdf5_segmentation", write(tmp_path), use_worker_cache=False, num_workers=3).train_dataloader()
    OPEN_FILES.clear()  # So that the files that `setup` opened are opened again.
    opened, init = [], h5py.File.__init__
    monkeypatch.setattr(
        h5py.File, "__init__", lambda self, name, *args: (opened.append(name), init(self, name, *args))[1]
    )
    assert sum(len(batch.image) for _ in range(3) for batch in loader) == 18
    assert len([name for name in opened if hasattr(name, "read")]) == 2


def test_all_splits_and_modules_share_one_limit_on_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr("datamodules.core.hdf5.files._OPEN_FILES", 4)
    monkeypatch.setattr("datamodules.core.hdf5.files.files_to_keep", lambda: 8)
    monkeypatch.setattr("datamodules.core.runtime.lru.OPEN_FILES._limit", 8)
    for number in range(2, 8):
        shutil.copy(write(tmp_path) / "preprocessed_data-0_p0.h5", tmp_path / f"{number}.h5")
    modules = [module("hdf5_segmentation", tmp_path, val_fraction=0.5, use_worker_cache=False) for _ in range(2)]
    assert sum(len(everything(dm, split)[0]) for dm in modules for split in ("train", "val")) == 48
    assert sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()) == 4


def test_a_rewritten_file_is_an_error_until_the_next_setup(tmp_path):
    dm = module("hdf5_segmentation", write(tmp_path / "data"), num_workers=0)
    assert np.array_equal(everything(dm)[0], IMAGES)
    write(tmp_path / "data", images=IMAGES // 2)
    module("hdf5_segmentation", tmp_path / "data").setup("fit")  # Another module's look at the files is its own.
    with pytest.raises(DataError, match=r"\.h5 has changed since it was listed"):
        everything(dm)
    dm.setup("fit")
    assert np.array_equal(everything(dm)[0], IMAGES // 2)
    del dm
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path / "data"))]


def link_elsewhere(file):
    del file["example_1"]
    file["example_1"] = h5py.ExternalLink("preprocessed_data-0_p0.h5", "/example_0")


def replace(name, **options):
    def edit(file):
        del file[name]
        if options:
            file.create_dataset(name, **options)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: file.attrs.pop("n_examples"), "n_examples"),
        (lambda file: file.attrs.update(n_examples=10**12), "claims n_examples"),
        (link_elsewhere, "other files"),
        (replace("example_1/label"), "example_1/label"),
        (replace("example_1/label", data=LABELS[0, :4]), "is 8x10, but its mask .* is 4x10"),
        (replace("example_1/label", data=LABELS[0] * 7), "has the label 7"),
        (replace("example_1/label", data=LABELS[0] / 2), "has the label 0.5"),
        (replace("example_1/label", data=np.full((8, 10), -2)), "has the label -2 "),
        (replace("example_1/label", data=LABELS[0] << 16), "has the label 65536,"),
        (replace("example_1/label", data=np.full((8, 10), 0.5)), "has the label 0.5"),
        (replace("example_1/label", data=np.ones((2, 8, 10))), "not one-hot"),
        (replace("example_1/image", data=IMAGES[0].T), "has 10 channels"),
        (replace("example_1/image", shape=(3, 10**6, 10**6), dtype="u1", chunks=(1, 8, 8)), "max_pixels"),
        (replace("example_1/image", shape=(3, 8, 10), dtype="u1", external=[("other.raw", 0, 240)]), "other files"),
    ],
)
def test_faults_name_their_file(tmp_path, edit, message):
    with h5py.File(write(tmp_path) / "preprocessed_data-1_p0.h5", "r+") as file:
        edit(file)
    with pytest.raises(DataError, match=rf"data-1_p0\.h5.*{message}"):
        everything(module("hdf5_segmentation", tmp_path, num_classes=2))


@pytest.mark.parametrize(
    ("name", "loss", "label"),
    [("cityscapes", "ssce", ((16, 24), np.int32)), ("severstal", "bce", ((1, 16, 24), np.float32))],
)
def test_an_export_is_in_modelzoos_format_and_reads_back(tmp_path, name, loss, label):
    original = module(name, "demo", loss=loss, image_shape=(16, 24, 1))
    counts = export_hdf5(
        original, tmp_path, splits=["train", "val"], examples_per_file=2 if name == "cityscapes" else 50
    )
    assert counts == {"train": len(original.train_dataset), "val": len(original.val_dataset)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["eval_input", "train_input"]
    with h5py.File(min((tmp_path / "train_input").iterdir())) as file:
        assert file.attrs["n_examples"] == len(file)
        assert [(part.shape, part.dtype) for part in file["example_1"].values()] == [((1, 16, 24), np.uint8), label]
    copy = module("hdf5_segmentation", tmp_path, loss=loss)
    assert copy.class_names == original.class_names
    assert all(map(torch.equal, everything(copy, "val"), everything(original, "val")))


def test_an_export_overwrites_nothing_and_stays_out_of_the_data(tmp_path):
    dm = module("hdf5_segmentation", write(tmp_path / "train_input"))
    for folder, message in ((tmp_path, "exists"), (tmp_path / "train_input" / "out", "inside the dataset")):
        with pytest.raises(ConfigError, match=message):
            dm.export(folder)
    with pytest.raises(ConfigError, match="2-D"):
        module("skm_tea", "demo").export(tmp_path / "volumes")


def test_an_archive_with_a_folder_of_files_is_read(tmp_path):
    write(tmp_path / "examples")
    shutil.make_archive(tmp_path / "data/all", "zip", tmp_path, "examples")
    assert np.array_equal(everything(module("hdf5_segmentation", tmp_path / "data"))[0], IMAGES)


@pytest.mark.parametrize("stored", ["ssce", "bce"])
def test_black_and_white_labels_are_not_taken_for_background_and_void(tmp_path, stored):
    with pytest.raises(DataError, match=r"label, hold only 0 and 255.*num_classes"):
        module("hdf5_segmentation", write(tmp_path, FORMATS[stored] * 255)).setup("fit")
    assert np.array_equal(everything(module("hdf5_segmentation", tmp_path, num_classes=2))[1], LABELS * 255)
