"""A batch of equally sized pictures, on its way from rendered pixels to a finished tensor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from datamodules.core.runtime.transfer import Transfer
from datamodules.imaging.augment.recipe import Normalization
from datamodules.imaging.render.cpu.normalize import normalize
from datamodules.imaging.source import Pixels

_SCRATCH_BYTES = 4 << 20  # Stays in the processor's cache between one kernel and the next.
_LARGE_BATCH = 8 << 20


class Finish:
    """How (B, H, W, C) pixels become a (B, C, H, W) tensor of `dtype`. Labels have no `normalization`."""

    def __init__(self, normalization: Normalization | None, dtype: torch.dtype, transfer: Transfer) -> None:
        self._normalization, self.dtype, self.transfer = normalization, dtype, transfer
        self.host_dtype = np.dtype(np.float32) if dtype.is_floating_point else torch.empty(0, dtype=dtype).numpy().dtype
        if normalization is not None:
            self._scale, self._shift = transfer.upload(normalization.scale, normalization.shift)

    def on_host(self, pixels: Pixels, out: NDArray[Any], batch_bytes: int) -> None:
        if self._normalization is None:
            np.copyto(out, pixels.reshape(out.shape), casting="unsafe")
        else:
            normalize(pixels, self._normalization.scale, self._normalization.shift, out, batch_bytes > _LARGE_BATCH)

    def deliver(self, pixels: torch.Tensor) -> torch.Tensor:
        """A canvas's uploaded array as the finished tensor. On CUDA that takes `on_host`'s work, bit for bit."""
        if not self.transfer.cuda:
            return pixels.to(self.dtype)
        planar = pixels.permute(0, 3, 1, 2)
        if self._normalization is None:
            return pixels.new_empty(planar.shape, dtype=self.dtype).copy_(planar)
        self.transfer.claim(self._scale, self._shift)
        planar = planar.float() if planar.dtype == torch.uint16 else planar  # torch has no arithmetic on it.
        out = torch.mul(planar, self._scale[:, None, None], out=pixels.new_empty(planar.shape, dtype=torch.float32))
        out.add_(self._shift[:, None, None])
        return out.to(self.dtype)


class Canvas:
    """For the CPU, pictures are finished as they are painted. For CUDA they travel as rendered, a quarter the size."""

    def __init__(self, shape: tuple[int, int, int, int], stored: DTypeLike, finish: Finish) -> None:
        self.shape, self._stored, self._finish, self._transfer = shape, np.dtype(stored), finish, finish.transfer
        count, height, width, channels = shape
        layout = (shape, stored) if self._transfer.cuda else ((count, channels, height, width), finish.host_dtype)
        self.array = self._transfer.allocate(*layout)

    def paint(self, rows: slice, piece: slice) -> Iterator[tuple[slice, Pixels]]:
        """Arrays for the caller to render a `piece` of `rows` into, each with the part of `rows` that it is for."""
        target = self.array[rows]
        if self._transfer.cuda:
            yield piece, target[piece]
            return
        at_once = max(_SCRATCH_BYTES // (target[0].size * self._stored.itemsize), 1)
        scratch = self._transfer.pool.take((at_once, *self.shape[1:]), self._stored)
        for start in range(piece.start, piece.stop, at_once):
            part = slice(start, min(start + at_once, piece.stop))
            yield part, scratch[: part.stop - start]
            self._finish.on_host(scratch[: part.stop - start], target[part], self.array.nbytes)

    def load(self, pixels: Pixels) -> None:
        """Take all the pictures at once, on the CPU."""
        self._finish.on_host(pixels, self.array, self.array.nbytes)
