"""The modules with a Trainer: learning on demo data, and saving predictions."""

import csv

import h5py
import numpy as np
import pytest
import tifffile
import torch
from lightning.pytorch import LightningModule
from PIL import Image

import datamodules
from datamodules.errors import ConfigError
from datamodules.models.unet import UNet
from tests.segmentation.helpers import folder_of, module, noise, save
from tests.segmentation.test_severstal import painted
from tests.segmentation.test_skm_tea import write as write_scans
from tests.support import quiet_trainer

DALI = {"marks": pytest.mark.dali}


@pytest.mark.parametrize(
    ("name", "settings", "steps", "least"),
    [
        ("cityscapes", {"num_classes": 20}, 100, 0.4),
        ("inria", {}, 40, 0.8),
        pytest.param("inria", {"backend": "dali", "loss": "ssce_dice"}, 40, 0.8, **DALI),
        ("severstal", {"loss": "bce"}, 80, 0.7),
        ("mask_folder", {"loss": "multilabel_bce"}, 80, 0.7),
        ("hdf5_segmentation", {"augment_data": "modelzoo"}, 40, 0.8),
        pytest.param("skm_tea", {"backend": "dali"}, 70, 0.6, **DALI),
        ("skm_tea", {"slices": True, "batch_size": 16}, 70, 0.6),
    ],
)
def test_the_unet_learns(name, settings, steps, least):
    torch.manual_seed(0)
    dm = datamodules.create(name, data_dir="demo", with_index=True, **settings)
    model = UNet(**dm.model_arguments(), depth=2, lr=0.02)
    trainer = quiet_trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(model, dm)
    (scores,) = quiet_trainer().validate(model, dm, verbose=False)
    assert scores["val/dice"] > scores["val/miou"] > least


def test_the_unets_scores_leave_out_void_and_unscored_classes():
    class Fixed(UNet):
        def forward(self, image):
            return image

    predicted, target = torch.tensor([[[1, 1, 2, 2, 1, 2]]]), torch.tensor([[[1, 1, 1, 2, 0, 255]]])
    logits = torch.nn.functional.one_hot(predicted).permute(0, 3, 1, 2).float()
    (scores,) = quiet_trainer().test(Fixed(3, eval_ignore_classes=[0]), iter([(logits, target)]), verbose=False)
    assert (scores["test/miou"], scores["test/dice"]) == pytest.approx(((2 / 3 + 1 / 2) / 2, (4 / 5 + 2 / 3) / 2))


class Reads(LightningModule):
    """Predicts each pixel's own value, modulo the number of classes."""

    def __init__(self, classes, logits=False):
        super().__init__()
        self.classes, self.logits = classes, logits

    def predict_step(self, batch):
        labels = batch[0][:, 0].long() % self.classes
        return torch.nn.functional.one_hot(labels, self.classes).movedim(-1, 1).float() if self.logits else labels


def predict(dm, folder, model=None, **options):
    trainer = quiet_trainer(callbacks=[dm.prediction_writer(folder)], **options)
    trainer.predict(model or Reads(dm.num_classes), dm, return_predictions=False)


@pytest.mark.parametrize(("classes", "ids"), [(19, [7, 8, 33]), (20, [0, 7, 32])])
def test_cityscapes_predictions_are_label_ids_at_the_stored_size(tmp_path, classes, ids):
    stripes = np.array([[0, 1, 18]], np.uint8).repeat(8, 0).repeat(16, 1)
    save(tmp_path / "data/leftImg8bit/test/bonn/bonn_000000_000019_leftImg8bit.png", stripes)
    dm = module("cityscapes", tmp_path / "data", num_classes=classes, image_shape=(9, 50), max_image_shape=(4, 48))
    assert dm.model_arguments()["in_channels"] == 3
    predict(dm, tmp_path / "out")
    picture = Image.open(tmp_path / "out/bonn/bonn_000000_000019_pred_labelIds.png")
    assert picture.mode == "L" and np.array_equal(picture, np.array([ids]).repeat(8, 0).repeat(16, 1))


@pytest.mark.parametrize("options", [{}, {"devices": 2, "strategy": "ddp_fork"}])
def test_inria_predictions_are_whole_tiles(tmp_path, options):
    tiles = {f"sfo{number}.tif": noise(40, 50, 3, seed=number) for number in (1, 2, 3)}
    for name, tile in tiles.items():
        save(tmp_path / "data/test/images" / name, tile)
    dm = module("inria", tmp_path / "data", crop_shape=(16, 24), batch_size=4)
    model = Reads(2, logits=True)
    model.weight = torch.nn.Parameter(torch.zeros(1))
    predict(dm, tmp_path / "out", model, **options)
    for name, tile in tiles.items():
        assert np.array_equal(tifffile.imread(tmp_path / "out" / name), tile[:, :, 0] % 2 * 255)


