"""The faults in docs/guarantees.md, for each class in `conf/data/`, on a copy of its demo data."""

import gc
import os
import random
import shutil
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import datamodules
from datamodules.errors import ConfigError, DataError
from datamodules.registry import preset
from tests.support import first_batches, full_disk, index_of, same

NAMES = {preset(name)["_target_"]: name for name in datamodules.names() if name != "dummy" and len(preset(name)) == 1}
NEVER_SKIPPED = ("cifar10", "cifar100", "mnist", "smallnorb", "gpt_hdf5")
every_class = pytest.mark.parametrize("name", NAMES.values())


class Data:
    def __init__(self, name, folder):
        self.name, self.root, self.cache = name, folder / "data", folder / "cache"
        demo = datamodules.create(name, data_dir="demo")
        shutil.copytree(demo.roots[0], self.root)
        self._fields = demo.demo_defaults | {"data_dir": self.root, "cache_dir": self.cache, "batch_size": 4}

    def module(self, **fields):
        return datamodules.create(self.name, **self._fields | {"with_index": True, "num_workers": 2} | fields)

    def batches(self, **fields):
        module = self.module(**fields)
        with closing(module.train_dataloader()) as training, closing(module.val_dataloader()) as validation:
            return first_batches(training) + first_batches(validation)


@pytest.fixture
def data(name, tmp_path):
    return Data(name, tmp_path)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def rewrite(path, content):
    """Keeps the date."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_bits(path):
    content = np.fromfile(path, np.uint8)
    content[len(content) // 3 : len(content) * 2 // 3 : 97] ^= 1
    rewrite(path, content.tobytes())


def test_every_class_that_reads_files_is_tried():
    assert NAMES.keys() == {preset(name)["_target_"] for name in datamodules.names() if name != "dummy"}


@every_class
def test_a_cache_that_is_full_damaged_or_gone_costs_only_speed(data, capsys):
    def stamps():
        return [(path, path.stat().st_ctime_ns) for path in data.root.rglob("*")]

    before, expected = stamps(), data.batches(use_worker_cache=False, cache_dir=data.cache.with_name("other"))
    with full_disk():
        assert same(data.batches(), expected)
    assert same(data.batches(), expected)
    for damage in (flip_bits, lambda path: os.truncate(path, path.stat().st_size // 2)):
        for path in files_in(data.cache):
            damage(path)
        assert same(data.batches(), expected)
    module = data.module()
    batches, validation = iter(module.train_dataloader()), module.val_dataloader()
    found = [next(batches)]
    shutil.rmtree(data.cache, ignore_errors=True)
    assert same(found + first_batches(batches, 2) + first_batches(validation), expected)
    module.teardown()
    (blocked := data.cache.with_name("blocked")).touch()
    assert same(data.batches(cache_dir=blocked / "cache"), expected)
    assert stamps() == before


def validation_file(data):
    """A file that holds validation samples. For text that is its rows, and for packed images the largest."""
    if hasattr(source := data.module().source("val"), "files") and source.files(0):
        return Path(source.files(0)[0])
    files = [path for path in files_in(data.root) if path.suffix in (".h5", ".jsonl", ".gz", ".bin")]
    return max(files, key=lambda path: (path.parent.name == "val", "test" not in path.name, path.stat().st_size))


def zero_second_half(path):
    content = path.read_bytes()
    rewrite(path, content[: len(content) // 2].ljust(len(content), b"\0"))


@every_class
def test_a_damaged_file_is_never_served_from_the_cache_and_is_named_or_skipped(data, name):
    def validate(**fields):
        with closing(data.module(**fields).val_dataloader()) as loader:
            return list(loader)

    path, sound = validation_file(data), validate()
    content = path.read_bytes()
    zero_second_half(path)
    with suppress(DataError):  # Raw pixels still decode.
        assert not same(validate(), sound)
    path.write_bytes(content[: len(content) // 2 - 3])
    with pytest.raises(DataError, match=path.name):
        validate()
    if name == "hdf5_segmentation":  # Something must be left to validate on.
        path.with_stem("sound").write_bytes(content)
    if name in NEVER_SKIPPED:
        with pytest.raises(DataError, match=path.name):
            validate(on_error="skip")
        return
    module = data.module(on_error="skip", val_batch_size=1)
    loaders = [module.val_dataloader().shard(rank, 3) for rank in range(3)]
    shares = [list(map(index_of, loader)) for loader in loaders]
    assert len({*map(len, shares), *map(len, loaders)}) == 1
    skipped = {each for loader in loaders for each in loader.skipped}
    assert skipped and all(path.stem in each for each in skipped)
    readable = [index for index in range(len(module.val_dataset)) if module.val_dataset.name(index) not in skipped]
    assert sorted(index for share in shares for batch in share for index in batch) == readable


@pytest.mark.parametrize("name", ["gpt_hdf5", "hdf5_segmentation", "skm_tea", "volume_folder"])
@pytest.mark.parametrize("change", [zero_second_half, lambda path: os.truncate(path, 5000)], ids=["zeroed", "cut"])
def test_a_file_of_tokens_or_volumes_that_changes_during_a_run_is_named(data, change):
    path, loader = validation_file(data), data.module(use_worker_cache=False).val_dataloader()
    list(loader)
    change(path)
    with pytest.raises(DataError, match=path.name):
        list(loader)


@every_class
def test_passes_are_new_epochs_and_leave_no_trace(data, tmp_path):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def two_passes(module):
        next(iter(module.train_dataloader()))
        return [first_batches(module.train_dataloader()) for _ in range(2)]

    before = generators()
    first, second = two_passes(data.module())
    assert generators() == before and same(first, data.batches()[:3]) and not same(first, second)
    gc.collect()
    assert not [file.path for file in psutil.Process().open_files() if Path(file.path).is_relative_to(tmp_path)]


@every_class
def test_a_resume_within_an_epoch_refuses_other_training_data(data):
    with closing(data.module(val_fraction=0).train_dataloader()) as loader:
        first_batches(loader, 2)
    with pytest.raises(ConfigError, match="training data has changed"):
        data.module(val_fraction=0.3, allow_overlap=True).train_dataloader().load_state_dict(loader.state_dict())
