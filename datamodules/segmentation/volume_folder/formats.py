"""NIfTI and `.npy` files: their headers, their voxels in one orientation, and writing results in their geometry."""

import gzip
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from datamodules.core.npy import read_npy_header
from datamodules.core.storage import storage
from datamodules.errors import DataError, MissingDependencyError, reading
from datamodules.imaging.source import Pixels

ENDINGS = (".nii", ".nii.gz", ".npy")
_GZIP, _NPY = b"\x1f\x8b", b"\x93NUMPY"
_NIFTI_2_BYTES = 540
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # By NIfTI's codes for metres and micrometres.


def _nibabel() -> Any:
    try:
        import nibabel  # noqa: PLC0415
    except ImportError:
        raise MissingDependencyError("NIfTI files need nibabel: `pip install nibabel`.") from None
    return nibabel


@dataclass(frozen=True, eq=False)
class VolumeFile:
    """What a file's header says. Its voxels are given as (D, H, W, C).

    For NIfTI, D runs from the feet to the head, H from back to front and W from left to right: RAS, reversed.
    """

    path: str
    stored_shape: tuple[int, ...]
    """Three axes of space, with the channels before them or after them."""
    dtype: np.dtype[Any]
    offset: int
    fortran: bool
    channels_first: bool = False
    compressed: bool = False
    scale: tuple[float, float] = (1.0, 0.0)
    """A stored number is multiplied by the first, and the second is added."""
    affine: Pixels | None = None
    """From stored indices to millimetres in the scanner's RAS space."""
    placed: bool = False
    """Whether the file states `affine`. Otherwise that is NIfTI's default."""
    axes: tuple[tuple[int, bool], ...] = ((0, False), (1, False), (2, False))
    """For D, H and W: the stored axis of space, and whether it runs the other way."""
    header: Any = None

    @property
    def space(self) -> tuple[int, ...]:
        return self.stored_shape[self.channels_first :][:3]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space[axis] for axis, _ in self.axes)

    @property
    def channels(self) -> int:
        return self.stored_shape[0 if self.channels_first else 3]

    @property
    def spacing(self) -> Pixels | None:
        """Millimetres along D, H and W."""
        if self.affine is None:
            return None
        return np.linalg.norm(self.affine[:3, [axis for axis, _ in self.axes]], axis=0)

    def corners(self) -> Pixels:
        """Where the first voxel is in the scanner, and the last along each of D, H and W."""
        assert self.affine is not None
        indices = np.ones((4, 4))
        for row, (axis, backwards) in enumerate(self.axes, 1):
            indices[:, axis] = ((np.arange(4) == row) != backwards) * (self.space[axis] - 1)
        return (indices @ self.affine.T)[:, :3]

    def laid_on(self, image: "VolumeFile") -> "VolumeFile":
        """This file, taken to have its voxels in the order of the image's."""
        return replace(self, affine=image.affine, axes=image.axes)

    def voxels(self) -> Pixels:
        """The stored numbers. Unless the file is compressed, only those that are then used are read."""
        count = math.prod(self.stored_shape)
        with reading(self.path):
            if self.compressed:
                with storage.open(self.path) as file, gzip.GzipFile(fileobj=file) as unpacked:
                    unpacked.seek(self.offset)
                    flat = np.frombuffer(unpacked.read(count * self.dtype.itemsize), self.dtype)
                    unpacked.read(1)  # At its end, the checksum is compared.
            elif storage.stat(self.path).size < self.offset + count * self.dtype.itemsize:
                flat = np.empty(0)
            else:
                flat = np.asarray(np.memmap(storage.local_path(self.path), self.dtype, "r", self.offset, count))
            if len(flat) < count:
                raise ValueError("it is truncated.")
        stored = flat.reshape(self.stored_shape, order="F" if self.fortran else "C")
        return self._oriented(np.moveaxis(stored, 0, 3) if self.channels_first else stored)

    def _oriented(self, stored: Pixels) -> Pixels:
        turned = stored.transpose(*(axis for axis, _ in self.axes), *range(3, stored.ndim))
        return np.flip(turned, tuple(at for at, (_, backwards) in enumerate(self.axes) if backwards))

    def values(self, voxels: Pixels) -> Pixels:
        """What some of `voxels` stand for, in this machine's byte order."""
        if self.scale != (1.0, 0.0):
            return (voxels * np.float64(self.scale[0]) + self.scale[1]).astype(np.float32)
        return voxels.astype(self.dtype.newbyteorder("="), copy=False)

    def as_stored(self, labels: Pixels) -> Pixels:
        """A map of `shape`, with the file's own axes."""
        stored = np.empty(self.space, labels.dtype)
        self._oriented(stored)[...] = labels
        return stored

    def write_like(self, path: Path, labels: Pixels) -> None:
        """Save a result of `as_stored` in this file's format, so that a viewer lays it over this file."""
        if self.header is None:
            with path.open("wb") as file:
                np.save(file, labels)
            return
        nibabel, header = _nibabel(), self.header.copy()
        header.set_data_dtype(labels.dtype)
        header.set_slope_inter(None, None)
        header.set_intent("label")
        header["cal_min"] = header["cal_max"] = header["vox_offset"] = 0
        kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        content = kind(labels, None, header).to_bytes()
        path.write_bytes(gzip.compress(content, 1) if path.suffix.lower() == ".gz" else content)


