"""The loops and wrappers that people write give the samples of an unbroken run, wherever they are interrupted."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from datamodules.errors import ConfigError
from tests.support import NumbersDataModule, Recorder, SaveEverywhere, indices_of, listed, quiet_trainer

HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


def numbers(size=12, **settings):
    return NumbersDataModule(**{"train_size": size, "val_size": 1, "delay": 0, "num_workers": 0} | settings)


def epochs(count, size=12, **settings):
    loader = numbers(size, **settings).train_dataloader()
    return [[listed(batch) for batch in loader] for _ in range(count)]


def samples(batches):
    return [sample for batch in batches for sample in batch]


class Unsized:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class Sized(Unsized):
    def __len__(self):
        return len(self.inner)


class Stateful(Sized):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class EveryOther(Unsized):
    def __iter__(self):
        return itertools.islice(self.inner, 0, None, 2)

    def __len__(self):
        return (len(self.inner) + 1) // 2


class Swapping(Sized):
    """Holds a batch back, as a prefetcher or a shuffle buffer does."""

    def __iter__(self):
        batches = iter(self.inner)
        while pair := list(itertools.islice(batches, 2)):
            yield from reversed(pair)


def endless(loader):
    while True:
        yield from loader


class OwnIterator(Sized):
    def __iter__(self):
        self.batches = iter(self.inner)
        return self

    def __next__(self):
        return next(self.batches)


class Prefetching(OwnIterator):
    """Takes its first batch within `iter`, as CUDA prefetchers do."""

    def __iter__(self):
        self.ahead = next(super().__iter__().batches)
        return self

    def __next__(self):
        if self.ahead is None:
            raise StopIteration
        batch, self.ahead = self.ahead, next(self.batches, None)
        return batch


class FixedSteps:
    """Each epoch goes on where the last one stopped."""

    def __init__(self, inner):
        self.batches = endless(inner)

    def __iter__(self):
        return itertools.islice(self.batches, len(self))

    def __len__(self):
        return 3


def combined(mode, wrap=lambda loader: loader):
    return lambda loader: CombinedLoader([loader, wrap(numbers(6).train_dataloader())], mode)


RELOAD = {"reload_dataloaders_every_n_epochs": 1}
WRAPPERS = {
    "bare": (lambda loader: loader, {}),
    "sized": (Sized, {}),
    "unsized": (Unsized, {}),
    "stateful": (Stateful, {}),
    "tqdm": (lambda loader: tqdm(loader, disable=True), {}),
    "every other": (EveryOther, {}),
    "swapping": (Swapping, {}),
    "own iterator": (OwnIterator, {"limit_train_batches": 3}),
    "prefetching": (Prefetching, {}),
    "fixed steps": (FixedSteps, {}),
    "generator": (lambda loader: (batch for batch in loader), RELOAD),
    "islice": (lambda loader: itertools.islice(loader, 3), RELOAD),
    "endless": (endless, {"limit_train_batches": 3}),
    "max_size": (combined("max_size"), {}),
    "min_size": (combined("min_size"), {}),
    "cycle, one wrapped": (combined("max_size_cycle", Sized), {}),
}


class Model(Recorder):
    """Makes a new module each time that it is asked for a loader."""

    def __init__(self, wrap, asks_for_length=False, **settings):
        super().__init__(asks_for_length)
        self.wrap, self.settings = wrap, settings

    def train_dataloader(self):
        return self.wrap(numbers(**self.settings).train_dataloader())

    def val_dataloader(self):
        return numbers().val_dataloader()


def takes(count):
    class TakesIterator(Model):
        def training_step(self, dataloader_iter):
            batches = [batch for batch, _, _ in itertools.islice(dataloader_iter, count)]
            if not batches:
                raise StopIteration
            return super().training_step(batches)

    return TakesIterator


def fit(model, checkpoint=None, **options):
    options = {"max_epochs": 3, "num_sanity_val_steps": 0} | options
    quiet_trainer(**options).fit(model, ckpt_path=checkpoint, weights_only=True)
    return model.trained


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", WRAPPERS)
def test_any_wrapper_in_any_trainer_resumes_from_any_checkpoint(tmp_path, name, seed):
    draw, (wrap, options) = random.Random(f"{name}{seed}"), WRAPPERS[name]
    options = options | draw.choice([{}, {}, RELOAD, {"max_epochs": -1, "max_steps": 10}])
    options |= {"limit_val_batches": draw.choice([0, 1.0])}
    kind = draw.choice([takes(1), takes(2)]) if seed == 2 else Model
    settings = {"size": draw.randint(7, 10), "drop_last": draw.random() < 0.5, "asks_for_length": draw.random() < 0.3}
    saver = SaveEverywhere(tmp_path, *HOOKS)
    unbroken = fit(kind(wrap, **settings), callbacks=[saver], **options)
    assert len(set(map(str, unbroken))) == len(unbroken) >= 3
    for path, done in draw.sample(saver.saved, 6):
        again = SaveEverywhere(tmp_path / path.stem, "on_train_batch_end")
        resumed = fit(kind(wrap, **settings), path, callbacks=[again], **options)
        assert resumed == unbroken[done:], (path.name, done, options, settings)
    for path, more in again.saved[:1]:
        assert fit(kind(wrap, **settings), path, **options) == unbroken[done + more :], (path, done, options, settings)


@pytest.mark.parametrize("name", ["sized", "unsized", "tqdm", "generator"])
@pytest.mark.parametrize("options", [{}, RELOAD], ids=str)
def test_a_wrapper_that_changes_nothing_gets_the_bare_loaders_epochs(name, options):
    wrap, needed = WRAPPERS[name]
    assert fit(Model(wrap), **options | needed) == samples(epochs(3))


@pytest.mark.parametrize("name", ["sized", "unsized", "generator", "every other"])
def test_a_wrapped_epoch_that_max_steps_cut_short_goes_on(tmp_path, name):
    wrap, options = WRAPPERS[name]
    saver = SaveEverywhere(tmp_path, "on_train_epoch_end")
    fit(Model(wrap), max_steps=2, callbacks=[saver], **options)
    options = options | {"max_epochs": -1, "max_steps": 9}
    unbroken = fit(Model(wrap), **options)
    assert fit(Model(wrap), saver.saved[0][0], **options) == unbroken[2:]


def test_only_a_wrapper_that_is_not_one_for_one_reads_batches_again(tmp_path, caplog):
    for wrap, replays in ((Sized, False), (Swapping, True)):
        fit(Model(wrap), callbacks=[saver := SaveEverywhere(tmp_path, "on_train_batch_end")], max_epochs=1)
        fit(Model(wrap), saver.saved[2][0], max_epochs=1)
        assert ("Reading 3 batches again" in caplog.text) == replays


def test_a_place_that_cannot_be_known_is_refused(tmp_path):
    class InThread(Sized):
        def __iter__(self):
            with ThreadPoolExecutor(1) as pool:
                yield from pool.submit(list, self.inner).result()

    class Both(Stateful, Swapping):
        pass

    for wrap, cause in ((InThread, "on a thread"), (Both, "a state of its own")):
        saver = SaveEverywhere(tmp_path, "on_train_batch_end")
        assert sorted(fit(Model(wrap), callbacks=[saver])) == sorted(samples(epochs(3)))
        with pytest.raises(ConfigError, match=cause):
            fit(Model(wrap), saver.saved[2][0])


@pytest.mark.parametrize(
    ("wrap", "options", "cause"),
    [
        (lambda loader: itertools.chain([next(rest := iter(loader))], rest), RELOAD, "took a batch before"),
        (FixedSteps, {"reload_dataloaders_every_n_epochs": 2}, "between reloads"),
        (lambda loader: [Sized(numbers(6).train_dataloader()), FixedSteps(loader)], {}, "and another does not"),
    ],
)
def test_a_pass_that_began_too_early_to_be_followed_is_refused(tmp_path, wrap, options, cause):
    fit(Model(wrap), callbacks=[saver := SaveEverywhere(tmp_path, "on_train_batch_end")], max_steps=4, **options)
    with pytest.raises(ConfigError, match=cause):
        fit(Model(wrap), saver.saved[3][0], **options)


@pytest.mark.parametrize("name", ["bare", "sized"])
@pytest.mark.parametrize("asks_for_length", [False, True])
@pytest.mark.parametrize(("before", "after"), [(2, 5), (4, 1)])
def test_a_new_batch_size_mid_epoch_loses_and_repeats_nothing(tmp_path, name, asks_for_length, before, after):
    def model(batch_size):
        return Model(WRAPPERS[name][0], asks_for_length, size=13, batch_size=batch_size, drop_last=False)

    saver = SaveEverywhere(tmp_path, "on_train_batch_end", "on_validation_end")
    unbroken = fit(model(before), max_epochs=2, callbacks=[saver], val_check_interval=3)
    for path, done in saver.saved[:5]:
        again = SaveEverywhere(tmp_path / path.stem, "on_train_batch_end")
        resumed = fit(model(after), path, max_epochs=2, callbacks=[again])
        assert samples(resumed) == samples(unbroken[done:]), path.name
        assert samples(fit(model(3), again.saved[0][0], max_epochs=2)) == samples(resumed[1:]), path.name


@pytest.mark.parametrize("seed", range(60))
def test_plain_loops_on_any_ranks_go_on_with_any_batch(seed):
    draw = random.Random(seed)
    size, new_loaders = draw.randint(24, 40), draw.random() < 0.5
    wrap = draw.choice([iter, Unsized, lambda loader: tqdm(loader, disable=True)])

    def run(state, epochs_left, ranks, batch_size):
        """Each step's samples on all ranks, and rank 0's state after it."""
        shares = []
        for rank in range(ranks):
            module = numbers(size, batch_size=batch_size, drop_last=False, num_workers=draw.choice([0, 2]))
            loader = module.train_dataloader().shard(rank, ranks)
            holder = module if new_loaders else loader
            if state is not None:
                holder.load_state_dict(state)
            shares.append(share := [])
            for _ in range(epochs_left):
                for batch in wrap(module.train_dataloader().shard(rank, ranks) if new_loaders else loader):
                    if draw.random() < 0.3:
                        next(iter(loader))
                    share.append((listed(batch), holder.state_dict()))
                next(iter(loader))
        return [(samples(part for part, _ in step), step[0][1]) for step in zip(*shares, strict=True)]

    unbroken = run(None, 3, draw.randint(1, 3), draw.randint(1, 4))
    expected = samples(samples(epochs(3, size, drop_last=False)))
    assert samples(step for step, _ in unbroken) == expected
    stop = draw.randrange(len(unbroken) - 1)
    done = sum(len(step) for step, _ in unbroken[: stop + 1])
    resumed = run(unbroken[stop][1], 3 - done // size, min(draw.randint(1, 3), size - done % size), draw.randint(1, 4))
    assert samples(step for step, _ in resumed) == expected[done:]


def test_a_look_whose_iterator_is_kept_does_not_become_the_saved_place():
    loader = (module := numbers()).train_dataloader()
    for step, _ in enumerate(loader, 1):
        if step == 2:
            next(look := iter(loader))
        elif step == 4:
            assert loader.state_dict()["step"] == module.state_dict()["loader"]["step"] == 4
    look.close()


@pytest.mark.parametrize("name", ["bare", "sized"])
def test_a_checkpoint_that_is_saved_after_fit_and_validate_has_the_place(tmp_path, name):
    model, trainer = Model(WRAPPERS[name][0]), quiet_trainer(max_steps=8)
    trainer.fit(model)
    trainer.validate(model, verbose=False)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert fit(Model(model.wrap), tmp_path / "a.ckpt", max_epochs=-1, max_steps=18) == samples(epochs(3))[8:]


@pytest.mark.parametrize("holder", ["loader", "module", "wrapped loader"])
@pytest.mark.parametrize("steps", [2, 6])
def test_a_trainer_goes_on_from_the_state_of_a_plain_loop(holder, steps):
    loader = (module := numbers()).train_dataloader()
    list(loader), list(itertools.islice(loader, steps))
    resumed = numbers() if holder == "module" else numbers().train_dataloader()
    resumed.load_state_dict((module if holder == "module" else loader).state_dict())
    quiet_trainer(max_epochs=2).fit(model := Recorder(), Sized(resumed) if holder == "wrapped loader" else resumed)
    assert model.trained == samples(epochs(3 if steps == 2 else 4))[6 + steps :]


@pytest.mark.parametrize("name", ["bare", "sized"])
def test_the_tuners_trials_use_up_no_data(name):
    model, trainer = Model(WRAPPERS[name][0]), quiet_trainer(max_epochs=2)
    Tuner(trainer).lr_find(model, num_training=9, early_stop_threshold=None, update_attr=False)
    model.trained.clear()
    trainer.fit(model)
    assert model.trained == samples(epochs(2))


def test_the_tuner_scales_only_the_batch_size_that_counts():
    module = numbers(global_batch_size=4)
    with pytest.raises(ConfigError, match="batch_arg_name='global_batch_size'"):
        Tuner(quiet_trainer()).scale_batch_size(Recorder(), module)
    assert Tuner(quiet_trainer()).scale_batch_size(Recorder(), module, batch_arg_name="global_batch_size") == 12


def test_a_copy_in_a_stock_loaders_worker_must_be_told_its_epoch():
    class Batches(Unsized, IterableDataset):
        pass

    outer = DataLoader(Batches(loader := numbers().train_dataloader()), batch_size=None, num_workers=1)
    with pytest.raises(ConfigError, match="set_epoch"):
        list(outer)
    loader.set_epoch(1)
    assert list(map(listed, outer)) == epochs(2)[1]


def test_a_slice_of_each_new_loader_is_a_new_epoch():
    module = numbers()
    found = [list(map(listed, itertools.islice(module.train_dataloader(), 2))) for _ in range(3)]
    assert found == [epoch[:2] for epoch in epochs(3)]


@pytest.mark.parametrize("name", ["bare", "sized"])
def test_overfit_batches_repeats_the_same_batches(name):
    assert fit(Model(WRAPPERS[name][0]), overfit_batches=2) == epochs(1)[0][:2] * 3


@pytest.mark.parametrize("one_size", [True, False])
@pytest.mark.parametrize("unreadable", [(), (1,), (0, 3, 6)])
def test_ranks_evaluate_in_equal_steps_and_each_sample_once(monkeypatch, one_size, unreadable):
    monkeypatch.setattr(NumbersDataModule, "has_one_size", lambda *_: one_size)
    module = numbers(val_size=7, batch_size=1, unreadable=unreadable, on_error="skip")
    loaders = [module.val_dataloader().shard(rank, 3) for rank in range(3)]
    shares = [list(loader) for loader in loaders]
    assert {*map(len, shares), *map(len, loaders)} == {2 if one_size else 3}
    assert sorted(indices_of(samples(shares))) == sorted(set(range(7)) - set(unreadable))
    assert {batch.shape[1] for batch in samples(shares)} == {2}
    assert one_size or max(map(len, samples(shares))) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward"])
@pytest.mark.parametrize("name", ["bare", "swapping"])
def test_a_run_that_was_resumed_after_an_exception_saves_exact_checkpoints(tmp_path, hook, name):
    class Fails(Callback):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "failed.ckpt")

    def run(checkpoint=None, *callbacks):
        return fit(Model(WRAPPERS[name][0]), checkpoint, callbacks=list(callbacks), limit_train_batches=5)

    setattr(fails := Fails(), hook, lambda trainer, *_: 1 / (trainer.global_step - 2))
    with pytest.raises(ZeroDivisionError):
        run(None, fails)
    rest, saver = run()[2:], SaveEverywhere(tmp_path, *HOOKS)
    assert run(tmp_path / "failed.ckpt", saver) == rest
    for path, done in saver.saved[:7]:
        assert run(path) == rest[done:], path.name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
@pytest.mark.parametrize("options", [{}, RELOAD], ids=str)
@pytest.mark.parametrize("steps", [2, 3, 4, 6])
def test_combined_loaders_finish_an_epoch_that_was_cut_short(tmp_path, mode, options, steps):
    saver = SaveEverywhere(tmp_path, "on_train_epoch_end")
    fit(Model(combined(mode)), max_steps=steps, callbacks=[saver], **options)
    resumed = fit(Model(combined(mode)), saver.saved[-1][0], max_epochs=4, **options)
    assert len(resumed) > 4 and resumed == fit(Model(combined(mode)), max_epochs=4, **options)[steps:][: len(resumed)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bare", "sized"])
@pytest.mark.parametrize("options", [{}, {"max_epochs": -1, "max_steps": 9}], ids=str)
def test_epochs_that_the_model_ends_early_resume_exactly(tmp_path, name, options):
    class EndsEarly(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    saver = SaveEverywhere(tmp_path, *HOOKS)
    unbroken = fit(EndsEarly(WRAPPERS[name][0]), callbacks=[saver], **options)
    assert unbroken == samples(epoch[:3] for epoch in epochs(3))
    for path, done in saver.saved[:-2]:
        assert fit(EndsEarly(WRAPPERS[name][0]), path, **options) == unbroken[done:], path.name


def test_one_loader_in_two_places_is_refused_mid_epoch(tmp_path):
    model = Model(lambda loader: [loader, loader])
    fit(model, callbacks=[saver := SaveEverywhere(tmp_path, "on_train_batch_end")], max_steps=2)
    with pytest.raises(ConfigError, match="one loader twice"):
        fit(model, saver.saved[1][0])


def test_numpys_numbers_leave_a_state_that_loads_with_weights_only(tmp_path):
    loader = numbers().train_dataloader().shard(*np.array([0, 2]))
    loader.set_epoch(np.int64(2))
    list(loader)
    torch.save(loader.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True)["epoch"] == 2
    with pytest.raises(ConfigError, match="epoch has '2'"):
        loader.set_epoch("2")


def test_a_module_and_its_loader_take_each_others_states():
    loader = (module := numbers()).train_dataloader()
    list(itertools.islice(loader, 2))
    (other := numbers()).load_state_dict(loader.state_dict())
    (fresh := numbers().train_dataloader()).load_state_dict(module.state_dict())
    assert list(map(listed, other.train_dataloader())) == list(map(listed, fresh)) == epochs(1)[0][2:]
