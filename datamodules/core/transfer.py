"""Host memory for batches, and their way to a CUDA device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from datamodules.core.buffers import BufferPool


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders: torch keeps freed memory apart for each stream, so new streams would make it grow."""
    return torch.cuda.Stream(device, priority=-1)


class Transfer:
    """On CUDA, lends pinned arrays and copies them on a side stream. Elsewhere tensors share the arrays' memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.cuda = device, device.type == "cuda"
        self.pool = BufferPool()
        self.stream = _side_stream(device) if self.cuda else None

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array to pass to `upload`."""
        if not self.cuda:
            return self.pool.take(shape, dtype)
        with torch.cuda.device(self.device):  # A new thread would otherwise open a context on device 0.
            return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True).numpy()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Run the block's device work beside the model's, and wait for it without holding the GIL."""
        if self.stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield
            done = torch.cuda.Event(blocking=True)
            done.record()
            done.synchronize()

    def upload(self, *arrays: NDArray[Any] | torch.Tensor) -> list[torch.Tensor]:
        """The arrays on the device. The copies have ended on return, so their memory is free for reuse."""
        if not self.cuda:
            return [torch.as_tensor(array, device=self.device) for array in arrays]
        with self.side_stream():
            return [torch.as_tensor(array).to(self.device, non_blocking=True) for array in arrays]

    def claim(self, *tensors: torch.Tensor) -> None:
        """Call on the consumer's thread, so that uploaded memory is not reused while its stream still reads it."""
        if self.cuda:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self.device))