def _npy(path: str, file: BinaryIO) -> VolumeFile:
    shape, fortran, dtype = read_npy_header(file)
    if len(shape) not in (3, 4) or (len(shape) == 4 and shape[0] == shape[3] > 1):
        raise ValueError(f"its shape is {shape}, not (D, H, W), or that with fewer channels before it or after it.")
    channels_first = len(shape) == 4 and shape[0] < shape[3]
    return VolumeFile(path, (*shape, 1)[:4], dtype, file.tell(), fortran, channels_first)


def _nifti(path: str, start: bytes, compressed: bool) -> VolumeFile:
    nibabel = _nibabel()
    kinds = (kind for kind in (nibabel.Nifti2Header, nibabel.Nifti1Header) if kind.may_contain_header(start))
    if (kind := next(kinds, None)) is None:
        raise ValueError("it is empty, damaged, or neither a NIfTI nor a .npy file.")
    header = kind(start[: kind.sizeof_hdr])
    shape = header.get_data_shape()
    if len(shape) < 3 or sum(side > 1 for side in shape[3:]) > 1:
        raise ValueError(f"its shape is {shape}, not three axes of space and at most one of channels.")
    affine = np.array(header.get_best_affine(), np.float64)
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    if not np.isfinite(affine).all() or np.isnan(directions := nibabel.io_orientation(affine)).any():
        raise ValueError("its affine does not give its three axes three directions.")
    slope, intercept = header.get_slope_inter()
    return VolumeFile(
        path,
        (*shape[:3], math.prod(shape[3:])),
        header.get_data_dtype(),
        max(header.get_data_offset(), header.single_vox_offset),
        fortran=True,
        compressed=compressed,
        scale=(float(slope or 1), float(intercept or 0)),
        affine=affine,
        placed=bool(header["sform_code"] or header["qform_code"]),
        axes=tuple((axis, bool(directions[axis, 1] < 0)) for axis in np.argsort(-directions[:, 0]).tolist()),
        header=header,
    )


def open_volume(path: str, max_voxels: int) -> VolumeFile:
    """Reads only the header. Content decides the format."""
    with reading(path), storage.open(path) as file:
        start = file.read(_NIFTI_2_BYTES)
        file.seek(0)
        if start.startswith(_NPY):
            volume = _npy(path, file)
        elif start.startswith(_GZIP):
            volume = _nifti(path, gzip.GzipFile(fileobj=file).read(_NIFTI_2_BYTES), compressed=True)
        else:
            volume = _nifti(path, start, compressed=False)
    if volume.dtype.kind not in "biuf" or min(volume.stored_shape) < 1:
        raise DataError(
            f"{path} holds {volume.dtype} of the shape {volume.stored_shape}, not a volume of real numbers."
        )
    if math.prod(volume.stored_shape) > max_voxels:
        raise DataError(
            f"{path} claims the shape {volume.stored_shape}, more than max_pixels={max_voxels}. Raise that if the "
            "file is sound."
        )
    return volume
