"""Whatever happens to the cache, batches are the ones that the files give."""

import errno
import multiprocessing
import os
import shutil
import signal
import stat
import threading
import time

import pytest

from datamodules.classification import ImageFolderDataModule
from datamodules.core.cache import memory, shard, writer
from datamodules.core.storage import router, storage
from datamodules.core.storage.many import Contents
from datamodules.errors import ConfigError, DataError
from tests.support import same, smooth_picture, write_photographs

COUNT = 12


@pytest.fixture(params=["in memory", "on disk"])
def tier(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(memory, "free_memory", lambda: 0)


@pytest.fixture
def data(tmp_path):
    return write_photographs(tmp_path / "data", COUNT)


@pytest.fixture
def decodes(monkeypatch):
    """The files that have been read, as opposed to served from the cache."""
    paths, original = [], storage.read

    def read(path, *part, **options):
        if not part and not options:
            paths.append(path)
        return original(path, *part, **options)

    monkeypatch.setattr(storage, "read", read)
    monkeypatch.setattr(router, "read_local", lambda *_: Contents.of([]))  # So that every file goes through `read`.
    return paths


def module(data, **settings):
    defaults = {"cache_dir": data.parent / "cache", "image_size": 32, "batch_size": 4, "with_index": True}
    return ImageFolderDataModule(data_dir=data, **defaults | settings)


def run(data, split="train", **settings):
    loader = getattr(module(data, **{"num_workers": 0} | settings), f"{split}_dataloader")()
    batches = list(loader)
    loader.close()
    return batches


def shards(data):
    return sorted((data.parent / "cache").rglob("*.shard"))


def used(data):
    return sum(path.stat().st_size for path in (data.parent / "cache").rglob("*") if path.is_file())


@pytest.mark.parametrize("split", ["train", "val"])
def test_batches_are_identical_off_cold_partly_full_and_warm(data, decodes, backend, split, tier):
    expected = run(data, split, backend=backend, use_worker_cache=False)
    assert not (data.parent / "cache").exists()
    reads = []
    for size in ("30KB", "30KB", "auto", "auto"):
        decodes.clear()
        assert same(run(data, split, backend=backend, cache_size=size), expected)
        assert size == "auto" or 0 < used(data) <= 30_000
        reads.append(len(decodes))
    never_cached = COUNT // 2 * (backend == "dali")  # DALI decodes the JPEGs itself.
    assert reads[0] == COUNT > reads[1] > reads[3] == never_cached


@pytest.mark.parametrize("fast", [True, False])
def test_workers_fill_the_cache_for_later_runs(data, decodes, fast):
    expected = run(data, "val", num_workers=2, use_fast_dataloader=fast)
    decodes.clear()
    assert same(run(data, "val"), expected) and not decodes


def test_the_second_epoch_of_a_run_is_served_from_the_cache(data, decodes, tier, monkeypatch):
    monkeypatch.setattr(writer, "_PUBLISH_SECONDS", 60)
    loader = module(data, num_workers=0).train_dataloader()
    list(loader), list(loader)
    assert len(decodes) == COUNT


def test_an_edited_file_is_never_served_stale(data, decodes, tier):
    path = data / "val/a/001.png"
    smooth_picture(98, 40, 40).save(path, compress_level=0)
    before, state = run(data, "val"), path.stat()
    smooth_picture(99, 40, 40).save(path, compress_level=0)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert path.stat().st_size == state.st_size
    after = run(data, "val")
    assert same(after, run(data, "val", use_worker_cache=False)) and not same(after, before)
    run(data, "val")
    decodes.clear()
    assert same(run(data, "val"), after) and not decodes


def test_a_changed_setting_or_a_removed_file_is_never_served_stale(data):
    loader = module(data, num_workers=0).val_dataloader()
    run(data, "val")
    assert same(run(data, "val", max_side=20), run(data, "val", max_side=20, use_worker_cache=False))
    (data / "val/a/000.jpg").unlink()
    with pytest.raises(DataError, match=r"000\.jpg"):
        list(loader)


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "zeroed page": lambda content: content[:8192] + bytes(4096) + content[12288:],
    "one bit": lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:],
    "entries": lambda content: content[:-200] + b"\xff" * 8 + content[-192:],
    "checksums": lambda content: content[:-48] + b"\xff" * 8 + content[-40:],
    "other format": lambda content: content[:-1] + b"\x63",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_rebuilds_itself(data, decodes, damage, tier):
    expected = run(data, "val")
    for path in shards(data):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    decodes.clear()
    assert same(run(data, "val"), expected) and decodes
    assert same(run(data, "val"), expected)
    decodes.clear()
    assert same(run(data, "val"), expected) and not decodes


