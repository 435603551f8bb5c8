"""SimCLR training: two views of each picture by the paper's recipe, each as float32 (64, 3, 224, 224).

Peers blur with a window of 13, which three sigmas need, and not the slower 23 that most SimCLR code uses.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import CORES, Ours, dali_batches, stock
from benchmarks.workloads.imagenet import generate
from datamodules.imaging.augment.recipe import IMAGENET_MEAN, IMAGENET_STD

__all__ = ["OURS", "PEERS", "generate"]

BATCH, SIZE, SIGMA, WINDOW = 64, 224, (0.1, 2.0), 13
_SETTINGS = {"batch_size": BATCH, "val_fraction": 0}


def _twice(view: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda image: (view(image), view(image))


def _torchvision(data: Path, scratch: Path, batch_size: int = BATCH, **options: Any) -> Iterator[Any]:
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import InterpolationMode, v2

    steps = [
        v2.RandomResizedCrop(SIZE, interpolation=InterpolationMode.BICUBIC, antialias=True),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(WINDOW, SIGMA)], 0.5),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True),
    ]
    dataset = ImageFolder(data / "train", _twice(v2.Compose(steps)), loader=lambda path: decode_image(path, "RGB"))
    return stock(dataset, batch_size, **options)


def _albumentations(data: Path, scratch: Path) -> Iterator[Any]:
    import albumentations as A
    import cv2
    from albumentations.pytorch import ToTensorV2
    from torchvision.datasets import ImageFolder

    cv2.setNumThreads(0)
    steps = [
        A.RandomResizedCrop((SIZE, SIZE), interpolation=cv2.INTER_CUBIC),
        A.HorizontalFlip(),
        A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
        A.ToGray(p=0.2),
        A.GaussianBlur((WINDOW, WINDOW), SIGMA, p=0.5),
        A.Normalize(),
        ToTensorV2(),
    ]
    view = A.Compose(steps)
    dataset = ImageFolder(
        data / "train",
        _twice(lambda image: view(image=image)["image"]),
        loader=lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB),
    )
    return stock(dataset, BATCH)


def _lightly(data: Path, scratch: Path) -> Iterator[Any]:
    from lightly.transforms import SimCLRTransform
    from torchvision.datasets import ImageFolder

    return stock(ImageFolder(data / "train", SimCLRTransform(SIZE)), BATCH)


def _dali(data: Path, scratch: Path) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    def view(image: Any) -> Any:
        image = fn.random_resized_crop(image, size=(SIZE, SIZE), interp_type=types.INTERP_CUBIC, antialias=True)
        if fn.random.coin_flip(probability=0.8):
            factors = {name: fn.random.uniform(range=(0.2, 1.8)) for name in ("brightness", "contrast", "saturation")}
            image = fn.color_twist(image, hue=fn.random.uniform(range=(-72, 72)), **factors)
        if fn.random.coin_flip(probability=0.2):
            image = fn.saturation(image, saturation=0.0)
        if fn.random.coin_flip(probability=0.5):
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=SIGMA))
        mean, std = [255 * value for value in IMAGENET_MEAN], [255 * value for value in IMAGENET_STD]
        return fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=fn.random.coin_flip())

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, exec_dynamic=True, enable_conditionals=True)
    def pipeline() -> Any:
        jpeg, label = fn.readers.file(file_root=str(data / "train"), random_shuffle=True)
        image = fn.decoders.image(jpeg)
        return view(image), view(image), label

    return dali_batches(pipeline())


OURS = {
    "ours, cache warm": Ours("simclr", "warm", **_SETTINGS),
    "ours, cache off": Ours("simclr", "off", **_SETTINGS),
    "ours, backend=dali": Ours("simclr", "off", backend="dali", **_SETTINGS),
}
PEERS = {"DALI": _dali, "torchvision": _torchvision, "Albumentations": _albumentations, "lightly": _lightly}
