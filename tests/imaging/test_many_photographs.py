"""Reading many photographs at once gives what reading them one by one does."""

import io
import os
import random

import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image, ImageOps

from datamodules.core.manifest.strings import Strings
from datamodules.core.storage import storage
from datamodules.core.storage.many import read_local
from datamodules.errors import DataError
from datamodules.imaging.decode import Decoder, jpeg_header
from datamodules.imaging.decode.jpeg import Jpeg
from datamodules.imaging.render.resize import whole
from tests.support import smooth_picture

DECODER = Decoder(10**6)


def encoded(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(orientation, endian):
    tags = Image.Exif()
    tags.endian, tags[ExifTags.Base.Orientation] = endian, orientation
    return tags.tobytes()


def test_every_kind_of_file_is_read_as_pillow_reads_it(tmp_path, caplog):
    picture, noise = smooth_picture(0, 40, 56), np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    plain = [
        *(encoded(Image.fromarray(noise[:height, :width])) for height in (1, 3, 9) for width in (1, 2, 7)),
        encoded(picture, progressive=True),
        encoded(picture.convert("L")),
        encoded(picture, exif=exif(1, "<")),
        encoded(picture) + b"trailing bytes",
    ]
    others = [
        *(encoded(picture, exif=exif(orientation, endian)) for orientation in range(2, 9) for endian in "<>"),
        *(encoded(picture, xmp=xmp) for xmp in (b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>3</a>")),
        encoded(picture.convert("CMYK")),
        encoded(picture, "PNG", icc_profile=b"not a profile" * 20),
    ]
    contents = random.Random(0).sample(plain + others, len(plain + others))
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    jpegs, found = DECODER.photographs(Strings(tmp_path / str(number) for number in range(len(contents))), 1 << 26)
    for row, content in enumerate(contents):
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        assert (row in found) == (content in others)
        np.testing.assert_array_equal(whole(found[row] if row in found else Jpeg(jpegs, row)), expected)
    assert "iCCP" not in caplog.text


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_reading_stops_at_the_bound_on_bytes(tmp_path, kind):
    (path := tmp_path / f"one.{kind}").write_bytes(content := encoded(Image.new("RGB", (32, 32)), kind))
    each = len(content) if kind == "JPEG" else 32 * 32 * 3
    assert len(DECODER.photographs(Strings([path] * 500), 100 * each).jpegs.headers) == 100


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"gone\.jpg: No such file"):
        DECODER.photographs(Strings([tmp_path / "gone.jpg"]), 1)


def test_many_files_are_read_up_to_one_that_fails_and_none_is_left_open(tmp_path):
    contents = [bytes([number]) * (number + 1) for number in range(40)]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    paths, before = [tmp_path / str(number) for number in range(40)], psutil.Process().num_fds()
    os.mkfifo(tmp_path / "pipe")
    for bad in ("gone", "", "pipe"):
        found = read_local(Strings([*paths[:25], tmp_path / bad, *paths]).packed, 1000)
        assert [found.file(number) for number in range(len(found.lengths))] == contents[:25]
    assert psutil.Process().num_fds() == before
    assert storage.read_many(Strings(paths[30:]).packed, 10).file(0) == contents[30]


def test_a_header_that_is_cut_or_garbled_is_never_read_past_its_end(monkeypatch):
    """As Python, where an index out of range is an error."""
    for name in ("_has", "_may_turn", "_word", "_parse"):
        monkeypatch.setattr(jpeg_header, name, getattr(jpeg_header, name).py_func)
    content = encoded(smooth_picture(0, 8, 8), exif=exif(1, ">"), xmp=b"tiff:Orientation=")
    sound, choices = np.frombuffer(content, np.uint8), np.random.default_rng(0)
    for length in range(2, len(content) + 1):
        garbled = sound[:length].copy()
        garbled[choices.integers(0, length, 3)] = choices.integers(0, 256, 3)
        for data in (garbled, sound[:length]):
            jpeg_header._parse(data, header := np.zeros(8, np.int64))
        assert (header[jpeg_header.HEIGHT] > 0 and not header[jpeg_header.CUT]) == (length == len(content))
