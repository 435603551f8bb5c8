"""A mixture inside a user's wrapper."""

from itertools import islice

import pytest

from tests.language.test_mixtures import Keeper, by_source, weighed
from tests.language.tokens import numbers
from tests.support import quiet_trainer


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


@pytest.mark.parametrize("first_steps", [5, 8])
def test_weights_change_at_a_resume_and_each_source_goes_on(tmp_path, first_steps):
    def run(weights, steps, checkpoint=None):
        loader = Wrapper(weighed(tmp_path, weights, num_samples=32).train_dataloader())
        (trainer := quiet_trainer(max_steps=steps)).fit(model := Keeper(), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(path := tmp_path / f"{steps}.ckpt")
        return model.seen, path

    first, start = run((1, 1, 0), first_steps)
    second, _ = run((3, 1, 2), 30, start)
    by_source(first + second)
    early, pause = run((3, 1, 2), 16, start)
    assert early + run((3, 1, 2), 30, pause)[0] == second


@pytest.mark.parametrize("stop", [4, 6])
def test_epochs_that_are_cut_short_lose_nothing(tmp_path, stop):
    def run(steps, checkpoint=None, **options):
        loader, trainer = weighed(tmp_path, (3, 2, 1)).train_dataloader(), quiet_trainer(max_steps=steps, **options)
        trainer.fit(model := Keeper(), Wrapper(loader), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.seen

    by_source(unbroken := run(40))
    assert run(40, limit_train_batches=3) == unbroken
    assert run(stop, limit_train_batches=3) + run(40, tmp_path / f"{stop}.ckpt", limit_train_batches=3) == unbroken


class EveryOther(Wrapper):
    def __len__(self):
        return 3

    def __iter__(self):
        yield from islice(self.loader, 1, 6, 2)


@pytest.mark.parametrize("stop", [6, 7])
def test_a_wrapper_that_stops_early_and_is_replayed(tmp_path, stop):
    def run(steps, checkpoint=None, weights=(3, 2, 1)):
        model, trainer = Keeper(), quiet_trainer(max_steps=steps)
        model.train_dataloader = lambda: EveryOther(weighed(tmp_path, weights).train_dataloader())
        trainer.fit(model, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.seen

    stream = numbers(weighed(tmp_path, (3, 2, 1)).train_dataloader())
    expected = [number for position, number in enumerate(stream[:96]) if position // 4 % 2]
    assert run(stop) + run(12, tmp_path / f"{stop}.ckpt") == run(12) == expected
    reweighed = run(12, tmp_path / f"{stop}.ckpt", (0, 0.5, 1))
    assert len(reweighed) == 4 * (12 - stop) and min(reweighed) >= 1000
