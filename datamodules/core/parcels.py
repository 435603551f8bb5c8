"""Sending batches from worker processes in recycled shared memory. Fresh memory costs more than making a batch does."""

import io
import math
import os
import pickle
import shutil
import uuid
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_BLOCKS = 4  # For each worker: two batches ahead, one in use, and the one before it.
_ALIGNMENT = 64  # Also the room for a block's first byte, which says whether it is lent.
_SMALL = 1 << 17  # These go through the pipe. Labels are often kept for an epoch, and must not hold a block.


class _Forks:
    """A forked child sees the batches that its parent held, so their blocks must never be written again."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


os.register_at_fork(before=_Forks.note)


class Mappings:
    """The consumer's hold on its workers' blocks, by process and slot. torch would otherwise map each one anew."""

    def __init__(self) -> None:
        self.name, self.blocks = uuid.uuid4().hex, dict[tuple[int, int], torch.Tensor]()
        _MAPPINGS[self.name] = self


_MAPPINGS = weakref.WeakValueDictionary[str, Mappings]()


class _Packed(NamedTuple):
    content: slice | NDArray[np.uint8]
    """A tensor's bytes, or their place in the block."""
    dtype: torch.dtype
    shape: torch.Size


class _Pickler(pickle.Pickler):
    """Leaves plain tensors out, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, item: Any) -> int | None:
        if type(item) is not torch.Tensor or item.layout != torch.strided or not item.is_cpu:
            return None
        if item.requires_grad or item.is_nested or item.is_quantized or not item.numel():
            return None
        self.tensors[id(item)] = item
        return id(item)


class _Unpickler(pickle.Unpickler):
    tensors: dict[int, torch.Tensor]

    def persistent_load(self, name: int) -> torch.Tensor:
        return self.tensors[name]


class Parcel:
    """Turns back into what was packed as it is unpickled."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._parts


def _give_back(block: torch.Tensor, forks: int) -> None:
    if forks == _Forks.count:
        block.numpy()[0] = False


def _unpack(
    skeleton: bytes, packed: dict[int, _Packed], block: torch.Tensor | None, owner: str, place: tuple[int, int]
) -> Any:
    if block is not None:
        if (mappings := _MAPPINGS.get(owner)) is not None:
            mappings.blocks[place] = block
        lent = block.numpy()  # Every view keeps this alive, so a batch that is kept never changes.
        weakref.finalize(lent, _give_back, block, _Forks.count).atexit = False
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.tensors = {
        name: torch.from_numpy(lent[content] if isinstance(content, slice) else content).view(dtype).view(shape)
        for name, (content, dtype, shape) in packed.items()
    }
    return unpickler.load()


def _shared_room() -> float:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else math.inf


class Packer:
    """Each worker has a copy of its own, which lends its blocks."""

    def __init__(self, mappings: Mappings, workers: int) -> None:
        self._owner, self._workers = mappings.name, workers
        self._blocks: dict[int, torch.Tensor] = {}
        """By slot, from the one that was lent longest ago."""

    def pack(self, item: Any) -> Parcel:
        (pickler := _Pickler(skeleton := io.BytesIO())).dump(item)
        places, end = {}, _ALIGNMENT
        for name, tensor in pickler.tensors.items():
            if tensor.nbytes >= _SMALL:
                places[name] = slice(end, end + tensor.nbytes)
                end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        slot, block = self._lend(end) if places else (0, None)
        packed = {}
        for name, tensor in pickler.tensors.items():
            place = places.get(name) if block is not None else None
            target = torch.empty(tensor.nbytes, dtype=torch.uint8) if block is None or place is None else block[place]
            target.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            packed[name] = _Packed(place or target.numpy(), tensor.dtype, tensor.shape)
        return Parcel(skeleton.getvalue(), packed, block, self._owner, (os.getpid(), slot))

    def _lend(self, size: int) -> tuple[int, torch.Tensor | None]:
        blocks = self._blocks
        free = [slot for slot, block in blocks.items() if not block.numpy()[0]]
        if fitting := [slot for slot in free if len(blocks[slot]) >= size]:
            block = blocks.pop(slot := fitting[0])
        elif _shared_room() > 2 * size * self._workers:  # A container has little, and running out is a bus error.
            slot = free[0] if free else len(blocks) if len(blocks) < _BLOCKS else next(iter(blocks))
            blocks.pop(slot, None)
            block = torch.empty(size, dtype=torch.uint8).share_memory_()
        else:
            return 0, None
        block.numpy()[0], blocks[slot] = True, block
        return slot, block
