import json
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest
import torch

from datamodules.errors import ConfigError, DataError
from tests.segmentation.helpers import everything, names, noise
from tests.segmentation.helpers import module as strict_module

module = partial(strict_module, allow_overlap=True)  # `write` lists the same scans in every split.


def write(root, depths=(6, 6), directions=("LR", "LR"), plane=(18, 10), **options):
    """The same scans in every split. Returns each one's echoes and tissues, with the slices first."""
    (root / "annotations/v1.0.0").mkdir(parents=True)
    (root / "image_files").mkdir()
    entries, scans = [], []
    for number, (depth, direction) in enumerate(zip(depths, directions, strict=True)):
        echoes = noise(2, *plane, depth, top=30000, dtype=np.int16, seed=number)
        seg = noise(*plane, depth, 6, top=5, seed=number) == 0
        with h5py.File(root / f"image_files/MTR_{number}.h5", "w") as file:
            for name, array in (("echo1", echoes[0]), ("echo2", echoes[1]), ("seg", seg)):
                chunks = {"chunks": options["chunks"] + array.shape[3:]} if options else {}
                file.create_dataset(name, data=array, **options | chunks)
        entries.append({"file_name": f"MTR_{number}.h5", "orientation": ["SI", "AP", direction]})
        scans.append((echoes.transpose(0, 3, 1, 2), seg.transpose(2, 0, 1, 3)))
    for split in ("train", "val", "test"):
        (root / f"annotations/v1.0.0/{split}.json").write_text(json.dumps({"images": entries}))
    return scans


def classes(seg, table=(1, 2, 3, 3, 4, 4)):
    return np.where(seg.any(axis=-1), np.array(table)[seg.argmax(axis=-1)], 0)


@pytest.mark.parametrize("echo_type", ["echo1", "echo2", "echo1-echo2-mc", "root_sum_of_squares"])
def test_echo_types_and_their_standard_scores(tmp_path, backend, echo_type):
    echoes = write(tmp_path)[1][0].astype(np.float64)
    expected = {"echo1": echoes[:1], "echo2": echoes[1:], "echo1-echo2-mc": echoes}.get(
        echo_type, np.hypot(*echoes)[None]
    )
    dm = module("skm_tea", tmp_path, echo_type=echo_type, backend=backend)
    np.testing.assert_allclose(everything(dm, "test")[0][1], expected, rtol=1e-6)
    dm.normalize_data_method = "standard_score"
    standard = [(channel - channel.mean()) / channel.std(ddof=1) for channel in expected]
    np.testing.assert_allclose(everything(dm)[0][1], standard, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"chunks": (18, 10, 1), "compression": "gzip"}, {"chunks": (5, 4, 3)}])
@pytest.mark.parametrize(("aggregate", "table"), [(True, (1, 2, 3, 3, 4, 4)), (False, (1, 2, 3, 4, 5, 6))])
def test_the_lowest_tissue_wins_and_slices_run_left_to_right(tmp_path, aggregate, table, options):
    (_, first), (echoes, second) = write(tmp_path, (20, 20), ("LR", "RL"), **options)
    dm = module("skm_tea", tmp_path, aggregate_cartilage=aggregate)
    image, target = everything(dm)
    assert dm.num_classes == max(table) + 1 and target.dtype == torch.int64
    assert np.array_equal(target, [classes(first, table), classes(second, table)[::-1]])
    assert np.array_equal(image[1, 0], echoes[0, ::-1])
    dm.align_slices = False
    assert np.array_equal(everything(dm)[0][1, 0], echoes[0])


def test_the_release_may_lie_below_the_folders_that_an_archive_adds(tmp_path):
    write(tmp_path / "skm-tea/v1-release")
    assert len(module("skm_tea", tmp_path).source("train")) == 2


def test_unequal_depths_are_padded_or_resized(tmp_path):
    (echoes, seg), _ = write(tmp_path, (4, 6))
    image, target = everything(module("skm_tea", tmp_path, batch_size=2))
    assert np.array_equal(target[0, :4], classes(seg)) and (target[0, 4:] == 255).all() and not image[0, 0, 4:].any()
    image, target = everything(module("skm_tea", tmp_path, batch_size=2, image_shape=(5, 18, 10)))
    nearest = [0, 1, 2, 2, 3]
    assert np.array_equal(image[0, 0], echoes[0, nearest]) and np.array_equal(target[0], classes(seg)[nearest])
    image, target = everything(module("skm_tea", tmp_path, image_shape=(4, 9, 5)))
    assert image.shape == (2, 1, 4, 9, 5) and np.array_equal(target[0], classes(seg)[:, 1::2, 1::2])
    with pytest.raises(ConfigError, match="cannot mark padding"):
        module("skm_tea", tmp_path, batch_size=2, loss="multilabel_bce").setup("validate")


