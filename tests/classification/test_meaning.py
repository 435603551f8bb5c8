"""Bands, depth, scale, labels by position, and what predictions say."""

import csv

import albumentations as A
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from lightning.pytorch import LightningModule
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datamodules
from datamodules.classification import IndexableDataModule
from datamodules.core.predictions import write_csv
from datamodules.errors import ConfigError, DataError
from tests.segmentation.helpers import noise, save
from tests.support import quiet_trainer

PLAIN = {"val_fraction": 0, "shuffle": False, "drop_last": False, "num_workers": 0}
AS_STORED = {"image_size": 16, "full_crop": True, "mean": 0, "std": 1, "max_value": 1}


def folders(root, picture, ending="tif", name="imagenet", options=None, **settings):
    for label in "ab":
        save(root / label / f"0.{ending}", picture, **options or {})
    return datamodules.create(name, data_dir=root, **PLAIN | settings)


def predicted(dm):
    return next(iter(dm.predict_dataloader()))[0]


@pytest.mark.parametrize(
    ("bands", "dtype", "layout"),
    [(13, np.uint16, "contig"), (5, np.int16, "separate"), (4, np.uint8, "contig"), (2, np.float32, None)],
)
def test_every_band_and_level_reaches_the_batch(tmp_path, backend, bands, dtype, layout):
    stored = noise(bands, 16, 16, top=30000, dtype=dtype)
    options = {"photometric": "minisblack", "planarconfig": layout}
    picture = np.moveaxis(stored, 0, 2) if layout == "contig" else stored
    dm = folders(tmp_path, picture, options=options, backend=backend, **AS_STORED)
    assert np.array_equal(predicted(dm)[0], stored) and dm.model_arguments()["channels"] == bands
    dm.bands = [1, 0]
    assert np.array_equal(predicted(dm)[0], stored[[1, 0]])


def write_jp2(path, stored):
    path.write_bytes(imagecodecs.jpeg2k_encode(stored, codecformat=path.suffix[1:], reversible=True))


def write_ppm(path, stored):
    path.write_bytes(b"P6 16 16 65535\n" + stored.astype(">u2").tobytes())


def write_band_by_band(path, stored):
    for band in np.moveaxis(stored, 2, 0):
        tifffile.imwrite(path, band, append=True)


@pytest.mark.parametrize(
    ("ending", "bands", "write"),
    [
        ("jp2", 3, write_jp2),
        ("jp2", 4, write_jp2),
        ("j2k", 2, write_jp2),
        ("ppm", 3, write_ppm),
        ("tif", 5, write_band_by_band),
    ],
)
def test_other_files_keep_their_bands_and_levels(tmp_path, backend, ending, bands, write):
    stored = noise(16, 16, bands, top=4096, dtype=np.uint16)
    for label in "ab":
        (tmp_path / label).mkdir()
        write(tmp_path / label / f"0.{ending}", stored)
    dm = datamodules.create("image_folder", data_dir=tmp_path, backend=backend, **PLAIN | AS_STORED)
    assert np.array_equal(predicted(dm)[0].permute(1, 2, 0), stored)


def test_samples_without_a_length_are_refused():
    with pytest.raises(ConfigError, match="zip has no length"):
        IndexableDataModule(train=zip([flat(0), flat(1)], [0, 1], strict=True)).train_dataloader()


