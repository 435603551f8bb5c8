"""Where a test's name ends in numbers, those are complaints about other loaders in docs/storage.md."""

import io
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import datamodules
from datamodules.cli import main
from datamodules.core.storage import StorageError, storage
from datamodules.errors import ConfigError, DataError, MissingDataError, NoLabelsError
from tests.storage.helpers import batches, class_files, encoded, images, write
from tests.support import Recorder, quiet_trainer, same

COUNT = 12
PICTURES = {split: [encoded(first + n) for n in range(COUNT)] for split, first in (("train", 0), ("val", 50))}
LABELS = [number // 4 for number in range(COUNT)]
NAMES = ["zebra", "ant", "moth"]


def write_tar(path, samples, first=0):
    import webdataset

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, webdataset.TarWriter(file, mtime=0.5) as writer:
        for number, sample in enumerate(samples, first):
            writer.write({"__key__": f"{number:05}", **sample})
    return path


def write_parquet(path, columns, **options):
    import datasets

    kinds = {"label": datasets.ClassLabel(names=NAMES), "image": datasets.Image(), "annotation": datasets.Image()}
    values = {
        name: own if name == "label" else [{"bytes": b, "path": "x"} for b in own] for name, own in columns.items()
    }
    dataset = datasets.Dataset.from_dict(values, datasets.Features({name: kinds[name] for name in columns}))
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.to_parquet(path, batch_size=5)
    if options:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.parquet.read_table(path), path, row_group_size=5, **options)


def write_records(path, pictures, labels):
    from tfrecord.writer import TFRecordWriter

    path.parent.mkdir(parents=True, exist_ok=True)
    writer = TFRecordWriter(str(path))
    for picture, label in zip(pictures, labels, strict=True):
        writer.write({"image/encoded": (picture, "byte"), "image/class/label": (label, "int"), "x": (0.5, "float")})
    writer.close()


def write_shards(folder, kind):
    for split, pictures in PICTURES.items():
        for shard, rows in enumerate((slice(0, 9), slice(9, COUNT))):
            own, labels = pictures[rows], LABELS[rows]
            if kind == "tar":
                samples = [
                    {"jpg": p, "cls": label, "pyd": b"not a pickle"} for p, label in zip(own, labels, strict=True)
                ]
                write_tar(folder / f"{split}-{shard:04}.tar", samples, rows.start)
            elif kind == "tfrecord":
                write_records(folder / f"{split}-{shard:05}-of-00002", own, [label + 1 for label in labels])
            else:
                options = {"compression": kind} if kind != "parquet" else {}
                path = folder / f"data/{split}-{shard:05}-of-00002.parquet"
                write_parquet(path, {"image": own, "label": labels}, **options)
    return folder


def plain(folder):
    return write(folder, {f"{s}/{LABELS[n]}/{n:02}.jpg": own[n] for s, own in PICTURES.items() for n in range(COUNT)})


@pytest.mark.parametrize("kind", ["tar", "parquet", "snappy", "none", "tfrecord"])
def test_shards_give_the_folders_batches(tmp_path, server, backend, kind):
    folder, expected = write_shards(tmp_path / "d", kind), batches(images(plain(tmp_path / "p"), backend=backend))
    pattern = {"tar": "{train,val}-{0000..0001}.tar", "tfrecord": "*-of-*"}.get(kind, "data/*.parquet")
    for data_dir in (folder, f"{folder}/{pattern}", f"{server.url}/d/{pattern}"):
        assert same(batches(module := images(data_dir, backend=backend)), expected)
    assert module.class_names == {"tar": ["0", "1", "2"], "tfrecord": ["1", "2", "3"]}.get(kind, NAMES)
    assert len(batches(images(folder, "simclr", backend=backend))[0]) == 3


