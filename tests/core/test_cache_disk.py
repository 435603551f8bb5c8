"""A cache that is larger than memory: what is read from disk, how it is checked, and what happens on a bad disk."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import threading
import weakref
from collections import namedtuple
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

import datamodules
from datamodules.cli.commands.bench_timing import Trials
from datamodules.core.cache import CacheSettings, direct, index, memory, pace, queued, reads
from datamodules.core.cache.directory import Space
from datamodules.imaging.decode.tiff import Tiff
from datamodules.imaging.render import canvas, group, reader
from tests.support import same, smooth_picture

COUNT = 16


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Each decodes to a dozen bands or more."""
    folder = tmp_path_factory.mktemp("photographs")
    for number in range(COUNT):
        (parent := folder / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        smooth_picture(number, 400 + 7 * number, 333 + number).save(
            parent / f"{number}.{'png' if number < 2 else 'jpg'}"
        )
    return folder


@pytest.fixture
def free(monkeypatch):
    """The free memory, which is none until a test sets it."""
    amount = [0]
    monkeypatch.setattr(memory, "free_memory", lambda: amount[0])
    monkeypatch.setattr(memory, "_SMALL_DATASET", 0)
    monkeypatch.setattr(memory, "_LIBRARY_BYTES", 0)
    monkeypatch.setattr(memory, "_LOADING_DELAY", 0)
    monkeypatch.setattr(pace, "_WINDOW_SECONDS", 60)
    monkeypatch.setattr(pace, "_LEAST_PATIENCE", 60)
    return amount


@pytest.fixture
def fetched(monkeypatch):
    """For each record that was read from disk, its bytes and how many of them were read."""
    found, original = [], reads._requests

    def counted(rows, *rest):
        requests, *_ = result = original(rows, *rest)
        read = np.bincount(requests[:, reads._RECORD], requests[:, queued.SIZE])
        found.extend(zip(rows["size"].sum(axis=1), read, strict=True))
        return result

    monkeypatch.setattr(reads, "_requests", counted)
    return found


@pytest.fixture
def make(photographs, tmp_path):
    def loader(**settings):
        defaults = {"image_size": 32, "batch_size": 8, "num_workers": 0, "val_fraction": 0, "cache_dir": tmp_path}
        return datamodules.create("imagenet", data_dir=photographs, **defaults | settings).train_dataloader()

    return loader


def epoch(loader, number=0, *, close=True):
    loader.set_epoch(number)
    batches = list(loader)
    if close:
        loader.close()
    return batches


def upkeep_ends():
    for thread in threading.enumerate():
        if thread.name in ("datamodules-cache-upkeep", "datamodules-cache-load"):
            thread.join()


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.shard"))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "use_fast_dataloader": False}])
def test_batches_are_identical_from_disk(make, free, backend, workers, monkeypatch):
    monkeypatch.setattr(group, "_READ_BYTES", 1 << 19)
    expected = [epoch(make(backend=backend, use_worker_cache=False), number) for number in range(2)]
    assert same([epoch(make(backend=backend, **workers), number) for number in range(2)], expected)


@pytest.mark.parametrize("name", ["cityscapes", "inria", "simclr", "skm_tea", "severstal"])
def test_masks_patches_views_and_volumes_are_identical_from_disk(name, free, fetched, tmp_path):
    def loader(**settings):
        settings |= {"batch_size": 2, "num_workers": 0, "overfit_num_batches": 3, "cache_dir": tmp_path}
        return datamodules.create(name, data_dir="demo", **settings).train_dataloader()

    expected = epoch(loader(use_worker_cache=False))
    assert same(epoch(loader()), expected)
    fetched.clear()
    assert same(epoch(loader()), expected) and len(fetched) == 6


@pytest.mark.parametrize("noisy", [False, True])
def test_a_large_mask_comes_from_disk_compressed_if_that_is_much_smaller(free, fetched, tmp_path, noisy):
    random, side = np.random.default_rng(0), 600
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for number in range(3):
        labels = random.integers(0, 3, (side, side) if noisy else (6, 6), np.uint8)
        mask = Image.fromarray(labels).resize((side, side), Image.Resampling.NEAREST)
        mask.save(tmp_path / f"data/masks/{number}.png")
        smooth_picture(number, side, side).save(tmp_path / f"data/images/{number}.png")

    def loader(**settings):
        settings |= {"batch_size": 3, "num_workers": 0, "val_fraction": 0, "cache_dir": tmp_path / "cache"}
        module = datamodules.create("mask_folder", data_dir=tmp_path / "data", num_classes=3, **settings)
        return module.train_dataloader()

    expected = epoch(loader(use_worker_cache=False))
    assert same(epoch(loader()), expected) and same(epoch(loader()), expected)
    assert [round(read / side**2) for _, read in fetched] == [4 if noisy else 3] * 3


def test_reads_do_not_depend_on_the_system_having_a_queue(make, free, fetched, monkeypatch):
    expected = epoch(make())
    monkeypatch.setattr(queued, "_context", lambda: 0)
    monkeypatch.setattr(reader.Reader, "_describe", None)  # So that nothing can come from the files.
    assert same(epoch(make()), expected) and len(fetched) == COUNT


def test_a_queue_serves_more_reads_than_it_holds_and_reports_each(tmp_path, monkeypatch):
    (content := np.random.default_rng(0).integers(0, 256, (100, 16), np.uint8)).tofile(tmp_path / "file")
    there, gone = (np.frombuffer(bytes(tmp_path / name) + b"\0", np.uint8) for name in ("file", "gone"))
    into = np.zeros((101, 16), np.uint8)
    paths = [gone if row == 40 else there for row in range(101)]
    requests = np.array([(path.ctypes.data, into[row].ctypes.data, 16, 16 * row, 0) for row, path in enumerate(paths)])
    monkeypatch.setattr(direct, "DIRECT", 0)
    with closing(queued.Queue(requests, into)) as queue:
        if not queue.overlaps:
            pytest.skip("This system has no asynchronous I/O.")
        assert queue.advance(0, 3, 10, 60) and not into[10:].any() and queue.advance(3, 101, 101, 60)
    counts = requests[:, queued.COUNT]
    content[40] = 0
    assert counts.tolist() == [16] * 40 + [0] + [16] * 59 + [0] and (into[:100] == content).all()


@pytest.mark.parametrize("files", [1, 50])
def test_a_queue_needs_few_descriptors(tmp_path, monkeypatch, files):
    (tmp_path / "file").write_bytes(bytes(range(100)))
    paths, into = [np.frombuffer(bytes(tmp_path / "file") + b"\0", np.uint8) for _ in range(files)], np.zeros(100, "u1")
    requests = np.array([(paths[row % files].ctypes.data, into.ctypes.data + row, 1, row, 0) for row in range(100)])
    monkeypatch.setattr(direct, "DIRECT", 0)
    with closing(queued.Queue(requests, into)) as queue:
        if not queue.overlaps:
            pytest.skip("This system has no asynchronous I/O.")
        queue.advance(0, 0, 0, 0)
        spare, limits = [os.open(tmp_path, os.O_RDONLY) for _ in range(16)], resource.getrlimit(resource.RLIMIT_NOFILE)
        for descriptor in spare:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare[:files]) + 1, limits[1]))
        try:
            assert queue.advance(0, 100, 100, 60)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert requests[:, queued.COUNT].all() and into.tolist() == list(range(100))


