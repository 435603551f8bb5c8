"""A module as a Python object, and the limits on its settings."""

import copy
import importlib
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import datamodules
from datamodules.core.loader.placement import Placement
from datamodules.core.order.steps import Order
from datamodules.core.runtime import limits
from datamodules.core.workers import processes, threads
from datamodules.core.workers.engine import Engine
from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean
from tests.support import Numbers, NumbersBatcher, NumbersDataModule, NumbersJob, full_disk, indices_of


def demo(name="imagenet", **settings):
    return datamodules.create(name, data_dir="demo", **settings)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("imagesize", 32, r"^ImageFolderDataModule has no field 'imagesize'. Did you mean 'image_size'\?$"),
        ("colour", 1, r"has no field 'colour'\.$"),
        ("batch_size", -1, r"^batch_size has -1: it should be greater than 0\.$"),
        ("backend", "tf", r"^backend has 'tf': it should be 'torch' or 'dali'\.$"),
        ("image_size", 10**6, "^image_size has 1000000"),
    ],
)
def test_a_slip_is_the_same_plain_error_however_it_is_made(name, value, message):
    module = demo()
    before = module.settings()
    for slip in (lambda: demo(**{name: value}), lambda: setattr(module, name, value)):
        with pytest.raises(ConfigError, match=message):
            slip()
    with pytest.raises(ConfigError, match=message):
        module.hparams[name] = value
    assert module.settings() == before


def test_a_subclass_keeps_attributes_of_its_own():
    module = NumbersDataModule()
    module.val_data = 3
    assert module.val_data == 3
    with pytest.raises(ConfigError, match="Did you mean 'batch_size'"):
        module.batchsize = 3


def test_a_subclass_may_have_a_constructor_of_its_own():
    class Own(NumbersDataModule):
        def __init__(self, count):
            super().__init__(batch_size=4)
            self.count = count

        def build_source(self, split):
            return Numbers(self.count, self)

    assert sorted(indices_of(Own(20).train_dataloader())) == list(range(20))


def test_hparams_and_fields_are_one():
    module = NumbersDataModule()
    module.batch_size = "3"
    assert module.hparams.batch_size == module.batch_size == 3
    module.hparams.batch_size = 4
    assert len(module.train_dataloader()) == 3
    module.hparams.update(batch_size=6)
    assert module.batch_size == 6 and module.hparams_initial.batch_size == 2
    for other in (copy.deepcopy(module.hparams), pickle.loads(pickle.dumps(module.hparams))):
        other.batch_size = 1
    assert module.batch_size == 6
    kept, module.batch_size = module.hparams, 5
    assert kept.batch_size == 5