def test_numbers_are_kept_and_not_sorted_as_text(tmp_path):
    path = write_tar(tmp_path / "a.tar", [{"png": encoded(n, "PNG"), "json": {"label": n}} for n in (10, 2, 0)])
    module = images(path, val_fraction=0)
    assert module.source("train").labels.tolist() == [10, 2, 0] and module.num_classes == 11


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_masks_in_shards(tmp_path, backend, kind):
    masks = []
    for seed in range(COUNT):
        Image.fromarray(np.random.default_rng(seed).integers(0, 3, (24, 24), np.uint8)).save(out := io.BytesIO(), "PNG")
        masks.append(out.getvalue())
    for split, pictures in PICTURES.items():
        write(tmp_path / "p" / split / "images", {f"{n:02}.jpg": content for n, content in enumerate(pictures)})
        write(tmp_path / "p" / split / "masks", {f"{n:02}.png": content for n, content in enumerate(masks)})
        if kind == "tar":
            write_tar(
                tmp_path / f"d/{split}-0.tar", [{"jpg": p, "seg.png": m} for p, m in zip(pictures, masks, strict=True)]
            )
        else:
            write_parquet(tmp_path / f"d/{split}.parquet", {"image": pictures, "annotation": masks})
    found = (datamodules.create("mask_folder", data_dir=tmp_path / n, batch_size=4, backend=backend) for n in "pd")
    assert same(*map(batches, found))


def test_use_tfrecords_chooses_between_two_copies(tmp_path):
    """The names are those that sota_imagenet writes, and so are the labels, which count from 0."""
    write(tmp_path, class_files(2))
    with pytest.raises(ConfigError, match="no TFRecords"):
        images(tmp_path, use_tfrecords=True).setup()
    for split, pictures in PICTURES.items():
        write_records(tmp_path / f"{split}_records/{split}-0-1.tfrecord", pictures, LABELS)
        write(tmp_path / f"{split}_indexes", {f"{split}-0-1.idx": b"0 12\n"})
    assert len(images(tmp_path).source("train")) == 4
    assert images(tmp_path, use_tfrecords=True).source("val").labels.tolist() == LABELS


def test_tfrecords_may_be_named_as_the_object_detection_api_names_them(tmp_path):
    write_records(tmp_path / "train.tfrecord", PICTURES["train"], LABELS)
    write_records(tmp_path / "validation.record", PICTURES["val"], LABELS[::-1])
    assert images(tmp_path).source("val").labels.tolist() == LABELS[::-1]


def test_timms_description_is_followed_and_checked(tmp_path):
    for name, first in (("a", 0), ("b", 9)):
        write_tar(
            tmp_path / f"{name}.tar",
            [{"jpg": encoded(first + n), "cls": n, "json": {"real_label": 1 - n}} for n in range(3)],
        )
    splits = {
        "train": {"filenames": ["a.tar"], "shard_lengths": [3]},
        "validation": {"filenames": ["b.tar"], "shard_lengths": [3], "alt_label": "real_label"},
    }
    (tmp_path / "_info.json").write_text(json.dumps({"splits": splits}))
    assert [images(tmp_path).source(split).labels.tolist() for split in ("train", "val")] == [[0, 1, 2], [1, 0]]
    splits["train"]["shard_lengths"] = [4]
    (tmp_path / "_info.json").write_text(json.dumps({"splits": splits}))
    with pytest.raises(DataError, match=r"has 3 samples, but its _info\.json says 4"):
        images(tmp_path).setup()
    (tmp_path / "a.tar").unlink()
    with pytest.raises(MissingDataError, match=r"lists a\.tar, which is missing"):
        images(tmp_path).setup()


@pytest.mark.dali
def test_dalis_index_spares_the_scan_unless_it_is_stale(tmp_path, monkeypatch):
    from datamodules.core.storage.containers import opener

    path = write_tar(tmp_path / "a.tar", [{"jpg": p, "cls": n} for p, n in zip(PICTURES["train"], LABELS, strict=True)])
    subprocess.run([sys.executable, Path(sys.executable).with_name("wds2idx"), path, tmp_path / "a.idx"], check=True)
    with monkeypatch.context() as patch:
        patch.delitem(opener._SCANS, "tar")
        source = images(path, val_fraction=0).source("train")
        assert source.labels.tolist() == LABELS and storage.read(source.files(5)[0]) == PICTURES["train"][5]
    write_tar(path, [{"jpg": picture, "cls": 7} for picture in PICTURES["val"][:5]])
    assert images(path, val_fraction=0).source("train").labels.tolist() == [7] * 5


