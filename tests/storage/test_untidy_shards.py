"""Shards and zips as other programs write them."""

import io
import struct
import zipfile
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import datamodules
from datamodules.cli import main
from datamodules.core.storage import storage
from datamodules.errors import DataError
from tests.storage.helpers import batches, class_files, encoded, images, write
from tests.storage.test_shards import COUNT, LABELS, NAMES, PICTURES, write_rows, write_tar
from tests.support import same

JPEGS = PICTURES["train"]


def mask(seed):
    Image.fromarray(np.random.default_rng(seed).integers(0, 3, (24, 24), np.uint8)).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


MASKS = list(map(mask, range(COUNT)))


def write_shard(folder, kind, **columns):
    from tfrecord.writer import TFRecordWriter

    folder.mkdir(exist_ok=True)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if kind == "parquet":
        pd.DataFrame(columns).to_parquet(folder / "train-0.parquet")
    elif kind == "tar":
        write_tar(folder / "train-0.tar", rows)
    elif kind == "json":
        write_tar(folder / "train-0.tar", [{"jpg": row.pop("image"), "json": row} for row in rows])
    else:
        writer = TFRecordWriter(str(folder / "train.tfrecord"))
        for row in rows:
            writer.write({name: (value, "int" if isinstance(value, int) else "byte") for name, value in row.items()})
        writer.close()
    return folder


def contents(source):
    return [storage.read(source.files(row)[0]) for row in range(len(source))]


def segmented(folder, **fields):
    return batches(datamodules.create("mask_folder", data_dir=folder, batch_size=4, val_fraction=0, **fields))


@pytest.mark.parametrize("kind", ["parquet", "json", "tfrecord"])
def test_letter_case_does_not_hide_a_split_or_a_label(tmp_path, kind):
    splits = [name.encode() if kind == "tfrecord" else name for name in ["train", "val", "test"] * 4]
    source = images(write_shard(tmp_path, kind, image=JPEGS, Label=LABELS, Split=splits)).source("train")
    assert contents(source) == JPEGS[::3] and source.labels.tolist() == LABELS[::3]


@pytest.mark.parametrize("present", [0, 4])
def test_a_file_that_begins_without_images_does_not_vanish(tmp_path, present):
    write_shard(tmp_path, "parquet", image=JPEGS, label=LABELS)
    table = pa.table(
        {"image": pa.array([None, None, *PICTURES["val"][:present]], pa.binary()), "label": [0] * (2 + present)}
    )
    pq.write_table(table, tmp_path / "train-1.parquet", row_group_size=2)
    with pytest.raises(DataError, match="has no image"):
        images(tmp_path).setup()
    source = images(tmp_path, val_fraction=0, on_error="skip").source("train")
    assert len(source) == COUNT + present and len(source.skipped) == 2


@pytest.mark.parametrize("kind", ["parquet", "json"])
@pytest.mark.parametrize(("form", "missing"), [(float, float("nan")), (str, "")])
def test_labels_of_which_one_is_missing(tmp_path, kind, form, missing):
    write_shard(tmp_path, kind, image=JPEGS, label=[*map(form, LABELS[:-1]), missing])
    with pytest.raises(DataError, match="11' has no class"):
        images(tmp_path).setup()
    assert images(tmp_path, val_fraction=0, on_error="skip").source("train").labels.tolist() == LABELS[:-1]


def test_scores_are_a_fault_only_where_classes_are_needed(tmp_path):
    write_shard(tmp_path, "parquet", image=JPEGS, target=[number / 2 for number in range(COUNT)])
    with pytest.raises(DataError, match="not one class"):
        images(tmp_path).setup()
    assert images(tmp_path, "simclr", val_fraction=0).source("train").labels.tolist() == [-1] * COUNT


def test_several_columns_of_classes_are_named(tmp_path):
    write_rows(tmp_path / "train.parquet", artist=(LABELS, NAMES), genre=(LABELS[::-1], NAMES))
    with pytest.raises(DataError, match=r"\(artist, genre\).*rename_column"):
        images(tmp_path).setup()
    assert contents(images(tmp_path, "simclr", val_fraction=0).source("train")) == JPEGS


@pytest.mark.parametrize(
    ("kind", "image", "name", "fields"),
    [
        ("tar", "jpg", "png", {}),
        ("tar", "image", "mask", {}),
        ("tfrecord", "image", "label", {}),
        ("tfrecord", "img", "annotation", {}),
        ("tfrecord", "image_raw", "truth/png", {"masks_dir": "truth/png"}),
    ],
)
def test_images_beside_masks_serve_both_tasks(tmp_path, kind, image, name, fields):
    shards = write_shard(tmp_path / "d", kind, **{image: JPEGS, name: MASKS})
    assert same(segmented(shards, **fields), segmented(write_shard(tmp_path / "p", "parquet", image=JPEGS, mask=MASKS)))
    source = images(shards, "simclr", val_fraction=0).source("train")
    assert contents(source) == JPEGS and source.labels.tolist() == [-1] * COUNT


def test_a_misspelt_masks_dir_does_not_choose_other_masks(tmp_path):
    write_shard(tmp_path, "parquet", image=JPEGS, mask=MASKS, parts=MASKS[::-1])
    with pytest.raises(DataError, match=r"no picture called 'part'.*masks_dir"):
        segmented(tmp_path, masks_dir="part")
    assert not same(segmented(tmp_path), segmented(tmp_path, masks_dir="parts"))


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
@pytest.mark.parametrize("kind", ["tar", "parquet", "tfrecord"])
def test_a_table_predicts_on_shards(tmp_path, kind, task):
    table = "id,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(LABELS))
    write(tmp_path / "d", {f"{n}.jpg": encoded(n) for n in range(COUNT)} | {"labels.csv": table.encode()})
    shards = write_shard(tmp_path / "p", kind, image=PICTURES["val"], mask=MASKS, cls=list(range(COUNT)))
    module = images(tmp_path / "d", "table", predict_dir=shards, task=task)
    assert contents(module.source("predict")) == PICTURES["val"]
    assert sum(len(batch[0]) for batch in module.predict_dataloader()) == COUNT


def test_index_says_why_a_compressed_tar_has_none(tmp_path, capsys):
    assert main(["index", "imagenet", f"data.data_dir={write(tmp_path / 'a.tar.gz', class_files(2))}"]) == 0
    assert "not compressed" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("top", ["", "pets/"])
def test_different_files_of_one_name_in_a_zip(tmp_path, top):
    files = {top + name: content for name, content in (class_files(4) | {"README": b"a"}).items()}
    with zipfile.ZipFile(path := write(tmp_path / "a.zip", files), "a") as out:
        out.writestr(f"{top}README", b"b")
        out.writestr(same_again := f"{top}train/cat/0.jpg", files[same_again])
        out.writestr(f"{top}train/dog/0.jpg", encoded(99))
    with pytest.raises(DataError, match=r"dog/0\.jpg is the name of several"):
        images(path).setup()
    assert len(images(path, exclude="train/dog/0.jpg").source("train")) == 7


def test_names_in_a_code_page_of_windows(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as out:
        out.writestr("caf#/0.jpg", JPEGS[0])
        entry, name = zipfile.ZipInfo("cat/0.jpg"), "猫/0.jpg".encode()
        entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, zlib.crc32(b"cat/0.jpg")) + name
        out.writestr(entry, JPEGS[1])
    path.write_bytes(path.read_bytes().replace(b"caf#/", b"caf\x82/"))
    with zipfile.ZipFile(path) as written:
        assert images(path, val_fraction=0).class_names == [name.split("/")[0] for name in written.namelist()]