@pytest.mark.parametrize(("dtype", "top"), [(np.uint16, 4095), (np.float32, 16383)])
def test_views_of_deep_images_are_augmented_as_8_bit_ones_are(tmp_path, backend, dtype, top):
    picture, settings = noise(16, 16, 5, top=60) + np.uint8(100), {"name": "simclr", "input_height": 8}
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    deep = (picture * (top / 255)).astype(dtype)
    views = [
        next(iter(folders(tmp_path / name, each, options=options, backend=backend, **settings).train_dataloader()))[0]
        for name, each in (("shallow", picture), ("deep", deep))
    ]
    shallow, deep = (torch.stack(each) for each in views)
    assert deep.shape == (2, 2, 5, 8, 8)
    torch.testing.assert_close(deep.clamp(shallow.min(), shallow.max()), shallow, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("bands", "dtype", "top"), [(13, np.uint16, 4000), (3, np.int32, 70000), (4, np.uint8, 256), (1, np.float64, 200)]
)
@pytest.mark.parametrize("planar", [False, True])
def test_arrays_are_read_as_files_are(tmp_path, backend, bands, dtype, top, planar):
    stored = noise(16, 16, bands, top=top, dtype=dtype)
    stored = stored / 199 if dtype == np.float64 else stored
    options = {"photometric": "minisblack", "planarconfig": "contig"} if bands > 1 else {}
    settings = {"image_size": 16, "backend": backend}
    files = folders(tmp_path, stored.squeeze(), options=options, **settings)
    samples = np.stack([np.moveaxis(stored, 2, 0) if planar else stored] * 2), [0, 1]
    arrays = IndexableDataModule(train=samples, **PLAIN | settings)
    assert torch.equal(predicted(arrays), predicted(files)) and arrays.model_arguments() == files.model_arguments()
    arrays = IndexableDataModule(train=samples, bands=[bands - 1], backend=backend, **PLAIN | AS_STORED)
    assert np.array_equal(predicted(arrays)[0, 0], stored[..., -1].astype(np.float32))


def test_an_array_s_alpha_is_dropped_and_a_deeper_array_is_not_crushed():
    colors = noise(16, 16, 3)
    opaque = np.dstack([colors, np.full((16, 16), 255, np.uint8)])
    dm = IndexableDataModule(train=([opaque] * 2, [0, 1]), **PLAIN | AS_STORED)
    assert np.array_equal(predicted(dm)[0].permute(1, 2, 0), colors)
    dm.test = [colors.astype(np.uint16) * 16], [0]
    with pytest.raises(DataError, match="sample 0 holds uint16 values"):
        predicted(dm)


def test_float_photographs_reach_a_transform_as_pillow_images_unless_bands_is_set():
    images, kinds = np.random.default_rng(0).random((2, 16, 16, 3)), set()
    for bands, kind in ((None, Image.Image), ([0, 1, 2], torch.Tensor)):
        own = {"val_transform": lambda image: kinds.add(type(image)) or image, "bands": bands}
        IndexableDataModule(train=(images, [0, 1]), **PLAIN | own).predict_dataset[0]
        assert issubclass(kinds.pop(), kind)


def test_large_floats_under_statistics_for_small_ones_need_max_value():
    dm = IndexableDataModule(train=(np.full((2, 8, 8), 204.0), [0, 1]), image_size=8, mean=0.5, std=0.25, **PLAIN)
    with pytest.raises(ConfigError, match="max_value=auto"):
        predicted(dm)
    dm.max_value = "auto"
    assert predicted(dm).mean().item() == pytest.approx(1.2)


def test_a_pretrained_model_s_statistics_do_not_crush_12_bits(tmp_path):
    from datamodules.models.pretrained import TimmClassifier

    defaults = TimmClassifier(2, "test_vit", pretrained=False).data_defaults
    for own, expected in (
        ({}, 4000 / 4095 * 2 - 1),
        ({"mean": 0, "std": 1}, 4000 / 65535),
        ({"mean": 0.5, "std": 1}, 4000 / 4095 - 0.5),
    ):
        (dm := folders(tmp_path, np.full((16, 16), 4000, np.uint16), "png", **own)).use_defaults(defaults)
        assert predicted(dm).mean().item() == pytest.approx(expected, abs=1e-3)


def test_a_checkpoint_keeps_the_range_that_was_found(tmp_path):
    trained = folders(tmp_path / "a", np.full((16, 16), 4000, np.uint16), "png")
    trained.setup("fit")
    dark = folders(tmp_path / "b", np.full((16, 16), 200, np.uint16), "png")
    dark.load_state_dict(trained.state_dict())
    assert predicted(dark)[0, 0, 0, 0].item() == pytest.approx((200 / 4095 - 0.485) / 0.229, abs=1e-4)