def test_no_sample_or_shard_vanishes(tmp_path):
    whole = [{"jpg": encoded(n), "cls": n} for n in range(3)]
    for lacking, cause in (({"cls": 1}, "no image"), ({"jpg": encoded(9)}, "no class")):
        path = write_tar(tmp_path / "a/train-0.tar", [*whole, lacking])
        with pytest.raises(DataError, match=f"'00003' has {cause}"):
            images(path).setup()
        assert len(images(path, on_error="skip", val_fraction=0).source("train").skipped) == 1
    with pytest.raises(MissingDataError, match=r"train-1\.tar' does not exist"):
        images(f"{tmp_path}/a/train-{{0..1}}.tar").setup()
    write_parquet(tmp_path / "b/train.parquet", {"image": [encoded(0), None], "label": [0, 1]})
    with pytest.raises(DataError, match="'0000001' has no image"):
        images(tmp_path / "b").setup()
    for kind, name in (("tfrecord", "train-00001-of-00002"), ("parquet", "data/train-00001-of-00002.parquet")):
        path = write_shards(tmp_path / kind, kind) / name
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(DataError, match=f"Cannot read {path}"):
            images(tmp_path / kind).setup()


def test_an_unlabelled_test_split_serves_prediction(tmp_path):
    write_parquet(
        write_shards(tmp_path, "parquet") / "data/test-00000-of-00001.parquet", {"image": [encoded(99)], "label": [-1]}
    )
    with pytest.raises(NoLabelsError):
        images(tmp_path).setup("test")
    assert [len(images(tmp_path).source(split)) for split in ("train", "predict")] == [COUNT, 1]


def test_one_changed_label_shows_that_an_index_is_stale(tmp_path):
    samples = [{"jpg": encoded(n), "cls": n % 2} for n in range(40)]
    assert main(["index", "imagenet", f"data.data_dir={write_tar(tmp_path / 'a.tar', samples)}"]) == 0
    samples[20]["cls"] = 1
    with pytest.raises(StorageError, match="datamodules index"):
        batches(images(write_tar(tmp_path / "a.tar", samples), drop_last=False))


def test_uneven_shards_give_ranks_equal_and_distinct_batches_with_any_workers_1_3(tmp_path):
    folder = write_shards(tmp_path, "tar")
    for workers in (0, 1, 5):
        loaders = [images(folder, batch_size=2, num_workers=workers).train_dataloader().shard(r, 3) for r in range(3)]
        shares = [[batch.index.tolist() for batch in loader] for loader in loaders]
        assert list(map(len, shares)) == [2, 2, 2]
        assert sorted(np.ravel(shares)) == list(range(COUNT))


def test_a_trainer_sees_each_sample_once_and_resumes_exactly_2_4_5(tmp_path, server):
    write_shards(tmp_path / "d", "tar")

    def fit(steps, **options):
        (trainer := quiet_trainer(max_steps=steps, limit_val_batches=0)).fit(
            model := Recorder(), images(f"{server.url}/d"), **options
        )
        return trainer, model.trained

    whole = fit(6)[1]
    assert sorted(index for batch in whole[:3] for index in batch[-1]) == list(range(COUNT))
    fit(4)[0].save_checkpoint(tmp_path / "4.ckpt")
    assert fit(6, ckpt_path=tmp_path / "4.ckpt")[1] == whole[4:]


def test_sorted_shards_are_shuffled_globally_and_one_shard_keeps_every_worker_busy_6_7(tmp_path, monkeypatch):
    for shard in range(8):
        write_tar(tmp_path / f"a/train-{shard}.tar", [{"jpg": PICTURES["train"][0], "cls": shard}] * 16)
    assert len(next(iter(images(tmp_path / "a", batch_size=48).train_dataloader())).target.unique()) == 8
    readers, read, together = set(), storage.read, threading.Barrier(3, timeout=20)

    def noted(path, *span):
        if (name := threading.current_thread().name).startswith("datamodules") and name not in readers:
            readers.add(name), together.wait()
        return read(path, *span)

    loader = images(tmp_path / "a/train-0.tar", num_workers=3, batch_size=12, classes=["0"], use_worker_cache=False)
    monkeypatch.setattr(storage, "read", noted)
    next(iter(loader.train_dataloader()))
    assert len(readers) == 3


def test_compressed_parquet_is_read_though_the_cache_has_no_room(tmp_path, caplog):
    folder = write_shards(tmp_path / "d", "snappy")
    assert same(batches(images(folder, cache_size=2000)), batches(images(folder, cache_dir=tmp_path / "roomy")))
    assert caplog.text.count("no room to unpack") == 1