def test_a_loader_can_be_collected_while_a_kernel_is_compiled(photographs, tmp_path):
    """The first loader leaves a thread that writes, and the second one that loads."""
    script = """if True:
        import gc, sys, time, datamodules
        from numba.core.compiler_lock import global_compiler_lock
        from datamodules.core.cache import memory
        memory._SMALL_DATASET, memory._in_page_cache, memory.free_memory = 0, lambda shard: False, lambda: 1 << 32
        gc.disable()
        for seconds in (0, 1.2 * memory._LOADING_DELAY):
            settings = {"data_dir": sys.argv[1], "cache_dir": sys.argv[2], "num_workers": 0, "val_fraction": 0}
            cycle = [datamodules.create("imagenet", batch_size=16, image_size=32, **settings).train_dataloader()]
            cycle += [cycle, list(cycle[0])]
            del cycle
            with global_compiler_lock:
                time.sleep(seconds)
                gc.collect()
    """
    subprocess.run([sys.executable, "-c", script, photographs, tmp_path], check=True, timeout=300)


def test_memory_is_kept_until_the_disk_has_finished_with_it(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"content")
    path, into = np.frombuffer(bytes(tmp_path / "file") + b"\0", np.uint8), np.zeros(7, np.uint8)
    monkeypatch.setattr(direct, "DIRECT", 0)
    queue, alive = queued.Queue(np.array([[path.ctypes.data, into.ctypes.data, 7, 0, 0]]), into), weakref.ref(into)
    if not queue.overlaps:
        pytest.skip("This system has no asynchronous I/O.")
    queue.advance(0, 0, 1, 0)
    with monkeypatch.context() as silent_disk:
        silent_disk.setattr(queued, "_collect", lambda *_: False)
        queue.close()
        del queue, into
        assert alive() is not None
    queued.Queue(np.zeros((0, 5), np.int64), None).close()
    assert alive() is None


