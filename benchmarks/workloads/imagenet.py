"""ImageNet training: a random resized crop to 224x224, a mirror and normalisation, as float32 (64, 3, 224, 224)."""

import multiprocessing
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.contenders import CORES, Ours, dali_batches, endless, stock, textured
from datamodules.imaging.augment.recipe import IMAGENET_MEAN, IMAGENET_STD

BATCH, SIZE, AREA, RATIO = 64, 224, (0.08, 1.0), (0.75, 1.25)
MODULE = "imagenet"
SETTINGS = {"batch_size": BATCH, "val_fraction": 0}


def generate(folder: Path) -> None:
    """4,000 JPEGs of ImageNet's usual sizes: 200 pictures, copied into each of 20 classes."""
    random, first = np.random.default_rng(0), folder / "train" / "0"
    first.mkdir(parents=True)
    for number in range(200):
        height, width = [(375, 500), (333, 500), (500, 375), (480, 640)][number % 4]
        textured(random, height, width).save(first / f"{number}.JPEG", quality=92, subsampling=0)
    for label in range(1, 20):
        shutil.copytree(first, first.with_name(str(label)))


def _recipe() -> Any:
    from torchvision.transforms import v2

    steps = [
        v2.RandomResizedCrop(SIZE, AREA, RATIO, antialias=True),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True),
    ]
    return v2.Compose(steps)


def _torchvision(data: Path, scratch: Path, batch_size: int = BATCH, **options: Any) -> Iterator[Any]:
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    dataset = ImageFolder(data / "train", _recipe(), loader=lambda path: decode_image(path, "RGB"))
    return stock(dataset, batch_size, **options)


def _encoded(sample: tuple[str, int]) -> tuple[bytes, int]:
    return Path(sample[0]).read_bytes(), sample[1]


def _litdata(data: Path, scratch: Path) -> Iterator[Any]:
    """From a converted copy of the JPEGs in chunks, through torchvision's decoder and transforms."""
    from litdata import StreamingDataLoader, StreamingDataset, optimize
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    def finished(sample: tuple[bytes, int]) -> Any:
        return recipe(decode_image(torch.frombuffer(bytearray(sample[0]), dtype=torch.uint8), "RGB")), sample[1]

    recipe, samples = _recipe(), ImageFolder(data / "train").samples
    with redirect_stdout(None):
        optimize(_encoded, samples, str(scratch), chunk_bytes="64MB", num_workers=1, start_method="fork", verbose=False)
    multiprocessing.set_start_method(None, force=True)
    dataset = StreamingDataset(str(scratch), shuffle=True, drop_last=True, transform=finished)
    return endless(StreamingDataLoader(dataset, batch_size=BATCH, num_workers=CORES, persistent_workers=True))


def _albumentations(data: Path, scratch: Path) -> Iterator[Any]:
    import albumentations as A
    import cv2
    from albumentations.pytorch import ToTensorV2
    from torchvision.datasets import ImageFolder

    cv2.setNumThreads(0)
    steps = A.Compose([A.RandomResizedCrop((SIZE, SIZE), AREA, RATIO), A.HorizontalFlip(), A.Normalize(), ToTensorV2()])
    dataset = ImageFolder(
        data / "train",
        lambda image: steps(image=image)["image"],
        loader=lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB),
    )
    return stock(dataset, BATCH)


def _dali(data: Path, scratch: Path) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, exec_dynamic=True)
    def pipeline() -> Any:
        jpeg, label = fn.readers.file(file_root=str(data / "train"), random_shuffle=True)
        image = fn.decoders.image_random_crop(jpeg, random_area=AREA, random_aspect_ratio=RATIO, num_attempts=100)
        image = fn.resize(image, size=(SIZE, SIZE), interp_type=types.INTERP_LINEAR, antialias=True)
        mean, std = [255 * value for value in IMAGENET_MEAN], [255 * value for value in IMAGENET_STD]
        return fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=fn.random.coin_flip()), label

    return dali_batches(pipeline())


def _ffcv(data: Path, scratch: Path) -> Iterator[Any]:
    """From a converted copy of raw pixels. Its resize is OpenCV's area filter."""
    from ffcv import transforms
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    path, fields = str(scratch / "raw.beton"), {"image": RGBImageField("raw"), "label": IntField()}
    DatasetWriter(path, fields, page_size=1 << 26, num_workers=CORES).from_indexed_dataset(ImageFolder(data / "train"))
    image = [
        RandomResizedCropRGBImageDecoder((SIZE, SIZE), AREA, RATIO),
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(255 * np.array(IMAGENET_MEAN), 255 * np.array(IMAGENET_STD), np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    pipelines = {"image": image, "label": [IntDecoder(), transforms.ToTensor()]}
    return endless(Loader(path, BATCH, CORES, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines))


def _spdl(data: Path, scratch: Path) -> Iterator[Any]:
    """Threads that each decode, crop, resize and mirror through FFmpeg, whose libraries must be installed."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    paths, random = sorted((data / "train").glob("*/*")), np.random.default_rng(0)
    scale = 1 / (255 * torch.tensor(IMAGENET_STD))[:, None, None]
    shift = -(torch.tensor(IMAGENET_MEAN) / torch.tensor(IMAGENET_STD))[:, None, None]

    def samples() -> Iterator[tuple[str, str]]:
        while True:
            for number in random.permutation(len(paths)):
                area, ratio = random.uniform(*AREA), np.exp(random.uniform(*np.log(RATIO)))
                size = f"w='min(iw,sqrt(iw*ih*{area * ratio}))':h='min(ih,sqrt(iw*ih*{area / ratio}))'"
                crop = f"crop={size}:x='(iw-ow)*{random.random()}':y='(ih-oh)*{random.random()}'"
                mirror = "hflip," * int(random.integers(2))
                yield str(paths[number]), f"{crop},scale={SIZE}:{SIZE}:flags=bilinear,{mirror}format=pix_fmts=rgb24"

    def decode(sample: tuple[str, str]) -> Any:
        return spdl.io.decode_packets(spdl.io.demux_image(sample[0]), filter_desc=sample[1])

    def finish(frames: list[Any]) -> Any:
        pixels = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        return [torch.empty(pixels.shape).copy_(pixels).mul_(scale).add_(shift)]

    torch.set_num_threads(1)
    stages = PipelineBuilder().add_source(samples()).pipe(decode, concurrency=CORES).aggregate(BATCH).pipe(finish)
    pipeline = stages.add_sink(3).build(num_threads=CORES + 1, max_failures=0)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def _tenth_cached(data: Path, scratch: Path) -> Iterator[Any]:
    sizes = (Image.open(path).size for path in (data / "train").glob("*/*"))
    return Ours(MODULE, "warm", cache_size=sum(3 * w * h for w, h in sizes) // 10, **SETTINGS)(data, scratch)


OURS = {
    "ours, cache warm": Ours(MODULE, "warm", **SETTINGS),
    "ours, cache off": Ours(MODULE, "off", **SETTINGS),
    "ours, a tenth cached": _tenth_cached,
    "ours, backend=dali": Ours(MODULE, "off", backend="dali", **SETTINGS),
}
PEERS = {
    "FFCV raw": _ffcv,
    "DALI": _dali,
    "torchvision": _torchvision,
    "Albumentations": _albumentations,
    "litdata": _litdata,
    "SPDL": _spdl,
}
