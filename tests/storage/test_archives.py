import io
import tarfile
import zipfile

import numpy as np
import pytest

import datamodules
from datamodules.core.storage import StorageError, storage
from datamodules.errors import DataError
from tests.storage.helpers import batches, below, class_files, encoded, files_of, images, write
from tests.support import first_batches, same

FILES = class_files()


@pytest.mark.parametrize("name", ["a.zip", "stored.zip", "a.tar", "a.tar.gz", "a.tar.xz"])
def test_an_archive_gives_the_folders_batches_and_takes_its_checkpoint(tmp_path, name):
    folder, archive = write(tmp_path / "plain", FILES), write(tmp_path / "packed" / name, FILES | {"README": b"x"})
    expected = batches(images(folder))
    assert same(batches(images(archive)), expected) and same(batches(images(archive.parent)), expected)
    first, second = images(folder).train_dataloader(), images(archive).train_dataloader()
    for number, _ in enumerate(first):
        if number == 1:
            second.load_state_dict(first.state_dict())
    assert same(list(second), expected[0][2:])


@pytest.mark.parametrize(
    "name", ["gpt_hdf5", "gpt_text", "hdf5_segmentation", "inria", "severstal", "skm_tea", "smallnorb"]
)
def test_every_module_reads_a_zip(tmp_path, name):
    def first(data_dir):
        fields = type(demo).demo_defaults | {"data_dir": data_dir, "num_workers": 0, "use_worker_cache": False}
        return first_batches(datamodules.create(name, **fields).train_dataloader(), 1)

    demo = datamodules.create(name, data_dir="demo")
    assert same(first(write(tmp_path / "stored.zip", files_of(demo.roots[0]))), first(demo.roots[0]))


def test_cityscapes_two_zips_are_one_dataset(tmp_path):
    folder = datamodules.create("cityscapes", data_dir="demo").roots[0]
    files = files_of(folder)
    zips = [
        write(tmp_path / f"{top}_trainvaltest.zip", {n: files[n] for n in files if n.startswith(top)} | {"README": b""})
        for top in ("leftImg8bit", "gtFine")
    ]

    def first(data_dir):
        module = datamodules.create("cityscapes", data_dir=data_dir, image_shape=[16, 32], batch_size=4)
        return module.source("train").fingerprint, first_batches(module.train_dataloader(), 2)

    expected = first(folder)
    for found in (first(zips), first(tmp_path)):
        assert found[0] == expected[0] and same(found[1], expected[1])