def test_a_batch_that_bypasses_the_processor_s_cache_has_the_same_values(make, monkeypatch):
    expected = epoch(make(image_size=64))
    monkeypatch.setattr(canvas, "_LARGE_BATCH", 0)
    assert same(epoch(make(image_size=64)), expected)


def test_a_transform_gets_whole_records_from_disk(make, free, fetched):
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(16), v2.PILToTensor()])
    assert same(epoch(make(transform=transform)), epoch(make(transform=transform))) and len(fetched) == COUNT


def test_only_the_rows_of_the_crop_are_read(make, free, fetched):
    epoch(make())
    epoch(make(max_area=0.1))
    stored, read = np.sum(fetched, axis=0)
    assert len(fetched) == COUNT and read < 0.5 * stored


def test_what_is_in_memory_follows_the_free_memory(make, free, fetched, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_SURVEY_SECONDS", 0)
    expected, loader = epoch(make(cache_size="16MB")), make(cache_size="16MB")
    counts = []
    for share in (0, 2, 0.5, 0):
        free[0] = share * cached_bytes(tmp_path)
        for _ in range(4):
            upkeep_ends()
            fetched.clear()
            assert same(epoch(loader, close=False), expected)
        counts.append(len(fetched))
    loader.close()
    assert counts[0] == counts[3] == COUNT and counts[1] == 0 and COUNT / 2 <= counts[2] < COUNT


def test_records_that_fit_in_memory_come_from_disk_until_they_are_loaded(make, free, fetched, monkeypatch):
    may_load, load = threading.Event(), memory._load
    monkeypatch.setattr(memory, "_load", lambda content: len(content) and may_load.wait(600) and load(content))
    monkeypatch.setattr(memory, "_in_page_cache", lambda shard: False)
    monkeypatch.setattr(memory, "_SURVEY_SECONDS", 600)
    expected, free[0] = epoch(make()), 1 << 30
    loader = make()
    try:
        assert same(epoch(loader, close=False), expected) and len(fetched) == COUNT
    finally:
        may_load.set()
    upkeep_ends()
    assert same(epoch(loader), expected) and len(fetched) == COUNT


def test_bench_times_a_warm_cache_and_not_the_disk(photographs, free, fetched, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_LOADING_DELAY", 600)
    monkeypatch.setattr(memory, "_in_page_cache", lambda shard: bool(loads))
    loads, load, free[0] = [], memory._load, 1 << 30
    monkeypatch.setattr(memory, "_load", lambda content: len(content) and loads.append(load(content)))
    module = datamodules.create("imagenet", data_dir=photographs, batch_size=4, num_workers=0, val_fraction=0)
    assert Trials(module, 0.01, tmp_path).warm > 0 and loads and not fetched


@pytest.mark.parametrize(("cores", "pause"), [(1, 4), (2, 1.5), (5, 0)])
def test_loading_leaves_most_of_the_cores_time_to_the_workers(make, free, monkeypatch, cores, pause):
    """In simulated time, where each part takes a second of CPU time."""
    epoch(make())
    free[0], pauses, seconds = 1 << 30, [], [0]
    clock = SimpleNamespace(monotonic=lambda: 0, perf_counter=lambda: seconds[0], thread_time=lambda: seconds[0])
    monkeypatch.setattr(memory, "time", clock)
    monkeypatch.setattr(memory, "_load", lambda content: seconds.insert(0, seconds[0] + bool(len(content))))
    monkeypatch.setattr(memory, "_in_page_cache", lambda shard: False)
    monkeypatch.setattr(memory, "usable_cores", lambda: cores)
    monkeypatch.setattr(memory.Upkeep, "_pause", lambda self, seconds: pauses.append(seconds))
    epoch(loader := make(), close=False)
    upkeep_ends()
    loader.close()
    assert pauses[1:] == pytest.approx([pause] * seconds[0]) and seconds[0]


@pytest.mark.parametrize("memory_free", [0, 1 << 30])
@pytest.mark.parametrize("damage", ["one bit in each page", "cut", "removed"])
def test_damage_after_a_record_was_used_is_noticed(make, free, fetched, tmp_path, damage, memory_free, monkeypatch):
    monkeypatch.setattr(memory, "_in_page_cache", lambda shard: False)
    monkeypatch.setattr(memory, "_SURVEY_SECONDS", 600)
    monkeypatch.setattr(index, "_SECONDS_PER_SHARD", 0)
    expected, loader, free[0] = epoch(make()), make(), memory_free
    for _ in range(2):
        fetched.clear()
        assert same(epoch(loader, close=False), expected)
        upkeep_ends()
    assert len(fetched) == (0 if memory_free else COUNT)
    for path in tmp_path.rglob("*.shard"):
        content = np.fromfile(path, np.uint8)
        content[77 : -2 * direct.PAGE : direct.PAGE] ^= 0x80
        content[: 5000 if damage == "cut" else None].tofile(path)
        if damage == "removed":
            path.unlink()
    assert same(epoch(loader, close=False), expected) and same(epoch(loader), expected)
    fetched.clear()
    free[0] = 0
    assert same(epoch(make()), expected) and len(fetched) == COUNT


def test_a_file_system_that_refuses_direct_transfers_still_caches(make, free, fetched, monkeypatch):
    original = direct.fcntl.fcntl

    def refusing(descriptor, command, flags=0):
        if flags:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return original(descriptor, command, flags)

    monkeypatch.setattr(direct.fcntl, "fcntl", refusing)
    monkeypatch.setattr(direct, "DIRECT", os.O_DIRECTORY)  # Which no file can be opened with.
    expected = epoch(make())
    monkeypatch.setattr(reader.Reader, "_describe", None)  # So that nothing can come from the files.
    assert same(epoch(make()), expected) and len(fetched) == COUNT


def test_a_disk_that_does_not_answer_is_not_waited_for(make, free, monkeypatch):
    expected, waits = epoch(make()), []
    monkeypatch.setattr(pace, "_LEAST_PATIENCE", 0.01)
    monkeypatch.setattr(queued.Queue, "advance", lambda self, start, stop, ahead, seconds: waits.append(seconds))
    monkeypatch.setattr(reads, "_verify", lambda rows, requests, *_: len(requests) and pytest.fail("It has not come."))
    assert same(epoch(make()), expected) and 0.01 <= max(waits) < 5


def test_a_disk_that_holds_up_the_start_of_a_read_is_charged_for_that(make, free, monkeypatch):
    """In simulated time. Some file systems do the whole read before they accept it."""
    epoch(make())
    seconds, waits, advance = [0], [], queued.Queue.advance

    def slow(self, start, stop, ahead, patience):
        seconds[0] += ahead > stop
        return advance(self, start, stop, ahead, patience)

    monkeypatch.setattr(reads, "time", SimpleNamespace(thread_time=lambda: 0, perf_counter=lambda: seconds[0]))
    monkeypatch.setattr(queued.Queue, "advance", slow)
    monkeypatch.setattr(pace.Pace, "choose", lambda self, count: np.arange(count) == 0)
    monkeypatch.setattr(pace.Pace, "waited", lambda self, count, seconds: waits.append(seconds))
    epoch(make())
    assert sum(waits) == seconds[0] > 0


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("read", [1e-5, 1e-4, 6e-4, 1e-3, 1e-2, 0.2])
def test_a_slow_disk_is_used_only_as_far_as_it_helps(read, overlap):
    """In simulated time, where decoding takes a millisecond."""
    governor, decode, times = pace.Pace(), 1e-3, []
    for _ in range(2000):
        reading = governor.choose(64).sum()
        decoding = (64 - reading) * decode
        waited = min(max(reading * read - decoding * overlap, 0), governor.patience(reading))
        if reading:
            governor.waited(reading, waited)
        if decoding:
            governor.decoded(64 - reading, decoding)
        times.append(decoding + waited)
    taken = np.mean(times[100:]) / 64
    assert taken < (1.05 * read if read < decode / 2 else decode * (1 if overlap and read < 0.1 else 1.03))


def test_one_pause_is_not_taken_for_a_slow_disk():
    governor, shares = pace.Pace(), []
    governor.decoded(1, 1e-3)
    for count, seconds in ((8, 0.4), (400, 0.01), (8, 0.4), (8, 0.4)):
        governor.waited(count, seconds)
        shares.append(governor.share)
    assert shares == [1, 1, 1, 0.1]


def test_the_automatic_limit_is_a_quarter_of_the_disk_and_room_is_given_back(make, free, tmp_path, monkeypatch):
    others, usage = [0], namedtuple("usage", "free")

    def disk_usage(_):
        return usage(80e6 - others[0] - sum(min(p.stat().st_blocks * 512, p.stat().st_size) for p in files()))

    def files():
        return [*tmp_path.rglob("*.shard"), *tmp_path.rglob("*.part")]

    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(int(disk_usage(path).free)))
    monkeypatch.setattr(memory, "_SURVEY_SECONDS", 0)
    expected, loader = epoch(make()), make()
    assert cached_bytes(tmp_path) > 7e6 and Space(CacheSettings(tmp_path)).limit == 20e6
    assert same(epoch(loader, close=False), expected)
    others[0] = 64e6
    for _ in range(2):
        upkeep_ends()
        assert same(epoch(loader, close=False), expected)
    loader.close()
    assert 0 < cached_bytes(tmp_path) <= 4.01e6


def test_ranks_complete_the_cache_in_one_epoch(make, free, fetched, tmp_path):
    for rank in range(2):
        epoch(make(batch_size=4).shard(rank, 2))
    assert not fetched
    epoch(make(batch_size=4).shard(0, 2), 1), epoch(make(batch_size=4).shard(1, 2), 1)
    assert len(fetched) == COUNT


@pytest.mark.parametrize("large", [True, False])
@pytest.mark.parametrize(("size", "wholly"), [("500KB", False), ("auto", True)])
def test_a_tiff_is_decoded_whole_only_if_the_cache_can_hold_it(tmp_path, monkeypatch, size, wholly, large):
    for part, bands in (("images", (3,)), ("masks", ())):
        (tmp_path / "data" / part).mkdir(parents=True)
        for number in range(2):
            pixels = np.random.default_rng(number).integers(0, 3, (512, 512, *bands), np.uint8)
            tifffile.imwrite(tmp_path / "data" / part / f"{number}.tif", pixels, tile=(64, 64), compression="zlib")

    def loader(**settings):
        settings |= {"crop_shape": [128, 128], "num_classes": 3, "val_fraction": 0, "batch_size": 4, "num_workers": 0}
        return datamodules.create("mask_folder", data_dir=tmp_path / "data", **settings).train_dataloader()

    expected, cached = epoch(loader(use_worker_cache=False)), loader(cache_dir=tmp_path / "cache", cache_size=size)
    boxes, original = [], Tiff.decode
    monkeypatch.setattr(reader, "_LARGE_BYTES", 1 if large else 1 << 30)
    monkeypatch.setattr(Tiff, "decode", lambda self, box: boxes.append(box) or original(self, box))
    assert same(epoch(cached), expected)
    assert boxes.count((0, 0, 512, 512)) == 4 * wholly
