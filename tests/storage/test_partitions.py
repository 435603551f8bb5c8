import numpy as np
import pytest

from datamodules.core.order.partitions import Partitioned
from datamodules.core.order.samplers import Shuffled
from datamodules.errors import ConfigError
from tests.storage.helpers import class_files, images, write


@pytest.mark.parametrize(("length", "parts", "batch"), [(1003, 4, 8), (7, 2, 2), (3, 4, 4), (640, 5, 20), (129, 2, 64)])
def test_every_sample_comes_once_and_always_in_its_part(length, parts, batch):
    epochs = [Partitioned(parts, batch, Shuffled(length))(0, epoch, np.arange(length)) for epoch in range(3)]
    owners = {}
    for indices in epochs:
        assert sorted(indices) == list(range(length))
        for position, index in enumerate(indices[: length // batch * batch]):
            assert owners.setdefault(index, part := position % batch // (batch // parts)) == part
    assert length < 10 or (epochs[0] != epochs[1]).mean() > 0.9


@pytest.mark.parametrize("name", ["d", "a.tar", "a.zip"])
def test_each_of_two_nodes_fetches_its_share(tmp_path, server, name):
    from datamodules.cli import main

    path = write(tmp_path / "bucket" / name, files := class_files(128, ("train",), side=64))
    assert main(["index", "imagenet", f"data.data_dir={path}"]) == 0
    size, seen = path.stat().st_size if path.is_file() else sum(map(len, files.values())), []
    for node in range(2):
        server.sent = 0
        fields = {"partitions": 2, "val_fraction": 0, "batch_size": 32, "cache_dir": tmp_path / f"node{node}"}
        loader = images(f"s3://bucket/{name}", storage_options=server.options, **fields).train_dataloader()
        loader.shard(node, 2)
        epochs = [
            [sample for batch in loader for sample in zip(batch.index.tolist(), batch.target.tolist(), strict=True)]
            for _ in range(3)
        ]
        loader.close()
        assert 0.45 * size < server.sent < 0.55 * size
        assert {target for _, target in epochs[0]} == {0, 1}
        seen += [index for index, _ in epochs[2]]
    assert sorted(seen) == list(range(256))


def test_resuming_on_other_ranks(tmp_path):
    folder = write(tmp_path, class_files(24, ("train",)))

    def loader(rank, ranks, **fields):
        fields = {"partitions": 2, "val_fraction": 0, "global_batch_size": 12} | fields
        return images(folder, **fields).train_dataloader().shard(rank, ranks)

    whole, states = [], []
    for batch in (first := loader(0, 1)):
        whole.append(batch.index.tolist()), states.append(first.state_dict())
    for ranks in (2, 4):
        rest = []
        for rank in range(ranks):
            (resumed := loader(rank, ranks)).load_state_dict(states[1])
            rest.append([batch.index.tolist() for batch in resumed])
        assert [[index for share in step for index in share] for step in zip(*rest, strict=True)] == whole[2:]
    for ranks, fields, cause in (
        (3, {}, "does not fit"),
        (1, {"partitions": 5}, "equally"),
    ):
        with pytest.raises(ConfigError, match=cause):
            len(loader(0, ranks, **fields))
    with pytest.raises(ConfigError, match="Cannot resume exactly"):
        loader(0, 1, partitions=4).load_state_dict(states[1])


def test_show_draws_any_number_of_samples(tmp_path):
    module = images(write(tmp_path / "d", class_files(12, ("train",))), partitions=3, batch_size=3, val_fraction=0)
    assert sum(len(axes.images) for axes in module.show(count=4).axes) == 4