def test_imagenets_tars_and_devkit(tmp_path):
    from scipy.io import savemat

    files = class_files(4, ("train",), ("n01", "n02"))
    val = {f"ILSVRC2012_val_{number:08}.JPEG": encoded(100 + number) for number in (3, 1, 2)}
    truth = {1: "n02", 2: "n01", 3: "n02"}
    plain = files | {f"val/{truth[int(name[-6])]}/{name}": content for name, content in val.items()}
    inner = {f"{n}.tar": write(tmp_path / f"{n}.tar", below(files, f"train/{n}/")).read_bytes() for n in ("n01", "n02")}
    synsets = np.array([(1, "n02", 0), (2, "n01", 0), (3, "n99", 2)], [("id", "O"), ("WNID", "O"), ("children", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    kit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n1\n"}
    downloads = tmp_path / "downloads"
    parts = [
        write(downloads / "ILSVRC2012_img_train.tar", inner),
        write(downloads / "ILSVRC2012_img_val.tar", val),
        write(downloads / "ILSVRC2012_devkit_t12.tar.gz", {f"ILSVRC2012_devkit_t12/data/{n}": kit[n] for n in kit}),
    ]
    expected = batches(images(write(tmp_path / "plain", plain)))
    assert same(batches(images(downloads)), expected) and same(batches(images(parts)), expected)
    assert same(batches(images(parts[0], val_data_dir=parts[1:])), expected)
    assert len(images(parts, "simclr").source("train")) == 8


def test_listed_archives_that_are_whole_datasets_stay_apart(tmp_path):
    sets = [class_files(4, ("",), first=first) for first in (0, 50)]
    wrapped = [{f"{name}/{path}": own[path] for path in own} for name, own in zip("xy", sets, strict=True)]
    with pytest.raises(DataError):
        images([write(tmp_path / f"{name}.zip", own) for name, own in zip("ab", wrapped, strict=True)]).setup()
    folders, zips = (
        [write(tmp_path / f"{n}{end}", own) for n, own in zip("cd", sets, strict=True)] for end in ("", ".zip")
    )
    assert same(batches(images(zips)), batches(images(folders)))


def test_an_archive_beside_folders_is_read(tmp_path):
    flat = class_files(4, ("",), ("bird", "cat", "dog"))
    write(tmp_path / "a", {name: flat[name] for name in flat if "bird" not in name})
    write(tmp_path / "a/bird.zip", below(flat, "bird/"))
    write(tmp_path / "a/code.zip", {"src/train.py": b"", "src/x.json": b"{}"})
    assert same(batches(images(tmp_path / "a")), batches(images(write(tmp_path / "b", flat))))
    write(tmp_path / "c/train", below(FILES, "train/"))
    write(tmp_path / "c/val.tar", below(FILES, "val/"))
    assert same(batches(images(tmp_path / "c")), batches(images(write(tmp_path / "d", FILES))))


def test_text_in_an_archive_beside_other_text_is_read(tmp_path):
    write(tmp_path, {"shard0.jsonl": b'{"text": "a"}\n'})
    write(tmp_path / "shard1.tar", {"shard1.jsonl": b'{"text": "b"}\n'})
    locations = datamodules.create("gpt_text", data_dir=tmp_path).splits.manifest.locations
    assert sorted(map(storage.read, locations)) == [b'{"text": "a"}\n', b'{"text": "b"}\n']


@pytest.mark.parametrize("name", ["archive.zip", "downloads/all.tar", "all.tar.gz"])
def test_an_archive_that_is_unpacked_beside_itself_counts_once_unless_only_in_part(tmp_path, name):
    write(write(tmp_path, FILES) / name, FILES | {"train/cat/last.jpg": encoded(999)})
    with pytest.raises(DataError, match=r"only in part: 'train/cat/last\.jpg'.*exclude="):
        images(tmp_path).setup()
    write(tmp_path, {"train/cat/last.jpg": encoded(999)})
    assert len(images(tmp_path).source("train")) == 17
    assert len(images(tmp_path, val_data_dir=tmp_path / "val").source("train")) == 17


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("a.zip", lambda content: content[:-30], "cut short"),
        ("a.tar", lambda content: content[:3000], "cut short"),
        ("a.tar", lambda content: content[: content.index(b"train/cat/3.jpg")], "cut short"),
        ("a.tar.gz", lambda content: content[:-300], "cut short"),
        ("a.tar", lambda content: b"<html>" * 200, "not a tar"),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, name, spoil, cause):
    path = write(tmp_path / name, FILES)
    path.write_bytes(spoil(path.read_bytes()))
    for data_dir in (path, tmp_path):
        with pytest.raises(DataError, match=rf"{name}.*{cause}"):
            images(data_dir).setup()


def test_archives_that_are_not_read_or_that_clash_are_errors(tmp_path):
    write(tmp_path / "a", FILES | {"more.7z": b"7z"})
    with pytest.raises(DataError, match=r"more\.7z.*exclude="):
        images(tmp_path / "a").setup()
    write(tmp_path / "b/one.zip", FILES), write(tmp_path / "b/two.zip", class_files(first=100))
    with pytest.raises(DataError, match="would both unpack to"):
        images(tmp_path / "b").setup()


def test_names_links_and_sizes_are_not_trusted(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="leads outside"):
        images(write(tmp_path / "in/a.tar.gz", FILES | {"../outside.jpg": b"x"})).setup()
    assert not list(tmp_path.rglob("outside.jpg"))
    with tarfile.open(
        path := write(tmp_path / "links.tar", FILES | {f"train/dog/{'é' * 90}.jpg": b"long"}), "a"
    ) as out:
        for name, target in (("again.jpg", "0.jpg"), ("out.jpg", str(write(tmp_path / "x", FILES) / "val/cat/0.jpg"))):
            link = tarfile.TarInfo(f"train/cat/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, target
            out.addfile(link)
    assert storage.read(path / "train/cat/again.jpg") == FILES["train/cat/0.jpg"]
    assert storage.read(path / f"train/dog/{'é' * 90}.jpg") == b"long"
    assert storage.find(path / "train/cat/out.jpg") is None
    for module in ("tar", "zip"):
        monkeypatch.setattr(f"datamodules.core.storage.containers.{module}.FREE_BYTES", 1 << 20)
    for name in ("bomb.tar.gz", "bomb.zip"):
        with pytest.raises(DataError, match="unpack it yourself"):
            images(write(tmp_path / name, {"cat/0.jpg": bytes(8 << 20)})).setup()
    with pytest.raises(StorageError, match="cache_size"):
        images(write(tmp_path / "b.tar.gz", FILES), cache_size=5000, cache_dir=tmp_path / "small").setup()


def test_a_damaged_member_is_a_bad_record_and_a_rewritten_archive_is_not(tmp_path):
    path = write(tmp_path / "stored.zip", FILES)
    content = bytearray(path.read_bytes())
    content[zipfile.ZipFile(path).getinfo("val/dog/1.jpg").header_offset + 700] ^= 1
    path.write_bytes(content)
    loader = images(path, on_error="skip", use_worker_cache=False).val_dataloader()
    assert sum(len(batch.index) for batch in loader) == 15 and "checksum" in loader.skipped["dog/1.jpg"]
    write(path, class_files(first=7))
    with pytest.raises(StorageError, match="was changed"):
        list(loader)


@pytest.mark.parametrize("name", ["gpt_text", "mask_folder"])
def test_an_archive_of_one_folder_stands_for_that_folder(tmp_path, name):
    """Holdouts follow paths, and a tokenizer is sought at the top, so an added folder would change the batches."""
    demo = datamodules.create(name, data_dir="demo")
    files = {f"My Data/{path}": content for path, content in files_of(demo.roots[0]).items()}
    finder = {"My Data/.DS_Store": b"\0", "__MACOSX/My Data/._.DS_Store": b"\0\5\26\7"}
    sources = [write(tmp_path / "mac.zip", files | finder), write(tmp_path / "v1.tar.gz", files)]
    if name == "mask_folder":
        parts = [dict(sorted(files.items())[first::2]) for first in range(2)]
        sources.append([write(tmp_path / f"My Data-00{n}.zip", part | finder) for n, part in enumerate(parts)])
    for data_dir in sources:
        module = datamodules.create(name, **demo.settings() | {"data_dir": data_dir})
        assert same(first_batches(module.val_dataloader(), 1), first_batches(demo.val_dataloader(), 1))
        module.teardown()


@pytest.mark.parametrize("pattern", ["pets/train/dog", "train/dog"])
def test_exclude_may_name_an_archives_one_folder_or_not(tmp_path, pattern):
    files = {f"pets/{path}": content for path, content in class_files(2, ("train",), ("cat", "dog", "emu")).items()}
    assert len(images(write(tmp_path / "a.zip", files), exclude=pattern, val_fraction=0).source("train")) == 4


def test_an_unpacking_that_stopped_late_in_a_compressed_tar_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("datamodules.core.manifest.twins._PEEKED_BYTES", 4000)
    write(tmp_path, files := class_files(4, ("train",))), write(tmp_path / "a.tar.gz", files)
    assert len(images(tmp_path, val_fraction=0).source("train")) == 8
    write(tmp_path / "a.tar.gz", files | {"train/dog/last.jpg": b"x"})
    with pytest.raises(DataError, match=r"only in part: 'train/dog/last\.jpg'"):
        images(tmp_path).setup()