def test_no_data_is_filled(tmp_path, backend):
    stored = noise(16, 16, dtype=np.float32)
    stored[0], stored[1] = np.nan, -9999
    dm = folders(
        tmp_path, stored, options={"extratags": [(42113, "s", 0, "-9999", True)]}, backend=backend, **AS_STORED
    )
    assert np.array_equal(predicted(dm)[0, 0], np.where(stored > 0, stored, 0))


@pytest.mark.parametrize(
    ("odd", "message"), [(noise(13, 16, 16), "has 13 bands"), (noise(16, 16, top=4096, dtype=np.uint16), "same depth")]
)
def test_a_deep_file_among_photographs_is_refused(tmp_path, odd, message):
    dm = folders(tmp_path, noise(16, 16, 3), "png")
    tifffile.imwrite(tmp_path / "b/odd.tif", odd, photometric="minisblack")
    with pytest.raises(DataError, match=rf"odd\.tif.*{message}"):
        predicted(dm)


@pytest.mark.parametrize("settings", [{"name": "byol", "input_height": 8}, {"auto_augment": "randaugment"}])
def test_augmentations_for_8_bits_run_on_more(tmp_path, settings):
    sample = folders(tmp_path, noise(16, 16, top=4096, dtype=np.uint16), **settings).train_dataset[0][0][0]
    assert sample.isfinite().all() and sample.abs().max() < 10


def test_a_drawing_in_alpha_is_laid_on_white(tmp_path):
    drawing = Image.fromarray(np.dstack([np.zeros((16, 16, 3), np.uint8), noise(16, 16)]))
    expected = Image.alpha_composite(Image.new("RGBA", (16, 16), "white"), drawing).convert("L")
    assert np.array_equal(predicted(folders(tmp_path, drawing, "png", **AS_STORED))[0, 0], expected)


class View:
    """Keeps its steps in an attribute, as lightly's transforms do."""

    def __init__(self, *scaling):
        self.transform = T.Compose([T.RandomCrop(8), T.ColorJitter(0.5, 0.5), T.ToTensor(), *scaling])

    def __call__(self, picture):
        return self.transform(picture)


class MultiView:
    def __init__(self, *views):
        self.views = list(views)

    def __call__(self, picture):
        return [view(picture) for view in self.views]


@pytest.mark.parametrize(
    "transform",
    [
        MultiView(View(T.Normalize(0.5, 0.25)), View(T.Normalize(0.5, 0.25))),
        View(T.Lambda(lambda image: image * 255), T.Normalize(127.5, 63.75)),
        View(lambda image: image * 4 - 2),
        A.Compose([A.ColorJitter(p=1), A.Normalize(127.5, 63.75, max_pixel_value=1)]),
        lambda picture: torch.tensor(np.array(picture)).permute(2, 0, 1) / 63.75 - 2,
    ],
)
def test_evaluation_finds_the_scale_inside_a_transform(tmp_path, transform):
    picture = noise(16, 16, 3)
    dm = folders(tmp_path, picture, "png", "simclr", transform=transform, input_height=16, val_crop=None)
    np.testing.assert_allclose(predicted(dm)[0][0].permute(1, 2, 0), (picture / 255 - 0.5) / 0.25, atol=1e-4)


@pytest.mark.parametrize("step", [T.Grayscale(3), T.Grayscale(), lambda image: image.flip(0)])
def test_a_transform_that_changes_the_channels_needs_one_for_evaluation(tmp_path, step):
    transform = T.Compose([T.ToTensor(), step])
    with pytest.raises(ConfigError, match=r"changes the channels.*val_transform"):
        predicted(folders(tmp_path, noise(16, 16, 3), "png", transform=transform))
    predicted(folders(tmp_path, noise(16, 16, 3), "png", transform=transform, val_transform=transform))


@pytest.mark.parametrize(("step", "channels"), [(T.Grayscale(3), ()), (T.RandomGrayscale(0.8), (3,))])
def test_grey_that_is_random_or_changes_nothing_needs_none(tmp_path, step, channels):
    dm = folders(tmp_path, noise(16, 16, *channels), "png", transform=T.Compose([step, T.ToTensor()]))
    assert predicted(dm).shape == (2, 3, 16, 16)


