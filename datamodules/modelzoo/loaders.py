"""Loaders with ModelZoo's batch contract."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from datamodules.core.loader.loader import Loader, TrainingLoader
from datamodules.core.loader.mixture import MixtureLoader
from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.module import DataModule
from datamodules.core.runtime.dali import require_dali
from datamodules.core.source import Split
from datamodules.errors import DataError
from datamodules.modelzoo.params import Role, data_config, require_section
from datamodules.modelzoo.section import TOKENS
from datamodules.registry import resolve_target


class _Int32Targets(Loader):
    """Class indices as int32. A subclass and not a wrapper, so that a Trainer still resumes it exactly."""

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            wide = isinstance(batch.target, torch.Tensor) and batch.target.dtype == torch.int64
            yield batch._replace(target=batch.target.int()) if wide else batch


class _TrainingInt32Targets(_Int32Targets, TrainingLoader):
    pass


class _MixtureInt32Targets(_Int32Targets, MixtureLoader):
    pass


_WITH_INT32_TARGETS: dict[type[Loader], type[Loader]] = {
    TrainingLoader: _TrainingInt32Targets,
    MixtureLoader: _MixtureInt32Targets,
}


def input_dataloader(params: Mapping[str, Any], role: Role) -> Loader:
    section = require_section(params, role)
    tokens = section.preset in TOKENS
    if role == "eval" and "train_test_split" in section.settings:
        data_config(params)  # Refuses two different fractions, with which training and validation would overlap.
    settings = dict(section.settings) if role == "train" else section.for_evaluation()
    module = resolve_target(settings.pop("_target_"))(**settings | ({"batch_format": "modelzoo"} if tokens else {}))
    if module.backend == "dali":
        require_dali()
    if role == "train":
        kind: type[Loader] = module.training_loader_class
        return (kind if tokens else _WITH_INT32_TARGETS[kind])(_as("train", module, section.split or "train"))
    # A picture dataset's test split may have no labels.
    unlabelled = section.split == "test" and section.preset in {"inria", "cityscapes"}
    split: Any = "predict" if unlabelled or (role == "inference" and not section.split) else section.split or "val"
    if not len(module.source(split)):
        raise DataError(f"Found no samples for {section.place}.")
    return (Loader if tokens else _Int32Targets)(_as("val" if split == "train" else split, module, split))


def _as(role: Split, module: DataModule, split: Any) -> LoaderSpec:
    """One split's samples, loaded as another's are."""
    return replace(module.loader_spec(split), split=role)
