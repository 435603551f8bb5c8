import shutil
import threading

import pytest

from datamodules.cli import main
from datamodules.core.storage import StorageError, listings
from datamodules.core.storage.containers import opener
from tests.storage.helpers import batches, class_files, images, write
from tests.support import same

FILES = class_files()


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], opener._SCANS["tar"]
    monkeypatch.setitem(opener._SCANS, "tar", lambda span: scanned.append(span.path) or scan(span))
    return scanned


def test_a_tar_is_scanned_once_on_a_node_and_not_at_all_with_an_index(tmp_path, server, scans, caplog):
    path = write(tmp_path / "d/a.tar", FILES)
    expected = batches(images(path))
    assert same(batches(images(path)), expected) and len(scans) == 1
    assert main(["index", "imagenet", f"data.data_dir={server.url}/d", f"output={tmp_path}/d"]) == 0
    scans.clear()
    copy = shutil.copytree(tmp_path / "d", tmp_path / "copy")
    for data_dir in (copy, copy / "a.tar", f"{server.url}/copy/a.tar"):
        assert same(batches(images(data_dir, cache_dir=tmp_path / "other")), expected)
    assert not scans and "out of date" not in caplog.text
    write(copy / "a.tar", other := class_files(first=100))
    assert same(batches(images(copy)), batches(images(write(tmp_path / "plain", other))))
    assert len(scans) == 1 and "out of date" in caplog.text


def test_a_damaged_index_is_passed_over(tmp_path, caplog):
    path = write(tmp_path / "a.tar", FILES)
    assert main(["index", "imagenet", f"data.data_dir={path}"]) == 0
    (index := tmp_path / "datamodules.index").write_bytes(index.read_bytes()[:-40])
    assert len(images(path).source("train")) == 16 and "is damaged" in caplog.text


def test_the_command_scans_again_whatever_was_saved(tmp_path, scans):
    write(tmp_path / "d/a.tar", FILES)
    assert main(["index", "imagenet", f"data.data_dir={tmp_path}/d"]) == 0
    shutil.copytree(tmp_path / "d", tmp_path / "copy")
    assert main(["index", "imagenet", f"data.data_dir={tmp_path}/copy"]) == 0
    assert len(scans) == 2


@pytest.fixture(params=["s3", "http"])
def indexed(request, tmp_path, server, monkeypatch):
    """The fields for a folder that counts as large, with its index. Only its folders of folders are sampled."""
    monkeypatch.setattr(listings, "FEW", 7)
    folder = write(tmp_path / "bucket/d", FILES)
    fields = {"data_dir": f"{server.url}/bucket/d", "storage_options": {}}
    if request.param == "s3":
        fields = {"data_dir": "s3://bucket/d", "storage_options": server.options}
    words = [f"data.storage_options.{name}={value}" for name, value in fields["storage_options"].items()]
    assert main(["index", "imagenet", f"data.data_dir={fields['data_dir']}", f"output={folder}", *words]) == 0
    return fields


def wait_for_the_comparison():
    for thread in threading.enumerate():
        if thread.name == "storage-index":
            thread.join()


def test_a_remote_folder_starts_from_its_index(tmp_path, server, indexed, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(listings, "_THREADS", 0)
        asked = []
        server.fault = lambda _, request: asked.append(request.path)
        images(**indexed).setup()
        assert asked and not any("cat" in path or "dog" in path for path in asked)
    (module := images(**indexed)).setup()
    wait_for_the_comparison()
    assert same(batches(module), batches(images(tmp_path / "bucket/d"))) and "out of date" not in caplog.text


def test_a_new_class_is_noticed_before_the_start(tmp_path, indexed, caplog):
    write(tmp_path / "bucket/d", class_files(classes=("emu",), first=100))
    assert len(images(**indexed).source("train")) == 24 and "emu was added" in caplog.text


@pytest.mark.parametrize("how", ["added", "removed"])
def test_any_other_difference_stops_the_run(tmp_path, indexed, how):
    folder = tmp_path / "bucket/d/val/dog"
    shutil.copy(folder / "0.jpg", folder / "new.jpg") if how == "added" else (folder / "3.jpg").unlink()
    with pytest.raises(StorageError, match=rf"out of date: \S+val/dog/\w+\.jpg was {how}"):
        (module := images(**indexed)).setup()
        wait_for_the_comparison()
        list(module.train_dataloader())