@pytest.mark.parametrize("cut", [{"crop_shape": (4, 8, 6)}, {"slices": True}, {"slices": True, "crop_shape": (8, 8)}])
def test_evaluation_patches_and_slices_cover_each_voxel_once(tmp_path, cut):
    scans = write(tmp_path, (5, 6))
    dm = module("skm_tea", tmp_path, with_index=True, batch_size=7, **cut)
    image, target, index = everything(dm, "val")
    assert image.ndim == (4 if "slices" in cut else 5) and (target != 255).sum() == 11 * 18 * 10
    for part, expected in ((image, [echoes[:1] for echoes, _ in scans]), (target, [classes(seg) for _, seg in scans])):
        volumes = dict(dm.stitcher().add(index, part))
        assert all(np.array_equal(volumes[f"MTR_{number}.h5"], expected[number]) for number in range(2))


def test_training_patches_are_windows_of_the_volume_with_their_own_labels(tmp_path):
    [(echoes, seg)] = write(tmp_path, [6], ["LR"])
    image, target = everything(
        module("skm_tea", tmp_path, crop_shape=(3, 4, 4), patches_per_image=30, augment_data=True)
    )
    windows = [
        np.lib.stride_tricks.sliding_window_view(part, (3, 4, 4)).reshape(-1, 3, 4, 4)
        for part in (echoes[0], classes(seg))
    ]
    values, labels = (np.concatenate([part, part[:, ::-1]]) for part in windows)
    found = []
    for patch, mask in zip(image[:, 0].numpy(), target.numpy(), strict=True):
        found.append((labels == mask).all(axis=(1, 2, 3)).argmax())
        gain = patch.sum() / values[found[-1]].sum()
        assert 0.9 <= gain <= 1.1 and np.allclose(patch, gain * values[found[-1]], rtol=1e-4)
    assert len(set(found)) > 25 and min(found) < len(labels) // 2 < max(found)


def test_reading_a_volume_takes_little_more_memory_than_its_result(tmp_path):
    write(tmp_path, [32], ["LR"], (256, 64))
    source = module("skm_tea", tmp_path).source("train")
    source.read(0)
    tracemalloc.start()
    record = source.read(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * (record.image.nbytes + record.mask.nbytes)


def test_shuffled_slices_without_the_cache_draw_a_warning(tmp_path, caplog):
    write(tmp_path, chunks=(18, 10, 6), compression="gzip")
    for cached in (True, False):
        everything(module("skm_tea", tmp_path, slices=True, shuffle=True, use_worker_cache=cached, num_workers=1))
        assert ("decompresses all the chunks" in caplog.text) != cached


def test_a_damaged_scan_is_named_or_skipped(tmp_path):
    write(tmp_path)
    (tmp_path / "image_files/MTR_0.h5").write_bytes(b"cut")
    with pytest.raises(DataError, match=r"MTR_0\.h5"):
        everything(module("skm_tea", tmp_path))
    dm = module("skm_tea", tmp_path, on_error="skip", with_index=True, batch_size=2)
    assert everything(dm, "val")[2].tolist() == [1] and everything(dm)[2].tolist() == [1, 1]


@pytest.mark.parametrize(
    "table", ["", "[]", '{"images": [{"file_name": "../x.h5"}]}', '{"images": [{"file_name": "gone.h5"}]}']
)
def test_a_bad_listing_is_named(tmp_path, table):
    write(tmp_path)
    (tmp_path / "annotations/v1.0.0/val.json").write_text(table)
    with pytest.raises(DataError, match=r"val\.json"):
        names(module("skm_tea", tmp_path), "val")


@pytest.mark.parametrize("wrong", [{"normalize_data_method": "zero_one"}, {"num_classes": 7}, {"crop_shape": (8, 8)}])
def test_settings_that_do_not_suit_the_scans_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        module("skm_tea", "demo", **wrong)


@pytest.mark.parametrize(("split", "count", "reversed_"), [("train", 86, 10), ("val", 33, 2), ("test", 36, 6)])
def test_the_publishers_listings(tmp_path, samples, split, count, reversed_):
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/v1.0.0").symlink_to(samples / "skm_tea")
    (tmp_path / "image_files").mkdir()
    for table in (samples / "skm_tea").iterdir():
        for image in json.loads(table.read_text())["images"]:
            (tmp_path / "image_files" / image["file_name"]).touch()
    scans = module("skm_tea", tmp_path)._scans(split)
    assert (len(scans), sum(scan.right_to_left for scan in scans)) == (count, reversed_)


@pytest.mark.parametrize("cached", [True, False])
def test_a_rewritten_scan_is_an_error_until_the_next_setup(tmp_path, backend, cached):
    write(tmp_path / "data")
    dm = module("skm_tea", tmp_path / "data", backend=backend, use_worker_cache=cached)
    (path := tmp_path / "data/image_files/MTR_1.h5").chmod(0o600)
    assert everything(dm)[0][1].any()
    with h5py.File(path, "r+") as file:
        file["echo1"][...] = 0
    with pytest.raises(DataError, match=r"MTR_1\.h5 has changed"):
        everything(dm)
    dm.setup("fit")
    assert not everything(dm)[0][1].any()
