"""`check` reports each way in which stored numbers can differ from what they mean."""

import gzip
import re

import numpy as np
import pytest

from tests.language.test_meaning import LINES, TOKENS, llm_c
from tests.language.tokens import write_byte_tokenizer
from tests.segmentation.helpers import noise, save
from tests.segmentation.test_meaning import BLACK, GREEN, RED, SHAPE, WHITE, layer, no_data, paletted

PHOTO = noise(12, 20, 3)
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.fixture
def check(cli, tmp_path):
    def run(name, *settings, status=0):
        words = (f"data.{setting}" for setting in (f"data_dir={tmp_path / 'data'}", "val_fraction=0", *settings))
        return cli("check", name, *words, status=status)

    return run


@pytest.mark.parametrize(
    ("masks", "settings", "status", "expected"),
    [
        ([paletted(SHAPE, BLACK, (9, 0, 0))], ["mask_threshold=128"], 1, "No mask.* as bright as mask_threshold"),
        ([paletted(SHAPE, BLACK, RED), paletted(SHAPE, BLACK, GREEN)], ["num_classes=3"], 1, "palettes differ"),
        ([paletted(SHAPE, BLACK, WHITE), paletted(SHAPE, WHITE, BLACK)], [], 0, "read by the colours that they show"),
        ([SHAPE > 0], [], 0, "1 masks have 1 bit"),
        ([layer(RED, SHAPE * 255)], [], 0, "shapes are drawn in it"),
        ([SHAPE.astype(np.int8) - 1], [], 0, rf"not scored +{(SHAPE == 0).sum()} "),
        ([SHAPE.astype(np.int8) * -100], [], 1, "has the label -100. Set label_map"),
        ([SHAPE, SHAPE * 255], [], 1, "255 could be foreground or void"),
    ],
    ids=["threshold", "palettes", "polarity", "1 bit", "alpha", "void", "negative", "white"],
)
def test_masks(check, tmp_path, masks, settings, status, expected):
    for number, mask in enumerate(masks):
        save(tmp_path / f"data/images/{number}.png", PHOTO + np.uint8(number))
        save(tmp_path / f"data/masks/{number}.tif", mask)
    assert re.search(expected, check("mask_folder", *settings, status=status))


@pytest.mark.parametrize("name", ["image_folder", "simclr", "mask_folder"])
@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (noise(12, 20, 13), BANDS, "13 bands of uint8"),
        (noise(12, 20, top=4096, dtype=np.uint16), {}, "uint16, with values up to 4095"),
        (np.where(SHAPE, np.nan, 0.25).astype(np.float32), {}, r"2 images have missing values[\s\S]*mean=\[0.2500"),
        (
            np.where(SHAPE, -9999, 7).astype(np.int16),
            no_data(-9999),
            r"2 images have missing values[\s\S]*std=\[0.0000",
        ),
    ],
    ids=["bands", "12 bits", "NaN", "no-data"],
)
def test_pixels(check, tmp_path, name, image, options, expected):
    for label in "ab":
        save(tmp_path / "data" / ("images" if name == "mask_folder" else "") / label / "0.tif", image, **options)
        if name == "mask_folder":
            save(tmp_path / "data/masks" / label / "0.png", SHAPE)
    assert re.search(expected, check(name, *["normalize_data_method=standard_score"] * (name == "mask_folder")))


def test_volumes_with_missing_values(check, tmp_path):
    for part, array in (("images", np.where(SHAPE, np.nan, 1.0)), ("masks", 1 - SHAPE)):
        (tmp_path / "data" / part).mkdir(parents=True)
        np.save(tmp_path / "data" / part / "a.npy", array[None])
    assert re.search(rf"not scored +{SHAPE.sum()} [\s\S]*1 volumes have NaN", check("volume_folder"))


def test_a_multispectral_file_among_photographs(check, tmp_path):
    save(tmp_path / "data/a/0.jpg", PHOTO)
    save(tmp_path / "data/b/0.tif", noise(12, 20, 13), **BANDS)
    assert "0.tif has 13 bands" in check("image_folder", status=1)


def test_a_scale_that_evaluation_cannot_share(cli):
    step = "{_target_:albumentations.Normalize,normalization:image}"
    transform = f"data.transform={{_target_:albumentations.Compose,transforms:[{step}]}}"
    text = cli("check", "mask_folder", "data.data_dir=demo", "data.num_workers=0", transform, status=1)
    assert "Set val_transform too" in text


def test_a_token_file_s_header_is_not_counted(check, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.bin").write_bytes(llm_c(TOKENS))
    assert "train  4 samples" in check("gpt_hdf5", "max_sequence_length=10")
    assert "outside the vocabulary of 1,020" in check("gpt_hdf5", "max_sequence_length=10", "vocab_size=1020", status=1)


@pytest.mark.parametrize("name", ["gpt_text", "huggingface"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (gzip.compress(LINES)[:-9], r"a\.jsonl"),
        (gzip.compress(LINES + b"{oops\n" + LINES + b"[\n"), r"Line 4 of.*\n.*Line 8 of"),
    ],
    ids=["cut", "bad lines"],
)
def test_compressed_rows(check, tmp_path, name, content, expected):
    write_byte_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/vocab.bpe").rename(tmp_path / "tokenizer/merges.txt")
    (tmp_path / "tokenizer/encoder.json").rename(tmp_path / "tokenizer/vocab.json")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_bytes(content)
    text = check(name, f"tokenizer={tmp_path / 'tokenizer'}", "on_error=skip", status=1)
    assert re.search(expected, text.partition("Faults")[2])


def twelve_bit_arrays():
    return noise(20, 8, 8, 5, top=4096, dtype=np.uint16), np.arange(20) % 2


def test_arrays(cli):
    target, train = "datamodules.classification.IndexableDataModule", f"{__name__}.twelve_bit_arrays"
    report = cli("check", f"data._target_={target}", f"data.train={{_target_:{train}}}")
    for fact in ("5 bands of uint16", "White is 4095", "label at its own position", "divided by 65535"):
        assert fact in report