def test_a_suggestion_is_close_or_absent():
    names = NumbersDataModule().settings()
    assert [did_you_mean(word, names) for word in ("image_size", "data_type", "seed")] == [""] * 3
    assert "'num_workers'" in did_you_mean("num_worker", names)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("imagenet", {"shuffle_buffer": 10**30}),
        ("imagenet", {"num_workers": 10**6}),
        ("imagenet", {"image_size": 40_000, "batch_size": 500}),
        ("cityscapes", {"crop_shape": [10**6, 10**6]}),
        ("dummy", {"num_samples": 10**30}),
        ("dummy", {"batch_size": 10**11, "num_samples": 10**12}),
        ("mask_folder", {"patches_per_image": 10**12, "crop_shape": [8, 8]}),
    ],
)
def test_absurd_values_are_refused_by_name_before_any_batch(name, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        len(demo(name, **settings).train_dataloader())


def test_prefetch_counts_the_whole_batch(monkeypatch):
    started = []
    monkeypatch.setattr(threads, "PREFETCH_BYTES", 3000)
    monkeypatch.setattr(NumbersJob, "batch", lambda _: {"target": torch.zeros(1000, dtype=torch.uint8)})
    monkeypatch.setattr(NumbersBatcher, "start", lambda self, step: started.append(step) or NumbersJob(self, step))
    batches = iter(NumbersDataModule(train_size=100, num_workers=2, delay=0.002).train_dataloader())
    assert [next(batches) and len(started) for _ in range(3)] == [4, 5, 6]


@pytest.mark.parametrize(("room", "ahead"), [(0, 1), (2, 2), (4, 4), (100, 6)])
def test_worker_processes_work_as_far_ahead_as_the_memory_allows(monkeypatch, room, ahead):
    asked, steps = [], Order.steps
    monkeypatch.setattr(processes, "usable_memory", lambda: 8 * 32 * room)  # A batch is four numbers of eight bytes.
    monkeypatch.setattr(Order, "steps", lambda *given: (asked.append(step) or step for step in steps(*given)))
    loader = NumbersDataModule(val_size=40, use_fast_dataloader=False, num_workers=3).val_dataloader()
    for _ in range(2):
        asked.clear()
        seen = [(batch, len(asked) - number) for number, batch in enumerate(loader, 1)]
        assert indices_of(batch for batch, _ in seen) == list(range(40))
        assert {count for _, count in seen[1:12]} == {ahead} and max(count for _, count in seen) == ahead
    loader.close()


def test_worker_processes_deliver_on_the_loaders_device():
    spec = NumbersDataModule(use_fast_dataloader=False, num_workers=1).loader_spec("val")
    engine = Engine(spec, spec.source(), Placement(device=torch.device("meta")))
    order: Order = spec.order(spec.source(), "val", Placement())
    assert [job.batch().device.type for job in engine.run(order, 0, 0, 0, look_ahead=False)] == ["meta"] * 3
    engine.close()


def test_cores_under_srun_torchrun_and_a_version_1_quota(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("4:cpu,cpuacct:/job\n")
    (tmp_path / "cpu/job").mkdir(parents=True)
    for folder, quota in (("cpu", -1), ("cpu/job", 1_550_000)):
        (tmp_path / folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (tmp_path / folder / "cpu.cfs_period_us").write_text("100000\n")
    assert Placement().cores() == 16
    os.environ.update(SLURM_CPUS_PER_TASK="32", SLURM_NTASKS="2", LOCAL_WORLD_SIZE="4", TORCHELASTIC_RUN_ID="a")
    assert Placement(neighbours=4).cores() == 4


@pytest.mark.parametrize(
    ("membership", "limit", "unlimited", "stat"),
    [
        ("0::/job/step", "job/memory.max", "max", "anon 300\nfile 500\nshmem 100"),
        ("3:memory:/job/step", "memory/job/memory.limit_in_bytes", 1 << 62, "total_rss 300\ntotal_shmem 100"),
    ],
)
def test_free_memory_is_what_a_cgroup_has_left(monkeypatch, tmp_path, membership, limit, unlimited, stat):
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(total=9000, available=5000))
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text(membership)
    assert (limits.usable_memory(), limits.free_memory()) == (9000, 5000)
    job = tmp_path / limit
    (job.parent / "step").mkdir(parents=True)
    (job.parent / "step" / job.name).write_text(f"{unlimited}\n")
    job.write_text("1000\n")
    job.with_name("memory.stat").write_text(stat)
    assert (limits.usable_memory(), limits.free_memory()) == (1000, 600)


def test_a_cached_kernel_notices_an_edit_to_a_helper_in_another_file(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    header = "from datamodules.core.runtime.jit import inlined, kernel\n"
    (tmp_path / "outer.py").write_text(f"{header}from inner import value\n@kernel\ndef run():\n    return value()\n")
    for number, hits in ((1, 0), (1, 1), (2, 0)):
        (tmp_path / "inner.py").write_text(f"{header}@inlined\ndef value():\n    return {number}\n")
        importlib.invalidate_caches()
        run = importlib.import_module("outer").run
        assert (run(), run.stats.cache_hits.total()) == (number, hits)
        del sys.modules["outer"], sys.modules["inner"]


def test_a_kernel_runs_on_a_full_disk_and_mends_its_damaged_cache(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "one.py").write_text(
        "from datamodules.core.runtime.jit import kernel\n@kernel\ndef run():\n    return 7"
    )

    def hits():
        run = importlib.import_module("one").run
        del sys.modules["one"]
        assert run() == 7
        return run.stats.cache_hits.total(), Path(run.stats.cache_path)

    with full_disk():
        _, folder = hits()
    assert [hits()[0], hits()[0]] == [0, 1]
    for ending in ("nbc", "nbi"):
        (file,) = folder.glob(f"one.*.{ending}")
        os.truncate(file, file.stat().st_size // 2)
        assert [hits()[0], hits()[0]] == [0, 1]


def test_every_way_of_reading_kept_hparams_follows_the_fields():
    module = NumbersDataModule()
    kept, module.batch_size = module.hparams, 5
    assert kept.get("batch_size") == dict(kept)["batch_size"] == 5 and kept == module.hparams
    kept |= {"batch_size": "7"}
    assert module.batch_size == kept.get("batch_size") == 7


def test_a_positional_argument_is_refused_in_plain_words():
    with pytest.raises(ConfigError, match="takes its fields by name"):
        NumbersDataModule("photos")
