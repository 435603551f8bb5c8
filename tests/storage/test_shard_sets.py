"""Shards that disagree with each other or with their names, and shards whose content is not read."""

import base64
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datamodules
from datamodules.errors import ConfigError, DataError
from tests.storage.helpers import images, write
from tests.storage.test_shards import LABELS, write_tar
from tests.storage.test_untidy_shards import JPEGS, contents, segmented, write_shard


def labelled(keys, first=0):
    pairs = zip(keys, JPEGS[first:], strict=False)
    return {key + ending: content for key, jpeg in pairs for ending, content in ((".jpg", jpeg), (".cls", b"0"))}


def write_table(path, names=None):
    table = pa.table({"image": JPEGS[:2], "label": [0, 1]})
    features = {"label": {"_type": "ClassLabel", "names": names}} if names else {}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


@pytest.mark.parametrize("key", ["{}/train/{}", "pets/pets_{}/{}", "{}_{}"])
def test_splits_in_keys_are_kept_unless_the_shard_names_one(tmp_path, key):
    members = labelled([key.format(split, n) for n, split in enumerate(["train", "val", "test"] * 4)])
    module = images(write(tmp_path / "a/shard-0.tar", members).parent)
    for first, split in enumerate(["train", "val", "test"]):
        assert contents(module.source(split)) == JPEGS[first::3]
    assert contents(images(write(tmp_path / "train-0.tar", members), val_fraction=0).source("train")) == JPEGS


def test_a_split_in_a_key_is_kept_wherever_the_key_stands(tmp_path):
    write(tmp_path / "shard-0.tar", labelled(["x1", "val_0", "test_tube_2", "test_3"]))
    module = images(tmp_path)
    assert [contents(module.source(split)) for split in ("train", "val", "test")] == [
        [JPEGS[0], JPEGS[2]],
        [JPEGS[1]],
        [JPEGS[3]],
    ]


def test_a_shard_of_test_keys_is_not_trained_on(tmp_path):
    write(tmp_path / "0.tar", labelled(["train/0", "train/1"]))
    write(tmp_path / "1.tar", labelled(["test/0", "test/1"], 2))
    assert contents(images(tmp_path, val_fraction=0).source("train")) == JPEGS[:2]


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_sample_of_links_does_not_vanish(tmp_path, kind):
    with tarfile.open(write(tmp_path / "train-0.tar", labelled(["a", "b"])), "a") as shard:
        for ending in (".jpg", ".cls"):
            link = tarfile.TarInfo(f"c{ending}")
            link.type, link.linkname = kind, f"a{ending}"
            shard.addfile(link)
    with pytest.raises(DataError, match=r"'c\.jpg' as a link"):
        images(tmp_path).source("train")


def test_a_dot_in_a_key_does_not_hide_a_sample(tmp_path):
    with pytest.raises(DataError, match="first dot"):
        images(write(tmp_path / "train-0.tar", labelled(["a", "a.v2", "b"]))).source("train")


def test_a_class_without_a_number_is_a_fault_of_every_split_that_has_it(tmp_path):
    for name, names in (("train-0", ["dog", "cat"]), ("train-1", None), ("test-0", None)):
        write_table(tmp_path / f"{name}.parquet", names)
    with pytest.raises(DataError, match=r"train-1.*in one way"):
        images(tmp_path, val_fraction=0).source("train")


def test_training_shards_number_the_classes(tmp_path):
    write_table(tmp_path / "train-0.parquet", ["dog", "cat"])
    write_table(tmp_path / "test-0.parquet", ["cat", "dog"])
    module = images(tmp_path, val_fraction=0)
    assert [module.source(split).labels.tolist() for split in ("train", "test")] == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("names", "warns"), [(["0-of-2", "1-of-2"], False), (["0-of-3", "2-of-3"], True), (["0-of-1-a", "0-of-1-b"], True)]
)
def test_a_missing_or_stale_shard_is_announced(tmp_path, caplog, names, warns):
    for name in names:
        write_table(tmp_path / f"train-{name}.parquet")
    images(tmp_path, val_fraction=0).source("train")
    assert ("missing or repeated" in caplog.text) == warns


@pytest.mark.parametrize("is_joined", [True, False])
def test_a_tar_that_goes_on_after_its_end(tmp_path, is_joined):
    content = (path := write(tmp_path / "train-0.tar", labelled("ab"))).read_bytes()
    path.write_bytes(content + (content if is_joined else bytes(3 << 20)))
    with pytest.raises(DataError, match="after its end"):
        images(tmp_path).source("train")


@pytest.mark.parametrize(
    ("kind", "image"), [("parquet", base64.b64encode(JPEGS[0]).decode()), ("parquet", [1, 2]), ("tfrecord", bytes(48))]
)
def test_images_that_are_not_encoded_files(tmp_path, kind, image):
    folder = write_shard(tmp_path, kind, image=[image] * len(LABELS), label=LABELS)
    for data_dir in (folder, next(folder.iterdir())):
        with pytest.raises(DataError, match="base64 or raw pixels"):
            images(data_dir).source("train")


def test_masks_as_arrays(tmp_path):
    write_tar(tmp_path / "train-0.tar", [{"jpg": jpeg, "mask.npy": b"array"} for jpeg in JPEGS])
    with pytest.raises(DataError, match=r"'mask\.npy' are not read"):
        segmented(tmp_path)


@pytest.mark.parametrize("name", ["chat", "preference", "gpt_hdf5"])
def test_a_pattern_of_plain_files_is_not_called_missing(tmp_path, name):
    write(tmp_path, {"a.jsonl": b"{}"})
    with pytest.raises(ConfigError, match="archives and shards"):
        _ = datamodules.create(name, data_dir=f"{tmp_path}/*.jsonl").roots


def test_a_pattern_says_what_it_passes_over(tmp_path, caplog):
    write(tmp_path, {"a.parquet": b"", "a.idx": b"", "b.jsonl": b"{}"})
    assert len(datamodules.create("chat", data_dir=f"{tmp_path}/*").roots) == 1
    assert "b.jsonl are not read" in caplog.text