def write_rows(path, **columns):
    """`PICTURES["train"]`, with columns that are each a list, or a list and its class names."""
    import datasets

    values = {name: own[0] if isinstance(own, tuple) else own for name, own in columns.items()}
    dataset = datasets.Dataset.from_dict({"image": [{"bytes": b, "path": "x"} for b in PICTURES["train"]], **values})
    dataset = dataset.cast_column("image", datasets.Image())
    for name, own in columns.items():
        if isinstance(own, tuple):
            dataset = dataset.cast_column(name, datasets.ClassLabel(names=own[1]))
    dataset.to_parquet(path)


@pytest.mark.parametrize("name", ["label", "target"])
def test_a_label_column_wins_over_another_class_label(tmp_path, name):
    write_rows(tmp_path / "train.parquet", source=([0, 1] * 6, ["web", "camera"]), **{name: LABELS})
    assert images(tmp_path, val_fraction=0).source("train").labels.tolist() == LABELS


@pytest.mark.parametrize("kind", ["text", "numbers", "tar", "tfrecord"])
def test_samples_that_name_an_evaluation_split_are_not_trained_on(tmp_path, kind):
    from tfrecord.writer import TFRecordWriter

    names = ["train", "restval", "valid", "test"]
    rows = list(zip(PICTURES["train"], LABELS, names * 3, strict=True))
    if kind == "tar":
        write_tar(tmp_path / "train-0.tar", [{"jpg": p, "cls": n, "json": {"split": s}} for p, n, s in rows])
    elif kind == "tfrecord":
        writer = TFRecordWriter(str(tmp_path / "all.tfrecord"))
        for picture, label, split in rows:
            writer.write({"image": (picture, "byte"), "label": (label, "int"), "split": (split.encode(), "byte")})
        writer.close()
    else:
        column = names * 3 if kind == "text" else ([0, 1, 2, 3] * 3, names)
        write_rows(tmp_path / "train.parquet", species=(LABELS, NAMES), split=column)
    for split, own in {"train": names[:2], "val": ["valid"], "test": ["test"]}.items():
        source = images(tmp_path).source(split)
        found = [storage.read(source.files(row)[0]) for row in range(len(source))]
        assert found == [picture for picture, _, name in rows if name in own]


@pytest.mark.parametrize("part", ["json", "meta.json", "output.cls"])
def test_folders_in_keys_are_not_classes(tmp_path, part):
    stored = LABELS if part.endswith("cls") else [{"label": label} for label in LABELS]
    samples = [{"__key__": f"{'xy'[n // 6]}/{n:02}", "jpg": encoded(n), part: stored[n]} for n in range(COUNT)]
    write_tar(tmp_path / "train-0000.tar", samples)
    assert images(tmp_path, val_fraction=0).source("train").labels.tolist() == LABELS


def test_an_index_made_beside_dalis_shows_a_changed_label(tmp_path):
    import tarfile

    samples = [{"jpg": encoded(n), "cls": n % 2} for n in range(40)]
    with tarfile.open(path := write_tar(tmp_path / "a.tar", samples)) as tar:
        cells = [f"{member.name[-3:]} {member.offset_data} {member.size} {member.name}" for member in tar]
    (tmp_path / "a.idx").write_text("\n".join(["v1.2 40", *(" ".join(cells[n : n + 2]) for n in range(0, 80, 2))]))
    images(path).setup()
    assert main(["index", "imagenet", f"data.data_dir={path}"]) == 0
    samples[20]["cls"] = 1
    with pytest.raises(StorageError, match="datamodules index"):
        batches(images(write_tar(path, samples), drop_last=False))


def test_a_table_labels_the_images_in_numbered_tars_and_is_needed_for_them(tmp_path):
    write_tar(tmp_path / "part-0.tar", [{"jpg": picture} for picture in PICTURES["train"]])
    with pytest.raises(DataError, match="table"):
        datamodules.create("table", data_dir=tmp_path, val_fraction=0).setup("fit")
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{n:05},{label}\n" for n, label in enumerate(LABELS)))
    module = datamodules.create("table", data_dir=tmp_path, val_fraction=0)
    assert [int(target) for _, target in module.train_dataset] == LABELS
