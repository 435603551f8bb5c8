"""From a module's fields to the order of a split."""

import os
from typing import Any

import numpy as np

from datamodules.core.field_limits import require_room
from datamodules.core.loader.placement import Placement
from datamodules.core.order.partitions import partitioned
from datamodules.core.order.samplers import Among, InOrder, Sampler, Shuffled, Windowed
from datamodules.core.order.steps import Order
from datamodules.core.places import Places
from datamodules.core.source import Source, Split
from datamodules.errors import ConfigError


class Ordering(Places):
    """The part of a DataModule that orders its samples."""

    def build_sampler(self, source: Any, split: Split) -> Sampler:
        """The order of a split's samples. It is asked for often, so it is cheap to build."""
        return self._plain_sampler(len(source), split)

    def has_one_size(self, split: Split) -> bool:
        """Whether any two evaluation samples can share a batch."""
        return True

    def run_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", "0")) if self.shuffle_seed is None else self.shuffle_seed

    def build_order(self, source: Source, split: Split, placement: Placement) -> Order:
        self.grant_access()
        training, batch_size = split == "train", self._batch_size(placement.ranks)
        if subset := self._overfit_subset(len(source), split, batch_size * placement.ranks):
            sampler: Sampler = Among(subset, self._plain_sampler(len(subset), split))
        else:
            sampler = self.build_sampler(source, split)
            if training and (self.partitions or 1) > 1:
                sampler = self._partitioned(sampler, self.partitions or 1, batch_size, placement.ranks)
        rank, ranks = (0, 1) if training and self.duplicate_act_worker_data else placement[:2]
        if sampler.length < ranks:
            raise ConfigError(f"The {split} split has {sampler.length} samples for {ranks} ranks. Use fewer devices.")
        if not training:
            share = self.val_global_batch_size and -(-self.val_global_batch_size // ranks)
            batch_size = self.val_batch_size or share or batch_size
            require_room(self, min(batch_size, sampler.length), training=False)
            return Order(sampler, batch_size, rank, ranks, may_join=self.has_one_size(split))
        # A subset chosen by hand is trained on whole, however small.
        drop_last = self.drop_last and not self.overfit_indices
        if drop_last and sampler.length < batch_size * ranks:
            raise ConfigError(
                f"The train split has {sampler.length} samples, fewer than one step of {batch_size * ranks}. "
                "Lower batch_size, or set drop_last=false."
            )
        require_room(self, min(batch_size, sampler.length), training=True)
        return Order(sampler, batch_size, rank, ranks, may_join=True, drop_last=drop_last)

    def _partitioned(self, sampler: Sampler, parts: int, batch_size: int, ranks: int) -> Sampler:
        if self.duplicate_act_worker_data:
            raise ConfigError("partitions keeps each sample on one node, and duplicate_act_worker_data does not.")
        if parts % ranks and ranks % parts:
            raise ConfigError(f"partitions={parts} does not fit {ranks} ranks: one of the two must divide the other.")
        if batch_size * ranks % parts:
            raise ConfigError(
                f"A global batch of {batch_size * ranks} cannot take equally from {parts} partitions. Change either."
            )
        return partitioned(sampler, parts, batch_size * ranks, drop_last=self.drop_last)

    def _batch_size(self, ranks: int) -> int:
        if self.global_batch_size is None:
            return self.batch_size
        if self.global_batch_size % ranks:
            raise ConfigError(f"global_batch_size={self.global_batch_size} does not divide among {ranks} ranks.")
        return self.global_batch_size // ranks

    def _plain_sampler(self, length: int, split: Split) -> Sampler:
        if split != "train" or not self.shuffle:
            return InOrder(length)
        return Shuffled(length) if self.shuffle_buffer is None else Windowed(length, self.shuffle_buffer)

    def _overfit_subset(self, length: int, split: Split, global_batch: int) -> tuple[int, ...]:
        if split == "predict" or not (self.overfit or self.overfit_num_batches or self.overfit_indices):
            return ()
        chosen = tuple(index for index in self.overfit_indices or () if index < length)
        if split == "train" and self.overfit_indices and max(self.overfit_indices) >= length:
            raise ConfigError(f"overfit_indices has {max(self.overfit_indices)}, but there are {length} train samples.")
        count = min((self.overfit_num_batches or 1) * global_batch, length)
        return chosen or tuple(sorted(Shuffled(length)(self.shuffle_seed or 0, 0, np.arange(count)).tolist()))
