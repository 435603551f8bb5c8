import gc
import multiprocessing
import sys

import psutil
import pytest

from datamodules.classification import ImageFolderDataModule
from datamodules.imaging.source import FileSource
from tests.support import write_photographs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory accounts")


def anonymous_bytes():
    gc.collect()
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def test_memory_is_flat_over_twenty_epochs(tmp_path, backend):
    module = ImageFolderDataModule(data_dir=write_photographs(tmp_path, 48), batch_size=8, backend=backend)
    loader, used = module.train_dataloader(), []
    for epoch in range(30):
        assert sum(len(batch.image) for batch in loader) == sum(len(batch.image) for batch in module.val_dataloader())
        if epoch in (9, 29):
            used.append(anonymous_bytes())
    assert used[1] - used[0] < 150e6  # Those twenty epochs made 1,150 MB of batches.


class Paths(FileSource):
    def read(self, record):
        raise NotImplementedError


def test_a_forked_worker_copies_none_of_a_million_paths():
    names = [f"n{number // 1000:08}/n{number // 1000:08}_{number}.JPEG" for number in range(1_000_000)]
    source, context = Paths(names, names, settings=None), multiprocessing.get_context("fork")
    del names
    results = context.SimpleQueue()

    def visit():
        gc.disable()
        before = psutil.Process().memory_full_info().uss
        assert all(source.files(index) == [source.name(index)] for index in range(0, len(source), 20))
        results.put(psutil.Process().memory_full_info().uss - before)

    (child := context.Process(target=visit)).start()
    child.join(60)
    assert child.exitcode == 0 and results.get() < 8e6
