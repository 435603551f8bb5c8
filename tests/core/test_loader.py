import gc
import logging
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch import seed_everything

from datamodules.core.loader.placement import Placement
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.workers.pool import Pool, about_to_wait
from datamodules.errors import ConfigError, DataError, MissingDataError
from tests.support import NumbersDataModule, NumbersJob, Recorder, indices_of, listed, quiet_trainer

ENGINES = [
    {"num_workers": 0},
    {"num_workers": 3},
    {"num_workers": 2, "delay": 0},
    {"num_workers": 2, "use_fast_dataloader": False},
    {"num_workers": 2, "use_fast_dataloader": False, "persistent_workers": False},
]


def epochs(count=3, **settings):
    loader = NumbersDataModule(**settings).train_dataloader()
    return [[listed(batch) for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("engine", ENGINES[1:], ids=str)
@pytest.mark.parametrize("drop_last", [True, False])
def test_every_engine_gives_the_same_batches(engine, drop_last):
    settings = {"train_size": 23, "batch_size": 4, "drop_last": drop_last}
    found = epochs(**settings, **engine)
    assert found == epochs(**settings, num_workers=0)
    assert [len(epoch) for epoch in found] == [5 if drop_last else 6] * 3
    draws = [draw for epoch in found for batch in epoch for _, draw in batch]
    assert len(set(draws)) == len(draws)
    assert indices_of(found[0]) != indices_of(found[1])


@pytest.mark.parametrize("engine", ENGINES[1::2], ids=str)
def test_early_stops_neither_skip_nor_shorten_a_pass(engine):
    model = Recorder()
    quiet_trainer(max_epochs=3, limit_val_batches=2).fit(model, NumbersDataModule(**engine))
    assert [indices_of(batches) for batches in model.validated] == [[0, 1, 2, 3]] * 4
    assert model.trained == [batch for epoch in epochs() for batch in epoch]


def test_the_seed_is_shuffle_seed_else_seed_everything():
    plain = epochs(1)
    seed_everything(4)
    assert epochs(1) == epochs(1, shuffle_seed=4) != plain
    assert epochs(1, shuffle_seed=0) == plain


@pytest.mark.parametrize("engine", ENGINES[1::2], ids=str)
def test_global_generators_are_left_alone(engine):
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    epochs(**engine)
    assert state() == before


def test_two_passes_over_one_loader_may_overlap():
    loader = NumbersDataModule(val_size=9).val_dataloader()
    pairs = list(zip(loader, loader, strict=True))
    assert indices_of(a for a, _ in pairs) == indices_of(b for _, b in pairs) == list(range(9))


def test_a_loader_keeps_the_fields_it_was_made_with():
    module = NumbersDataModule()
    loader, module.batch_size = module.train_dataloader(), 4
    assert (len(loader), len(module.train_dataloader())) == (6, 3)


def test_a_used_loader_pickles_with_its_place():
    loader = NumbersDataModule().train_dataloader()
    list(loader)
    assert [listed(batch) for batch in pickle.loads(pickle.dumps(loader))] == epochs()[1]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"batchsize": 2}, ValueError, "Did you mean 'batch_size'"),
        ({"batch_size": True}, ValueError, "batch_size"),
        ({"batch_size": 13}, ConfigError, "12 samples.*drop_last=false"),
        ({"overfit_indices": [12]}, ConfigError, "overfit_indices has 12"),
        ({"data_dir": "nowhere"}, MissingDataError, "nowhere.* does not exist"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        module = NumbersDataModule(**settings)
        module.prepare_data()
        len(module.train_dataloader())


def test_a_global_batch_is_divided_among_ranks():
    module = NumbersDataModule(global_batch_size=6)
    shares = [list(map(listed, module.train_dataloader().shard(rank, 3))) for rank in range(3)]
    assert [a + b + c for a, b, c in zip(*shares, strict=True)] == epochs(1, batch_size=6)[0]
    with pytest.raises(ConfigError, match="does not divide among 4"):
        len(module.train_dataloader().shard(0, 4))


def test_duplicated_data_gives_each_rank_everything_in_its_own_order():
    module = NumbersDataModule(duplicate_act_worker_data=True)
    first, second = (indices_of(module.train_dataloader().shard(rank, 2)) for rank in range(2))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_overfitting_keeps_one_subset():
    subsets = [sorted(indices_of(epoch)) for epoch in epochs(overfit_num_batches=2)]
    assert len(subsets[0]) == 4 and subsets[0] == subsets[1] == subsets[2]
    assert sorted(indices_of(epochs(1, overfit_indices=[9, 2, 4])[0])) == [2, 4, 9]
    assert len(NumbersDataModule(overfit=True).val_dataloader()) == 1


@pytest.mark.parametrize("engine", ENGINES[:4], ids=str)
def test_an_unreadable_record_is_named_at_its_own_batch(engine):
    seen = []
    with pytest.raises(DataError, match=r"^sample 7 is damaged$"):
        seen.extend(NumbersDataModule(shuffle=False, unreadable=(7,), **engine).train_dataloader())
    assert indices_of(seen) == list(range(6))


@pytest.mark.parametrize("engine", ENGINES[1::2], ids=str)
def test_skipping_substitutes_in_training_and_omits_in_evaluation(engine, caplog):
    module = NumbersDataModule(on_error="skip", unreadable=(0, 1, 4), **engine)
    training, validation = module.train_dataloader(), module.val_dataloader()
    trained = indices_of(training)
    assert len(trained) == 12 and set(trained) == set(range(12)) - {0, 1, 4}
    assert trained == indices_of(epochs(1, on_error="skip", unreadable=(0, 1, 4), num_workers=0)[0])
    assert [indices_of([batch]) for batch in validation] == [[2, 3]]
    assert set(training.skipped) == set(validation.skipped) == {"sample 0", "sample 1", "sample 4"}
    assert "sample 4 is damaged" in caplog.text


def test_skipping_hides_neither_a_bug_nor_a_wholly_unreadable_set():
    with pytest.raises(ZeroDivisionError):
        epochs(on_error="skip", crashes=(3,))
    with pytest.raises(DataError, match="too many to skip"):
        epochs(on_error="skip", unreadable=tuple(range(12)), delay=0)


def _resources():
    gc.collect()
    time.sleep(0.2)
    process = psutil.Process()
    return np.array([threading.active_count(), len(process.children()), process.num_fds()])


@pytest.mark.parametrize(("engine", "count"), [(ENGINES[1], 100), (ENGINES[3], 100), (ENGINES[4], 5)], ids=str)
def test_abandoned_iterators_leave_nothing_behind(engine, count):
    loader = NumbersDataModule(**engine).train_dataloader()
    list(loader)
    before = _resources()
    for _ in range(count):
        next(iter(loader))
    assert (_resources() <= before + 3).all()
    assert sorted(indices_of(loader)) == list(range(12))


def test_the_collector_closes_an_iterator_without_waiting_for_its_threads(monkeypatch):
    """It may run while its thread holds a lock that they need."""
    lock, blocked, ended, got_it = threading.Lock(), threading.Event(), threading.Event(), []

    def fill(job, rows):
        time.sleep(0.002)
        if 2 in job.indices[rows]:
            blocked.set()
            got_it.append(lock.acquire(timeout=5))
            ended.set()

    monkeypatch.setattr(NumbersJob, "fill", fill)
    loader = NumbersDataModule(num_workers=2).val_dataloader()
    with lock:
        cycle = [iter(loader)]
        cycle.append(cycle)
        next(cycle[0])
        assert blocked.wait(30)
        del cycle
        gc.collect()
    assert ended.wait(30) and got_it == [True]


def test_an_iterator_that_is_dropped_has_stopped_its_threads():
    before = set(threading.enumerate())
    next(iter(NumbersDataModule(num_workers=2, delay=0.02).train_dataloader()))
    assert set(threading.enumerate()) <= before


def test_a_task_that_waits_for_the_disk_lends_its_core():
    before, pool, other_ran, ended = set(threading.enumerate()), Pool(1), threading.Event(), SimpleQueue()

    def wait():
        pool.submit(other_ran.set)
        about_to_wait()
        ended.put(other_ran.wait(10))

    about_to_wait()  # Off a pool's thread.
    pool.submit(wait)
    assert ended.get(timeout=30)
    pool.close()
    assert set(threading.enumerate()) <= before


def test_a_program_may_end_with_an_iterator_open():
    program = """
import datamodules.core.workers.pool as pool
from tests.support import NumbersDataModule
pool.kept = batches = iter(NumbersDataModule(num_workers=2, delay=0.02).train_dataloader())
next(batches), next(batches)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    assert b"Exception ignored" not in done.stderr


def test_dropped_loaders_take_their_threads_along():
    before = _resources()
    for _ in range(20):
        epochs(1, num_workers=3)
    assert (_resources() <= before).all()


def test_ctrl_c_stops_the_workers_and_the_loader_still_works():
    loader = NumbersDataModule(train_size=200, delay=0.02, num_workers=2).train_dataloader()
    before = _resources()
    with pytest.raises(KeyboardInterrupt):
        for number, _ in enumerate(loader):
            if number == 2:
                threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert (_resources() <= before).all()
    assert len(next(iter(loader))) == 2


def test_a_fork_after_threads_have_run():
    loader, context = NumbersDataModule(num_workers=2).train_dataloader(), multiprocessing.get_context("fork")
    list(loader)
    results = context.Queue()
    child = context.Process(target=lambda: results.put([listed(batch) for batch in loader]))
    child.start()
    assert results.get(timeout=60) == [listed(batch) for batch in loader] == epochs()[1]
    child.join()


def test_automatic_workers_are_this_process_share_and_are_logged(monkeypatch, caplog):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("datamodules.core.runtime.limits._limits", lambda *_: [])
    assert [Placement(neighbours=count).cores() for count in (1, 4, 16)] == [8, 2, 1]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert Placement(neighbours=4).cores() == 8
    with caplog.at_level(logging.INFO, "datamodules"):
        epochs(1)
    assert "8 worker threads" in caplog.text


def test_a_buffer_returns_only_when_its_last_view_has_died():
    pool = BufferPool()
    array = pool.take((1 << 20,), np.float32)
    address, view = array.ctypes.data, torch.from_numpy(array[5:])[3:]
    del array
    assert (other := pool.take((1 << 20,), np.float32)).ctypes.data != address
    del view
    assert pool.take((1 << 20,), np.float32).ctypes.data == address != other.ctypes.data


def test_substitutes_come_from_the_samples_that_training_uses():
    found = epochs(on_error="skip", unreadable=(1,), train_size=100, overfit_indices=[0, 1, 2, 3])
    assert {index for epoch in found for index in indices_of(epoch)} == {0, 2, 3}


def test_worker_processes_outlive_the_ctrl_c_that_a_terminal_sends_them():
    others = set(psutil.Process().children())
    loader = NumbersDataModule(use_fast_dataloader=False, num_workers=2).train_dataloader()
    list(loader)
    workers = set(psutil.Process().children()) - others
    assert len(workers) >= 2
    for worker in workers:
        worker.send_signal(signal.SIGINT)
    time.sleep(0.2)
    assert sorted(indices_of(loader)) == list(range(12))


def test_a_child_can_compile_though_a_thread_was_compiling_when_it_was_forked():
    from numba.core.compiler_lock import global_compiler_lock

    from datamodules.core.runtime import jit  # noqa: F401

    def compile_something(began, seconds):
        with global_compiler_lock:
            began.set()
            time.sleep(seconds)

    threading.Thread(target=compile_something, args=(began := threading.Event(), 0.3)).start()
    began.wait()
    child = multiprocessing.get_context("fork").Process(target=compile_something, args=(threading.Event(), 0))
    child.start(), child.join(30), child.kill()
    assert child.exitcode == 0
