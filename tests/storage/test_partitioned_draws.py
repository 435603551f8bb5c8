from collections import Counter
from itertools import accumulate, chain, pairwise, product, repeat

import pytest

from datamodules.errors import ConfigError
from tests.storage.helpers import class_files, images, write


def drawn(loader, epochs):
    """The samples of each batch."""
    try:
        return [batch.index.tolist() for _ in range(epochs) for batch in loader]
    finally:
        loader.close()


def node(rank, ranks=2, **fields):
    fields = {"partitions": 2, "val_fraction": 0, "global_batch_size": 8, "shuffle_seed": 1} | fields
    return images(**fields).train_dataloader().shard(rank, ranks)


@pytest.mark.parametrize("repeats", [False, True])
def test_weights_hold_and_nodes_share_next_to_nothing(tmp_path, repeats):
    write(tmp_path, class_files(56, ("train",), ("cat",)) | class_files(8, ("train",), ("dog",), first=99))
    fields = {"sampler": "repeated-aug", "ra_sampler_num_repeat": 2} if repeats else {}
    fields |= {"data_dir": tmp_path, "sample_weights": [1] * 56 + [7] * 8}
    seen = [Counter(chain(*drawn(node(rank, **fields), 10))) for rank in range(2)]
    assert len(seen[0].keys() & seen[1].keys()) <= 1
    dogs = sum(count for index, count in (seen[0] + seen[1]).items() if index >= 56)
    assert dogs == pytest.approx(320, abs=12)


def test_each_node_mixes_its_own_share_of_every_source(tmp_path):
    write(tmp_path / "a", class_files(16, ("train",))), write(tmp_path / "b", class_files(7, ("train",), first=99))
    mixture = [{"data_dir": tmp_path / "a", "weight": 7}, {"data_dir": tmp_path / "b", "weight": 1}]
    fields = {"data_dir": None, "mixture": mixture, "num_samples": 16}
    halves = [drawn(node(rank, **fields), 7) for rank in range(2)]
    steps = [first + second for first, second in zip(*halves, strict=True)]
    assert not set(chain(*halves[0])) & set(chain(*halves[1]))
    assert all(sum(index >= 32 for index in step) == 1 for step in steps)
    counts = Counter(chain(*steps))
    assert {counts[index] for index in range(32)} == {3, 4} and {counts[index] for index in range(32, 46)} == {1}

    first = node(0, 1, **fields)
    begun = [*first, next(running := iter(first))]
    assert [batch.index.tolist() for batch in begun] == steps[:3]
    (resumed := node(1, **fields)).load_state_dict(first.state_dict())
    assert drawn(resumed, 3) == halves[1][3:8]
    del running
    first.close()
    with pytest.raises(ConfigError, match="drop_last"):
        len(node(0, drop_last=False, **fields))


@pytest.mark.parametrize("steps", [3, 6, 8], ids=["mid-epoch", "at an epoch's end", "in the second epoch"])
def test_each_part_goes_on_where_it_stopped_under_new_weights_or_a_new_batch(tmp_path, steps):
    sizes = {"a": 22, "b": 14, "c": 10}
    for first, (name, size) in enumerate(sizes.items()):
        write(tmp_path / name, class_files(size // 2, ("train",), first=99 * first))
    seen, state = [], None
    runs = [
        ((7, 2, 3), 8, steps),
        ((1, 5, 2), 8, 12 - steps),
        ((1, 5, 2), 6, 8),
        ((4, 3, 9), 12, 7),
        ((4, 3, 9), 12, 9),
    ]
    for weights, batch, count in runs:
        mixture = [{"data_dir": tmp_path / name, "weight": weight} for name, weight in zip(sizes, weights, strict=True)]
        loader = node(0, 1, data_dir=None, mixture=mixture, num_samples=48, global_batch_size=batch)
        if state is not None:
            loader.load_state_dict(state)
        batches = chain.from_iterable(repeat(loader))
        seen += [next(batches).index.view(2, -1).tolist() for _ in range(count)]
        state = loader.state_dict()
        loader.close()
    for part, (start, stop) in product(range(2), pairwise([0, *accumulate(sizes.values())])):
        own, size = [index for step in seen for index in step[part] if start <= index < stop], (stop - start) // 2
        passes = [own[first : first + size] for first in range(0, len(own), size)]
        assert len(set(own)) == size and all(len(set(each)) == len(each) for each in passes)
