"""DALI itself decodes the photographs, and only a bad file sends a batch back to the host."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import datamodules
from datamodules.core.runtime import dali
from datamodules.core.runtime.transfer import Transfer
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.decode.jpeg import Jpegs
from tests.support import same, write_photographs

pytestmark = pytest.mark.dali
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def data(tmp_path):
    return write_photographs(tmp_path / "data", 8, (".jpg",))


@pytest.fixture
def on_host(monkeypatch):
    """The files that the host's decoder was given."""
    paths, original = [], Jpegs.decode

    def decode(self, rows, *arguments, **options):
        paths.extend(self.paths[row] for row in rows)
        return original(self, rows, *arguments, **options)

    monkeypatch.setattr(Jpegs, "decode", decode)
    return paths


def batches(data, split="train", device="cpu", name="imagenet", **settings):
    size = {"image_size" if name == "imagenet" else "input_height": 32}
    module = datamodules.create(name, data_dir=data, **size | {"backend": "dali", "batch_size": 4} | settings)
    return list(getattr(module, f"{split}_dataloader")().to(device))


def refuse(monkeypatch, refused):
    """Make every pipeline fail on the JPEGs whose bytes `refused` picks."""
    original = dali.Runner.__call__

    def run(self, count, inputs):
        if any(
            refused(jpeg.tobytes()) for jpeg, encoded in zip(inputs["jpeg"], inputs["encoded"], strict=True) if encoded
        ):
            raise RuntimeError("nvJPEG says no")
        return original(self, count, inputs)

    monkeypatch.setattr(dali.Runner, "__call__", run)


@devices
@pytest.mark.parametrize(("name", "split"), [("imagenet", "train"), ("imagenet", "val"), ("simclr", "train")])
def test_dali_decodes_every_sound_jpeg_itself(data, on_host, device, name, split, caplog):
    assert len(batches(data, split, device, name)) == 2 and not on_host and "refused" not in caplog.text
    batches(data, split, name=name, backend="torch", num_workers=0, max_side=20)
    assert len(set(on_host)) == 8


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_decoder_that_fails_on_sound_files_is_an_error(data, on_host, monkeypatch, on_error):
    refuse(monkeypatch, lambda _: True)
    with pytest.raises(ConfigError, match=r"even with sound JPEGs.*backend=torch.*nvJPEG says no"):
        batches(data, on_error=on_error)
    assert not on_host


def test_a_file_that_only_dali_refuses_sends_its_batch_to_the_host_with_a_warning(data, on_host, monkeypatch, caplog):
    expected = batches(data, "val")
    refuse(monkeypatch, (data / "val/a/000.jpg").read_bytes().__eq__)
    assert same(batches(data, "val"), expected)
    assert len(on_host) == 4 and caplog.text.count("nvJPEG says no") == 1


@devices
def test_a_damaged_file_is_named(data, device):
    content = (path := data / "val/a/000.jpg").read_bytes()
    path.write_bytes(content[: content.index(b"\xff\xda") + 20] + b"\xff\xd9")
    with pytest.raises(DataError, match=r"000\.jpg"):
        batches(data, "val", device)


def test_decoding_whole_and_then_cutting_gives_the_same_pixels(data, monkeypatch):
    from datamodules.imaging.render.dali import graph

    expected = batches(data)
    monkeypatch.setattr(graph, "can_decode_crops", lambda on_gpu: False)
    assert same(batches(data), expected)


@pytest.mark.parametrize(("version", "operator"), [("0.9.0.20", "Image"), ("0.8.0.22", "ImageSlice")])
@pytest.mark.parametrize(
    ("settings", "load"),
    [({"num_workers": 2}, 0.94), ({"num_workers": 16}, 0.65), ({"hw_decoder_load": 0}, 0), ({"hw_decoder_load": 1}, 1)],
)
def test_the_gpus_decoder_is_set_up_for_the_threads_and_the_codec(data, monkeypatch, settings, load, version, operator):
    graphs, define = [], dali.define
    monkeypatch.setattr(dali, "define", lambda graph, *rest: graphs.append(graph) or define(graph, *rest))
    monkeypatch.setattr(dali, "_codec_version", lambda: version)
    batches(data, "val", **settings)
    pipeline = define(graphs[-1], 4, 1, torch.device("cuda", 0))
    pipeline._build_graph()
    (decoder,) = (node._op for node in pipeline._ops if node._op.device == "mixed")
    assert decoder.schema.Name() == f"decoders__{operator}"
    assert decoder._init_args["hw_decoder_load"] == pytest.approx(load, abs=0.005)


@pytest.mark.gpu
@pytest.mark.parametrize("load", [0, 1])
def test_both_of_the_gpus_decoders_agree_with_the_cpu(data, on_host, load):
    for found, expected in zip(batches(data, device="cuda", hw_decoder_load=load), batches(data), strict=True):
        assert (found.image.cpu() - expected.image).abs().mean() < 0.02
    assert not on_host


@pytest.mark.gpu
@pytest.mark.xfail(not dali.can_decode_crops(on_gpu=True), reason="reported to crash with this nvImageCodec")
def test_cropped_decoding_works_on_the_gpu(data):
    """In a process of its own. If this passes where it is expected to fail, `can_decode_crops` is too cautious."""
    script = (
        "import sys, datamodules; from datamodules.core.runtime import dali; dali._codec_version = str; "
        "module = datamodules.create('imagenet', data_dir=sys.argv[1], backend='dali', batch_size=8); "
        "assert len(list(module.train_dataloader().to('cuda'))) == 1"
    )
    result = subprocess.run([sys.executable, "-c", script, data], capture_output=True, text=True)
    assert result.returncode == 0 and "refused" not in result.stderr, result.stderr


def test_the_next_batch_may_begin_while_one_waits_for_the_device(monkeypatch):
    from nvidia.dali import fn

    transfer, waits = Transfer(torch.device("cpu")), []
    runner = dali.Runner(lambda: fn.external_source(name="values") + 1, 1, transfer)

    @contextmanager
    def side_stream():
        yield
        waits.append(runner._lock.locked())

    monkeypatch.setattr(transfer, "side_stream", side_stream)
    (result,) = runner(2, {"values": np.array([[1], [2]], np.int32)})
    assert result.tolist() == [[2], [3]] and waits == [False]