def test_the_cache_may_be_deleted_during_a_run(data, tier):
    expected = run(data, "val", cache_size="50KB")
    loader = module(data).val_dataloader()
    assert same(list(loader), expected)
    shutil.rmtree(data.parent / "cache")
    assert same(list(loader), expected)
    loader.close()


def test_a_full_disk_costs_speed_only(data, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shard.Draft, "add", full)
    assert same(run(data), run(data, use_worker_cache=False))
    assert "No space left" in caplog.text and used(data) == 0


def test_a_folder_that_cannot_be_written_costs_speed_only(data, caplog):
    (data.parent / "cache").touch()  # Unlike a mode, this stops root too.
    assert same(run(data), run(data, use_worker_cache=False))
    assert "without a cache" in caplog.text


def test_a_slow_disk_never_holds_training_back(data, monkeypatch):
    release, original = threading.Event(), shard.Draft.add
    monkeypatch.setattr(shard.Draft, "add", lambda *args: release.wait(60) and original(*args))
    loader = module(data).val_dataloader()
    assert same(list(loader), run(data, "val", use_worker_cache=False)) and not shards(data)
    release.set()
    loader.close()
    assert shards(data)


def _killed_while_writing(data):
    shard.Draft.publish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    run(data, "val")


def _check(data, expected):
    for _ in range(3):
        assert [batch.image.numpy().tobytes() for batch in run(data, "val", num_workers=2)] == expected


def _fork(target, *args):
    (child := multiprocessing.get_context("fork").Process(target=target, args=args)).start()
    return child


def test_a_killed_run_leaves_nothing_that_the_next_one_uses_or_keeps(data):
    expected = run(data, "val", use_worker_cache=False)
    (child := _fork(_killed_while_writing, data)).join(60)
    assert child.exitcode == -signal.SIGKILL and list(data.parent.rglob("*.part"))
    assert same(run(data, "val"), expected)
    assert not [*data.parent.rglob("*.part"), *data.parent.rglob("*.open")]


def test_several_runs_share_one_cache(data, decodes):
    expected = [batch.image.numpy().tobytes() for batch in run(data, "val", use_worker_cache=False)]
    children = [_fork(_check, data, expected) for _ in range(3)]
    assert [child.join(60) or child.exitcode for child in children] == [0, 0, 0]
    decodes.clear()
    _check(data, expected)
    assert not decodes


def test_room_is_made_from_the_least_recently_used_dataset_that_is_not_open(data, decodes):
    def is_warm(side):
        decodes.clear()
        run(data, "val", max_side=side)
        return not decodes

    for side in (100, 101, 102):
        run(data, "val", max_side=side)
    size = int(used(data) * 1.2)
    still_open = module(data, max_side=100).val_dataloader()
    list(still_open)
    for side in (102, 101):
        time.sleep(0.02)
        assert is_warm(side)
    run(data, "val", max_side=103, cache_size=size)
    assert used(data) <= size
    assert [is_warm(side) for side in (100, 101, 103, 102)] == [True, True, True, False]


def test_the_cache_is_private_announced_once_and_outside_the_data(data, caplog):
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    (data.parent / "cache").mkdir()
    (mine := data.parent / "cache" / "notes.txt").write_text("mine")
    run(data), run(data, "val", cache_size=1)
    (root,) = (data.parent / "cache").glob("datamodules-*")
    assert stat.S_IMODE(root.stat().st_mode) == 0o700 and mine.read_text() == "mine"
    assert caplog.text.count("use_worker_cache=false") == 1 and str(root) in caplog.text
    with pytest.raises(ConfigError, match="inside the dataset"):
        run(data, cache_dir=data / "train" / ".cache")
    assert before == {path: path.stat().st_mtime_ns for path in data.rglob("*")}


def test_a_link_in_place_of_the_private_folder_is_not_followed(data, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"datamodules-{os.getuid()}").symlink_to(elsewhere)
    assert same(run(data), run(data, use_worker_cache=False)) and not list(elsewhere.iterdir())
