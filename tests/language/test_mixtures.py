"""Subsets, holdouts, epoch lengths and mixtures."""

import json
import logging
import random
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

from datamodules.classification import ImageFolderDataModule
from datamodules.core.order.mixture import quotas
from datamodules.core.order.samplers import InOrder, Shuffled
from datamodules.core.order.version1 import Mixed, Repeated
from datamodules.core.splits.ranges import parse_subset
from datamodules.errors import ConfigError, DataError
from datamodules.language.demo import write_demo_tokenizer
from tests.language.tokens import make_samples, numbers, plain, whole, write_h5
from tests.support import first_batches, index_of, quiet_trainer, write_photographs


def source(tmp_path, first, count, weight, params=None, **more):
    folder = write_h5(tmp_path / str(first) / "a.h5", make_samples(count, first=first), params)
    return {"data_dir": folder, "weight": weight, **more}


def test_a_subset_keeps_the_stated_indices(tmp_path):
    folder = write_h5(tmp_path / "a.h5", make_samples(100))
    found = numbers(plain("gpt_hdf5", folder, data_subset="0.1-0.29, .7-1").train_dataloader())
    assert found == [*range(10, 29), *range(70, 100)]


def test_a_damaged_subset_is_refused_or_sound():
    draw, outcomes = random.Random(0), Counter()
    for _ in range(5000):
        text = list("0.1-0.3,0.7-1.0")
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(text) + 1)
            text[at : at + draw.randint(0, 2)] = draw.choice(["", "nan", "1e9", "9" * 5000, *"0123456789.,- ;٣\0"])
        text = "".join(text)
        try:
            edges = [edge for pair in parse_subset(text) for edge in pair]
        except ConfigError as error:
            outcomes["refused"] += "data_subset" in str(error)
        else:
            outcomes["read"] += 1
            assert edges == sorted(edges) and 0 <= edges[0] < edges[-1] <= 1
            assert list(map(float, edges)) == [float(edge) for edge in text.replace(",", "-").split("-")]
    assert outcomes.total() == 5000 and outcomes["read"] > 100


@pytest.mark.parametrize(("count", "fraction", "held"), [(1000, 0.1, 100), (1000, None, 64), (9, None, 0), (3, 1, 2)])
def test_a_holdout_is_apart_from_training_and_has_the_stated_size(tmp_path, count, fraction, held):
    module = plain("gpt_hdf5", write_h5(tmp_path / "a.h5", make_samples(count)), val_fraction=fraction, batch_size=99)
    kept, out = (
        numbers(module.train_dataloader()),
        numbers(module.val_dataloader()) if held else module.val_dataloader(),
    )
    assert len(out) == held and sorted(kept + out) == list(range(count))


