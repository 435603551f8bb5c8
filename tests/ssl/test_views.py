import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import datamodules
from datamodules.core.manifest.strings import Strings
from datamodules.core.storage import storage
from tests.support import smooth_picture

RAW = {"mean": 0, "std": 1 / 255, "num_workers": 0, "input_height": 16, "val_fraction": 0}
WHOLE = {"min_area": 1, "color_twist_prob": 0, "gray_prob": 0, "blur_prob": 0, "hflip_prob": 0}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """One picture 400 times, without labels."""
    folder, picture = tmp_path_factory.mktemp("flat"), smooth_picture(0, 16, 16)
    for number in range(400):
        picture.save(folder / f"{number:03}.png")
    return folder


def views(name, folder, **fields):
    (batch,) = datamodules.create(name, data_dir=folder, batch_size=400, **RAW | fields).train_dataloader()
    assert batch.target.tolist() == [-1] * 400
    return batch.views


@pytest.mark.parametrize("field", ["hflip_prob", "vflip_prob", "color_twist_prob", "gray_prob", "blur_prob"])
def test_views_draw_apart(copies, field, backend):
    plain = torch.tensor(np.array(smooth_picture(0, 16, 16))).permute(2, 0, 1)
    drawn = views("simclr", copies, backend=backend, blur_sigma=1, **WHOLE | {field: 0.5})
    first, second = (((view - plain).abs() > 0.5).flatten(1).any(dim=1) for view in drawn)
    assert (2 * first + second).bincount().tolist() == pytest.approx([100] * 4, abs=30)


def test_simclr_greys_a_fifth_and_brightens_as_much_as_it_darkens(copies):
    both = torch.cat(views("simclr", copies, min_area=1))
    assert (both[:, 0] - both[:, 1]).abs().amax(dim=(1, 2)).lt(0.5).float().mean() == pytest.approx(0.2, abs=0.04)
    change = both.mean(dim=(1, 2, 3)) / np.mean(smooth_picture(0, 16, 16))
    assert (change < 0.7).float().mean() == pytest.approx((change > 1.3).float().mean().item(), abs=0.07)


def test_overhead_views_turn_all_the_way_round_each_by_its_own_angle(tmp_path, backend):
    dot = np.zeros((16, 16, 3), np.uint8)
    dot[7:9, 12:14] = 255
    for number in range(400):
        Image.fromarray(dot).save(tmp_path / f"{number}.png")
    drawn = views("simclr_overhead", tmp_path, backend=backend, **WHOLE | {"vflip_prob": 0})
    axis = torch.arange(16) - 7.5
    angles = torch.stack([(view[:, 0] * (axis + 1j * axis[:, None])).sum(dim=(1, 2)).angle() for view in drawn])
    assert angles.histc(4, -np.pi, np.pi).tolist() == pytest.approx([300] * 4, abs=50)
    assert (angles.corrcoef() - torch.eye(3)).abs().max() < 0.15


def test_byols_views_differ_as_listed(copies):
    first, second = views("byol", copies, **WHOLE)
    assert len(first.unique(dim=0)) > 300
    assert (second.amax(dim=(1, 2, 3)) < 128).float().mean() == pytest.approx(0.2, abs=0.06)


def test_dino_makes_ten_views_of_one_decode_and_draws_them_side_by_side(copies, monkeypatch):
    reads, read = [], storage.read_many
    module = datamodules.create("dino", data_dir=copies, use_worker_cache=False)
    first = module.records("train").locations[0]
    assert module.train_dataset[1]  # The few files that give the dataset's depth have now been read.
    monkeypatch.setattr(storage, "read_many", lambda paths, most: reads.extend(Strings(paths)) or read(paths, most))
    assert [view.shape[1] for view in module.train_dataset[0].views] == [224] * 2 + [96] * 8
    assert (module.copies, reads) == (10, [first])
    assert sum(len(panel.images) for panel in module.show(count=2).axes) == 20


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("simclr", [T.Resize(32, T.InterpolationMode.BICUBIC), T.CenterCrop(28)]),
        ("simclr_overhead", [T.Resize((28, 28))]),
    ],
)
def test_evaluation_is_one_plain_view_of_every_file_in_order(tmp_path, name, steps, backend):
    pictures = [smooth_picture(number, 40, 60) for number in range(3)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    fields = RAW | {"input_height": 28, "batch_size": 2, "with_index": True, "backend": backend}
    batches = list(datamodules.create(name, data_dir=tmp_path, **fields).predict_dataloader())
    assert [(len(batch.views), batch.target.shape, batch.index.tolist()) for batch in batches] == [
        (1, (2,), [0, 1]),
        (1, (1,), [2]),
    ]
    expected = torch.stack([T.Compose([*steps, T.PILToTensor()])(picture) for picture in pictures])
    assert (torch.cat([batch.views[0] for batch in batches]) - expected).abs().mean() < 0.5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"views": [{"grey_prob": 1}]}, r"views\[0\] cannot set 'grey_prob'. Did you mean 'gray_prob'"),
        ({"views": [{}, {}], "copies": 3}, "copies is 3, but views lists 2"),
        ({"views": [{"max_area": 0.2}]}, r"at least min_area \(0.5\)"),
    ],
)
def test_faulty_views_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        datamodules.create("simclr", data_dir="demo", **fields)
