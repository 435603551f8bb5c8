"""CIFAR and MNIST, from files in their publishers' formats."""

import hashlib
import pickle
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import datasets
from torchvision import transforms as T

import datamodules
from datamodules.errors import DataError, MissingDataError


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder, and the loopback address that serves it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def publish_cifar(kind, site, monkeypatch):
    """Make torchvision's address and checksums those of a small dataset."""
    (folder, address), random = site, np.random.default_rng(0)
    (inner := folder / kind.base_folder).mkdir()
    for listed in ("train_list", "test_list"):
        for name, _ in getattr(kind, listed):
            labels = {"labels" if kind is datasets.CIFAR10 else "fine_labels": [0, 1, 2] * 4}
            (inner / name).write_bytes(pickle.dumps({"data": random.integers(0, 256, (12, 3072), np.uint8), **labels}))
        monkeypatch.setattr(kind, listed, [[name, md5(inner / name)] for name, _ in getattr(kind, listed)])
    (meta := inner / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["plane", "car", "bird"]}))
    with tarfile.open(folder / kind.filename, "w:gz") as archive:
        archive.add(inner, inner.name)
    monkeypatch.setattr(kind, "meta", kind.meta | {"md5": md5(meta)})
    monkeypatch.setattr(kind, "tgz_md5", md5(folder / kind.filename))
    monkeypatch.setattr(kind, "url", address + kind.filename)


def publish_mnist(kind, site, monkeypatch):
    shutil.copytree(datamodules.create("mnist", data_dir="demo").roots[0], site[0], dirs_exist_ok=True)
    monkeypatch.setattr(kind, "mirrors", [site[1]])
    monkeypatch.setattr(kind, "resources", [(name, md5(site[0] / name)) for name, _ in kind.resources])


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "mnist"])
def test_a_download_gives_what_torchvision_reads(name, site, monkeypatch):
    kind = getattr(datasets, name.upper())
    (publish_mnist if name == "mnist" else publish_cifar)(kind, site, monkeypatch)
    Path("data").mkdir()
    with pytest.raises(MissingDataError, match="download=true"):
        datamodules.create(name, data_dir="data").setup("fit")
    (module := datamodules.create(name, data_dir="data/new", download=True)).prepare_data()
    shutil.rmtree(site[0])
    module.prepare_data()  # Nothing is fetched twice.
    theirs = kind("data/new", train=False, transform=T.Compose([T.ToTensor(), T.Normalize(module.mean, module.std)]))
    image, target = next(iter(module.test_dataloader()))
    torch.testing.assert_close(image, torch.stack([each for each, _ in theirs]), atol=1e-5, rtol=0)
    assert target.tolist() == [label for _, label in theirs]
    assert len(module.train_dataset) + len(module.val_dataset) == len(kind("data/new")) > len(module.train_dataset)


def test_only_the_publisher_s_pickle_is_loaded(site, monkeypatch):
    publish_cifar(datasets.CIFAR10, site, monkeypatch)

    class Trace:
        def __reduce__(self):
            return Path.touch, (Path("loaded").absolute(),)

    (site[0] / "cifar-10-batches-py/data_batch_2").write_bytes(pickle.dumps(Trace()))
    with pytest.raises(DataError, match="checksum of data_batch_2 is not the publisher's"):
        datamodules.create("cifar10", data_dir=site[0]).setup("fit")
    assert not Path("loaded").exists()
    shutil.rmtree(site[0] / "cifar-10-batches-py")  # The archive alone will do.
    assert datamodules.create("cifar10", data_dir=site[0]).class_names == ["plane", "car", "bird"]


def test_cifar_trains_on_crops_of_the_image_padded_with_black(backend):
    module = datamodules.create("cifar10", data_dir="demo", mean=0, std=1 / 255, with_index=True, backend=backend)
    images, _, indices = next(iter(module.train_dataloader()))
    shifts = set()
    for image, index in zip(images.round().byte().permute(0, 2, 3, 1).numpy(), indices.tolist(), strict=True):
        padded = np.pad(module.source("train").read(index).image, ((4, 4), (4, 4), (0, 0)))
        (found,) = [
            (top, left, way)
            for top, left in np.ndindex(9, 9)
            for way in (1, -1)
            if (padded[top : top + 32, left : left + 32][:, ::way] == image).all()
        ]
        shifts.add(found)
    assert len(shifts) > 20 and {way for *_, way in shifts} == {1, -1}


def test_a_download_that_was_cut_short_is_made_again(site, monkeypatch):
    publish_cifar(datasets.CIFAR10, site, monkeypatch)
    Path("data").mkdir()
    whole = (site[0] / datasets.CIFAR10.filename).read_bytes()
    Path("data", datasets.CIFAR10.filename).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(DataError, match=r"cifar-10-python\.tar\.gz"):
        datamodules.create("cifar10", data_dir="data").setup("fit")
    (module := datamodules.create("cifar10", data_dir="data", download=True)).prepare_data()
    assert len(module.test_dataset) == 12


@pytest.mark.parametrize(("name", "kind"), [("cifar10", "gztar"), ("cifar100", "zip"), ("mnist", "zip")])
def test_an_archive_is_found_among_other_datasets(name, kind):
    loose = datamodules.create(name, data_dir="demo")
    shutil.make_archive("data/download", kind, loose.roots[0].parent, loose.roots[0].name)
    for other in ("other.zip", "other.7z", "photograph.jpg", "tokens.bin"):
        Path("data", other).write_bytes(b"unreadable")
    assert torch.equal(datamodules.create(name, data_dir="data").test_dataset[5].image, loose.test_dataset[5].image)