def test_a_holdout_covers_the_data_and_follows_only_the_split_seed(tmp_path):
    folder = write_h5(tmp_path / "a.h5", make_samples(200))

    def held(**settings):
        return numbers(plain("gpt_hdf5", folder, val_fraction=0.1, **settings).val_dataloader())

    assert held() == held(shuffle_seed=5) != held(split_seed=1)
    assert len(held()) == 20 and {number // 50 for number in held()} == {0, 1, 2, 3}


def test_num_samples_sets_the_epochs_length(tmp_path):
    folder = write_h5(tmp_path / "a.h5", make_samples(10))
    assert numbers(plain("gpt_hdf5", folder, num_samples=4).train_dataloader()) == [0, 1, 2, 3]
    assert numbers(plain("gpt_hdf5", folder, num_samples=13).train_dataloader()) == [*range(10), 0, 1, 2]
    loader = plain("gpt_hdf5", folder, num_samples=25, shuffle=True).train_dataloader()
    first, second = Counter(numbers(loader)), Counter(numbers(loader))
    assert sorted(first.values()) == [2] * 5 + [3] * 5 and first != second


def test_quotas():
    assert quotas([100, 1000], [1, 1], None) == (1000, 1000)
    assert quotas([10, 10**9], [0.99, 0.01], None) == (10, 1)
    assert quotas([5] * 30, [1] * 30, None) == (5,) * 30
    assert quotas([9, 9, 9], [0.5, 0.5, 1e-9], 10) == (4, 5, 1)


@pytest.mark.parametrize("scale", [1, 10**7])
def test_weights_hold_in_every_stretch(scale):
    counts = [count * scale + 1 for count in (650, 220, 55, 70, 3)]
    sampler = Mixed(tuple(Repeated(Shuffled(count), count) for count in counts), shuffled=True)
    indices = sampler(3, 1, np.arange(sampler.length - 1003, sampler.length))
    assert len(set(indices)) == 1003 and indices.min() >= 0 and indices.max() < sampler.length
    for number, count in enumerate(counts):
        running = np.cumsum(np.searchsorted(np.cumsum(counts), indices, "right") == number)
        assert np.ptp(running - np.arange(1, 1004) * count / sampler.length) < 3


def test_unshuffled_sources_keep_their_order_and_a_light_one_moves_on():
    sampler = Mixed((Repeated(InOrder(6), 9), Repeated(InOrder(100), 3)), shuffled=False)
    for epoch in range(2):
        indices = sampler(0, epoch, np.arange(12))
        assert indices[indices < 6].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
        assert (indices[indices >= 6] - 6).tolist() == [3 * epoch, 3 * epoch + 1, 3 * epoch + 2]


def test_a_mixture_holds_out_validates_and_reports_each_source(tmp_path, caplog):
    caplog.set_level(logging.INFO, "datamodules")
    mixture = [source(tmp_path, 0, 20, 1), {"data_dir": "absent", "weight": 0}, source(tmp_path, 1000, 100, 1)]
    module = plain("gpt_hdf5", mixture=mixture, val_fraction=0.1, shuffle=True, with_index=True)
    counts, (small, large) = Counter(numbers(module.train_dataloader())), module.val_dataloader()
    assert Counter(counts.values()) == {5: 18, 1: 90} and "5 passes over its 18 samples" in caplog.text
    assert sorted([*counts, *numbers(small), *numbers(large)]) == [*range(20), *range(1000, 1100)]
    assert max(numbers(small)) < 20 and whole(large)["index"].tolist() == list(range(2, 12))


def test_entries_over_the_same_files_do_not_train_on_each_others_holdout(tmp_path):
    everything = source(tmp_path, 0, 100, 1)
    module = plain("gpt_hdf5", mixture=[everything, everything | {"data_subset": "0.33-0.8"}], val_fraction=0.2)
    held = {number for loader in module.val_dataloader() for number in numbers(loader)}
    assert len(held) == 20 and not held & set(numbers(module.train_dataloader()))


def test_sources_that_disagree_are_refused(tmp_path):
    first = source(tmp_path, 0, 8, 1, {"post-process": {"vocab_size": 50257}})
    other = source(tmp_path, 8, 8, 1, {"processing": {"vocab_size": 32000}})
    with pytest.raises(DataError, match=r"different vocabularies.*50257.*32000"):
        plain("gpt_hdf5", mixture=[first, other]).setup("fit")
    corpus = {"data_dir": write_h5(tmp_path / "corpus" / "a.h5", np.arange(99)), "weight": 1}
    with pytest.raises(DataError, match=r"sample format.*corpus format"):
        plain("gpt_hdf5", mixture=[first, corpus], max_sequence_length=8).setup("fit")


def test_ten_billion_samples_need_no_table_and_resume_at_once(tmp_path):
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(2 * 10**10 + 1)  # Sparse: it takes no room.
    np.ones(2001, np.uint8).tofile(tmp_path / "small.bin")
    mixture = [{"data_dir": tmp_path / name, "weight": weight} for name, weight in (("big.bin", 3), ("small.bin", 1))]
    settings = {"token_dtype": "uint8", "max_sequence_length": 2, "shuffle": True, "val_fraction": None}
    loader = plain("gpt_hdf5", mixture=mixture, **settings).train_dataloader()
    next(open_pass := iter(loader))
    state = loader.state_dict() | {"step": len(loader) - 3, "position": (len(loader) - 3) * loader.batch_size}
    open_pass.close()
    tracemalloc.start()
    resumed = plain("gpt_hdf5", mixture=mixture, **settings).train_dataloader()
    resumed.load_state_dict(state)
    batches, peak = first_batches(resumed, 9), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(loader) > 3 * 10**9 and len(batches) == 3 and peak < 5e6
    assert batches[0]["input_ids"][:, 0].sum() == 1


def require_whole_passes(samples, size):
    """No sample comes again before all `size` have come."""
    passes = [samples[start : start + size] for start in range(0, len(samples), size)]
    assert samples and all(len(set(each)) == len(each) for each in passes) and len(set(samples)) <= size


SIZES = {0: 50, 1000: 17, 2000: 40}


def weighed(tmp_path, weights, **settings):
    if not (tmp_path / "0").exists():
        for first, size in SIZES.items():
            source(tmp_path, first, size, 1)
    mixture = [
        {"data_dir": tmp_path / str(first), "weight": weight} for first, weight in zip(SIZES, weights, strict=True)
    ]
    return plain("gpt_hdf5", mixture=mixture, **{"shuffle": True, "drop_last": True} | settings)


def by_source(found):
    parts = [[number for number in found if number // 1000 * 1000 == first] for first in SIZES]
    for part, size in zip(parts, SIZES.values(), strict=True):
        require_whole_passes(part or [0], size)
    return parts


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_source_repeats_only_after_all_of_it_across_epochs(tmp_path, shuffle):
    loader = weighed(tmp_path, (3, 2, 1), num_samples=23, shuffle=shuffle).train_dataloader()
    parts = by_source([number for _ in range(18) for number in numbers(loader)])
    assert list(map(len, parts)) == pytest.approx([12 * 360 / 23, 7 * 360 / 23, 4 * 360 / 23], abs=2)
    loader = plain("gpt_hdf5", tmp_path / "0", num_samples=8, shuffle=shuffle).train_dataloader()
    require_whole_passes([number for _ in range(14) for number in numbers(loader)], 50)


class Keeper(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen += (batch["input_ids"][:, 0] // 100).tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("num_samples", [None, 30])
@pytest.mark.parametrize("first_steps", [3, 7])
@pytest.mark.parametrize("reload", [0, 1])
def test_weights_change_at_a_resume_and_each_source_goes_on(tmp_path, num_samples, first_steps, reload):
    def run(weights, steps, checkpoint=None, **settings):
        trainer = quiet_trainer(max_steps=steps, reload_dataloaders_every_n_epochs=reload)
        trainer.fit(
            model := Keeper(), weighed(tmp_path, weights, num_samples=num_samples, **settings), ckpt_path=checkpoint
        )
        trainer.save_checkpoint(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.ckpt")
        return model.seen, path

    first, start = run((1, 1, 0), first_steps)
    second, middle = run((0, 1, 3), first_steps + 20, start)
    third, _ = run((5, 1, 2), first_steps + 60, middle, batch_size=3)
    assert list(map(len, by_source(first + second + third))) == pytest.approx(
        [2 * first_steps + 75, 2 * first_steps + 35, 90], abs=6
    )
    assert not [number for number in second if number < 1000] and len(second) == 80
    early, pause = run((0, 1, 3), first_steps + 2, start)
    assert early + run((0, 1, 3), first_steps + 20, pause)[0] == second


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("stop", [4, 6])
def test_epochs_that_the_trainer_cuts_short_lose_nothing(tmp_path, reload, stop):
    def run(steps, checkpoint=None, **options):
        trainer = quiet_trainer(max_steps=steps, reload_dataloaders_every_n_epochs=reload, **options)
        trainer.fit(model := Keeper(), weighed(tmp_path, (3, 2, 1), num_workers=2), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.seen

    by_source(unbroken := run(40))
    assert run(40, limit_train_batches=3) == unbroken
    assert run(stop, limit_train_batches=3) + run(40, tmp_path / f"{stop}.ckpt", limit_train_batches=3) == unbroken
    assert run(6, overfit_batches=2) == unbroken[:8] * 3


@pytest.mark.parametrize("new_loaders", [False, True])
def test_epochs_that_a_loop_cuts_short_lose_nothing(tmp_path, new_loaders):
    module, found = weighed(tmp_path, (3, 2, 1), num_workers=2), []
    loader, whole_epochs = module.train_dataloader(), weighed(tmp_path, (3, 2, 1)).train_dataloader()
    for steps in (3, 5, None, 2, None, None):
        found += numbers(islice(module.train_dataloader() if new_loaders else loader, steps))
    assert found == [number for _ in range(4) for number in numbers(whole_epochs)][: len(found)]


def test_set_epoch_goes_on_after_a_short_epoch_and_can_go_back(tmp_path):
    loader, found = weighed(tmp_path, (3, 2, 1)).train_dataloader(), []
    whole_epochs = weighed(tmp_path, (3, 2, 1)).train_dataloader()
    stream = [number for _ in range(3) for number in numbers(whole_epochs)]
    for epoch, steps in enumerate((3, 5, None, 2, 4)):
        if epoch == 4:
            state, loader = loader.state_dict(), weighed(tmp_path, (3, 2, 1)).train_dataloader()
            loader.load_state_dict(state)
        loader.set_epoch(epoch)
        found += numbers(islice(loader, steps))
    assert found == stream[: len(found)]
    loader.set_epoch(0)
    assert numbers(loader) + numbers(loader) == stream[: 8 * len(loader)]


def test_a_changed_source_is_still_refused_mid_epoch(tmp_path):
    batches = iter(loader := weighed(tmp_path, (1, 1, 1)).train_dataloader())
    next(batches)
    state = loader.state_dict()
    source(tmp_path, 1000, 16, 1)
    with pytest.raises(ConfigError, match="training data has changed"):
        weighed(tmp_path, (1, 1, 1)).train_dataloader().load_state_dict(state)


@pytest.mark.parametrize("name", ["gpt_text", "huggingface", "chat"])
def test_text_and_conversations_mix_as_tokens_do(tmp_path, name, backend):
    write_demo_tokenizer(tmp_path)
    for word, count in (("cat", 40), ("dog", 200)):
        (tmp_path / word).mkdir()
        texts = (f"{number}{f' {word}' * (3 + number % 5)}" for number in range(count))
        rows = (json.dumps({"text": text, "prompt": text, "completion": "It."}) + "\n" for text in texts)
        (tmp_path / word / "rows.jsonl").write_text("".join(rows))
    mixture = [{"data_dir": tmp_path / "cat", "weight": 3}, {"data_dir": tmp_path / "dog", "weight": 1}]
    template = {"chat_template": "{% for m in messages %}{{ m.content }}<e>{% endfor %}"}
    settings = {"tokenizer": tmp_path, "with_index": True, "shuffle": True, "val_fraction": 0.2, "backend": backend}
    settings |= template if name == "chat" else {"max_sequence_length": 16}
    module = plain(name, mixture=mixture, num_samples=40, **settings)
    alone, loader = plain(name, tmp_path / "cat", **settings), module.train_dataloader()
    indices = [index for _ in range(3) for batch in loader for index in index_of(batch)]
    require_whole_passes(
        cats := [index for index in indices if index < len(alone.train_dataset)], len(alone.train_dataset)
    )
    assert len(cats) == 90 and torch.equal(module.train_dataset[1]["labels"], alone.train_dataset[1]["labels"])
    first, second = module.val_dataloader()
    assert [batch["labels"].tolist() for batch in first] == [
        batch["labels"].tolist() for batch in alone.val_dataloader()
    ]
    batches = iter(loader)
    next(batches)
    (resumed := plain(name, mixture=mixture, num_samples=40, **settings).train_dataloader()).load_state_dict(
        loader.state_dict()
    )
    assert [*map(index_of, resumed)] == [*map(index_of, batches)] and len(second) > len(first)
    apart = plain(
        name, mixture=mixture[:1], val_mixture=mixture[1:], val_num_samples=5, **settings | {"val_fraction": None}
    )
    assert len(apart.val_dataset) == 5 and len(apart.train_dataset) > len(alone.train_dataset)
    with pytest.raises(DataError, match="trains on files that"):
        plain(name, mixture=[*mixture, {"data_dir": tmp_path / "cat" / "rows.jsonl", "weight": 1}], **settings).setup(
            "fit"
        )


def test_class_folders_mix_too(tmp_path):
    folders = [write_photographs(tmp_path / name, count) for name, count in (("few", 6), ("many", 30))]
    mixture = [{"data_dir": folder, "weight": weight} for folder, weight in zip(folders, (3, 1), strict=True)]
    module = ImageFolderDataModule(
        mixture=mixture, num_samples=16, batch_size=4, image_size=8, with_index=True, num_workers=0
    )
    loader, places = module.train_dataloader(), list(module.records("train").locations)
    found = [places[index] for _ in range(3) for batch in loader for index in index_of(batch)]
    require_whole_passes(few := [place for place in found if "/few/" in place], 6)
    assert len(few) == 36 and len(set(found)) == 18 and len(module.val_dataset) == 36


def test_a_mixture_of_pictures_takes_a_predict_dir(tmp_path):
    mixture = [{"data_dir": write_photographs(tmp_path / name), "weight": 1} for name in "ab"]
    module = ImageFolderDataModule(mixture=mixture, predict_dir=write_photographs(tmp_path / "new"), image_size=16)
    assert len(module.predict_dataset) == len(list((tmp_path / "new").rglob("*.*"))) == len(module.train_dataset)


def test_a_state_that_is_loaded_discards_what_was_read_ahead(tmp_path):
    old = weighed(tmp_path, (3, 2, 1), num_samples=24).train_dataloader()
    numbers(old)
    fresh, used = (weighed(tmp_path, (1, 1, 4), num_samples=24, num_workers=2).train_dataloader() for _ in range(2))
    numbers(used)
    for loader in (fresh, used):
        loader.load_state_dict(old.state_dict())
    assert numbers(used) == numbers(fresh)


@pytest.mark.parametrize("limit", [None, 4])
def test_partitions_go_on_where_they_stopped_under_a_trainer(tmp_path, limit):
    seen, checkpoint = [], None
    for weights, steps in (((3, 1, 0), 3), ((0, 2, 5), 17), ((5, 1, 2), 41), ((5, 1, 2), 60)):
        trainer = quiet_trainer(max_steps=steps, limit_train_batches=limit)
        data = weighed(tmp_path, weights, num_samples=30, partitions=2, num_workers=2)
        trainer.fit(model := Keeper(), data, ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / f"{steps}.ckpt")
        seen += model.seen
    for part, samples in enumerate(np.reshape(seen, (60, 2, 2)).swapaxes(0, 1)):
        for first, size in SIZES.items():
            own = [number for number in samples.ravel().tolist() if number // 1000 * 1000 == first]
            require_whole_passes(own, (size + 1 - part) // 2)
