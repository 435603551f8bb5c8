"""A mixture inside a user's wrapper."""

import pytest

from tests.language.test_mixtures import Keeper, by_source, weighed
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