def test_severstal_predictions_are_runs(tmp_path):
    save(tmp_path / "data/test_images/a.png", picture := noise(6, 9))
    predict(module("severstal", tmp_path / "data", class_id=2), tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out/submission.csv").read_text().splitlines()))
    assert [(row["ImageId"], row["ClassId"]) for row in rows] == [("a.png", defect) for defect in "1234"]
    (row,) = (row for row in rows if row["EncodedPixels"])
    assert row["ClassId"] == "2"
    assert np.array_equal(painted(row["EncodedPixels"], 6, 9), picture % 2)


@pytest.mark.parametrize("cut", [{}, {"slices": True}, {"crop_shape": (4, 8, 8)}])
def test_skm_tea_predictions_have_their_files_axes(tmp_path, cut):
    write_scans(tmp_path / "data", (5, 6), ("RL", "LR"))
    predict(module("skm_tea", tmp_path / "data", batch_size=2, **cut), tmp_path / "out")
    for name in ("MTR_0.h5", "MTR_1.h5"):
        with h5py.File(tmp_path / "data/image_files" / name) as scan, h5py.File(tmp_path / "out" / name) as result:
            assert np.array_equal(result["labels"], scan["echo1"][()] % 5)


def test_a_skipped_picture_shifts_no_other_prediction(tmp_path):
    masks = [noise(6, 9, top=3, seed=seed) for seed in range(5)]
    dm = folder_of(
        tmp_path, masks, masks, val_data_dir=tmp_path / "data", allow_overlap=True, on_error="skip", batch_size=2
    )
    (tmp_path / "data/images/1.png").write_bytes(b"cut")
    predict(dm, tmp_path / "out")
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == ["0", "2", "3", "4"]
    assert all(np.array_equal(Image.open(tmp_path / f"out/{number}.png"), masks[number]) for number in (0, 2, 3, 4))
    with pytest.raises(ConfigError, match="inside the dataset"):
        dm.prediction_writer(tmp_path / "data/masks")


def test_a_submission_has_the_rows_and_columns_of_the_sample_file(tmp_path):
    rows = [f"{name}_{defect}" for name in ("b.jpg", "a.jpg") for defect in range(1, 5)]
    sample = tmp_path / "sample_submission.csv"
    sample.write_text("ImageId_ClassId,EncodedPixels\n" + "".join(f"{row},1 1\n" for row in rows))
    dm = module("severstal", tmp_path)
    dm.save_predictions(tmp_path, [("a.jpg", np.ones((2, 2), np.uint8))])
    found = [list(row.values()) for row in csv.DictReader((tmp_path / "submission.csv").read_text().splitlines())]
    assert found == [[row, "1 4" if row == "a.jpg_3" else ""] for row in rows]


def test_one_channel_may_be_a_probability_and_other_widths_are_refused(tmp_path):
    mask = noise(6, 9, top=2)
    dm = folder_of(tmp_path, [mask], [mask])
    (model := Reads(2)).predict_step = lambda batch: batch[0] * 0.8 + 0.1
    predict(dm, tmp_path / "out", model)
    assert np.array_equal(Image.open(tmp_path / "out/0.png"), mask)
    with pytest.raises(ConfigError, match="5 scores for each pixel"):
        predict(dm, tmp_path / "out", Reads(5, logits=True))


def test_one_channel_of_logits_is_never_taken_for_probabilities_in_some_batches(tmp_path):
    dm = folder_of(tmp_path, [noise(6, 9, top=2)] * 2, val_batch_size=1)
    (model := Reads(2)).predict_step = lambda batch: torch.full((1, 1, 6, 9), next(logits))
    logits = iter([-3.0, 0.25])
    predict(dm, tmp_path / "out", model)
    assert [np.unique(Image.open(tmp_path / f"out/{name}.png")).tolist() for name in "01"] == [[0], [1]]
    logits = iter([0.25, -3.0])
    with pytest.raises(ConfigError, match="Return their sigmoid"):
        predict(dm, tmp_path / "again", model)


def test_images_with_one_stem_each_get_a_prediction(tmp_path):
    for name in ("a.jpg", "a.png", "b.jpg"):
        save(tmp_path / "new" / name, noise(8, 8, 3))
    dm = datamodules.create("mask_folder", data_dir="demo", predict_dir=tmp_path / "new")
    dm.save_predictions(tmp_path / "out", [(name, noise(8, 8, top=2)) for name in ("a.jpg", "a.png", "b.jpg")])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.jpg.png", "a.png.png", "b.png"]


def test_ranks_agree_on_whether_one_channel_holds_logits(tmp_path):
    dm = folder_of(tmp_path, [noise(6, 9, top=2)] * 2, val_batch_size=1)
    (model := Reads(2)).predict_step = lambda batch: torch.full((1, 1, 6, 9), [-3.0, 0.25][model.global_rank])
    with pytest.raises(Exception, match="Return their sigmoid"):
        predict(dm, tmp_path / "out", model, devices=2, strategy="ddp_fork")
    assert not (tmp_path / "out").exists()