def test_views_on_two_scales_are_refused(tmp_path):
    transform = MultiView(View(T.Normalize(0.5, 0.25)), View(T.Normalize(0.1, 0.5)))
    with pytest.raises(ConfigError, match="val_transform"):
        predicted(folders(tmp_path, noise(16, 16, 3), "png", "simclr", transform=transform))


def flat(label):
    return np.full((4, 4), label, np.uint8)


def pairs_in(dm):
    return [(round(image[0, 0, 0].item()), int(target)) for image, target in dm.train_dataset]


def test_labels_are_those_of_the_items_at_their_positions(backend):
    pandas, labels = pytest.importorskip("pandas"), np.arange(40) % 4
    table = pandas.DataFrame({"image": list(map(flat, labels)), "label": labels}).sample(30, random_state=0)
    dm = IndexableDataModule(train=(table.image, table.label), backend=backend, **PLAIN | AS_STORED)
    assert pairs_in(dm) == [(label, label) for label in table.label]

    class Stale(list):
        targets = (0,) * 20 + (1,) * 20

    dm.train = items = Stale((flat(label), label) for label in [0] * 19 + [5] + [1] * 20)
    assert pairs_in(dm) == [(label, label) for _, label in items] and dm.num_classes == 6
    items[3] = flat(1), 1
    with pytest.raises(DataError, match="sample 3 now has the target 1"):
        pairs_in(dm)


def test_an_image_folder_with_corrected_samples(tmp_path):
    dataset = ImageFolder(folders(tmp_path, flat(0), "png").data_dir)
    dataset.samples = [(path, 1 - label) for path, label in dataset.samples]
    subset = torch.utils.data.Subset(dataset, [1, 0, 0])
    assert IndexableDataModule(train=subset, **PLAIN).source("train").labels.tolist() == [0, 1, 1]


def saved(root, outputs):
    class Fixed(LightningModule):
        def predict_step(self, batch):
            return outputs

    for name in ("=1+1/0.png", "b;=2/0.png"):
        save(root / "data" / name, flat(0))
    dm = datamodules.create("imagenet", data_dir=root / "data", image_size=4, **PLAIN)
    quiet_trainer(callbacks=[dm.prediction_writer(root)]).predict(Fixed(), dm)
    return list(csv.reader((root / "predictions.csv").read_text().splitlines()))[1:]


CHANCES = torch.tensor([[0.25, 0.75], [0.9, 0.1]])


@pytest.mark.parametrize("outputs", [CHANCES, CHANCES.log(), CHANCES.log() + 7, torch.tensor([1, 0])])
def test_a_score_is_a_probability_and_names_stay_text(tmp_path, outputs):
    scores = ["0.75", "0.9"] if outputs.ndim == 2 else ["", ""]
    assert saved(tmp_path, outputs) == [
        ["'=1+1/0.png", "1", "b;=2", scores[0]],
        ["b;=2/0.png", "0", "'=1+1", scores[1]],
    ]
    assert '"b;=2"' in (tmp_path / "predictions.csv").read_text()


def test_names_that_look_like_numbers_are_quoted_as_text(tmp_path):
    rows = [("001", 1), ("1e3", 2), ("3-4", 3)]
    write_csv(tmp_path / "a.csv", ("class", "7"), rows)
    lines = (tmp_path / "a.csv").read_text().splitlines()
    assert list(map(tuple, csv.reader(lines, quoting=csv.QUOTE_NONNUMERIC))) == [("class", "7"), *rows]


@pytest.mark.parametrize(
    "outputs",
    [
        torch.rand(2, 512),
        torch.rand(2, 1),
        torch.rand(2),
        torch.eye(2).long(),
        torch.tensor([0, 2]),
        CHANCES * torch.nan,
        {},
    ],
)
def test_other_results_are_refused(tmp_path, outputs):
    with pytest.raises(ConfigError, match="predict_step"):
        saved(tmp_path, outputs)
