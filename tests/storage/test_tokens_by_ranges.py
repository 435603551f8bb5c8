import numpy as np
import pytest

import datamodules
from tests.storage.helpers import files_of, write
from tests.support import first_batches, same


@pytest.mark.parametrize("name", ["d", "a.tar", "stored.zip"])
def test_flat_token_files_are_read_by_ranges_and_need_no_room(tmp_path, server, name):
    (folder := tmp_path / "plain").mkdir()
    tokens = np.random.default_rng(0).integers(10, 5000, (2, 2_000_000), np.uint16)
    np.save(folder / "a.npy", tokens[0]), tokens[1].tofile(folder / "b.bin")
    path = write(tmp_path / name, files_of(folder))
    fields = {"token_dtype": "uint16", "max_sequence_length": 64, "batch_size": 4}

    def start(data_dir, **more):
        module = datamodules.create("gpt_hdf5", data_dir=data_dir, **fields, **more)
        found = first_batches(module.train_dataloader(), 3), first_batches(module.val_dataloader(), 2)
        module.teardown()
        return found

    expected = start(folder)
    assert same(start(path, cache_size=10_000), expected)
    assert same(start(f"{server.url}/{name}", cache_size=10_000), expected)
    assert name == "a.tar" or server.sent < tokens.nbytes / 3  # A scan passes through members of this size.
    assert same(start(f"{server.url}/{name}"), expected)
