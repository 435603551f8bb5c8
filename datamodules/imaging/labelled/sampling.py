"""How often each training sample is drawn, from weights for classes and for samples."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from datamodules.core.order.weighted import Weights
from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean
from datamodules.imaging.labelled.classes import UNLABELLED
from datamodules.imaging.source import ImageSource


def class_shares(names: Sequence[str], given: Mapping[str, float] | list[float] | None) -> NDArray[np.float64]:
    """`class_weights` in the order of the classes. A class that it does not name has 1."""
    if isinstance(given, list):
        if len(given) != len(names):
            raise ConfigError(f"class_weights has {len(given)} values for {len(names)} classes.")
        return np.array(given, np.float64)
    given = given or {}
    for name in given.keys() - set(names):
        raise ConfigError(f"class_weights names '{name}', which is no class.{did_you_mean(name, names)}")
    return np.array([given.get(name, 1.0) for name in names], np.float64)


def sampling_weights(
    source: ImageSource,
    sample_weights: Sequence[float] | None,
    shares: NDArray[np.float64] | None,
    *,
    has_classes: bool = True,
) -> Weights:
    """With `shares`, each class's samples together weigh its share, and `sample_weights` apply within it."""
    assert source.labels is not None
    labels = source.labels.reshape(len(source), -1)[:, 0] if has_classes else np.zeros(len(source), np.int64)
    weights = np.ones(len(source)) if sample_weights is None else np.array(sample_weights, np.float64)
    if len(weights) != len(source):
        raise ConfigError(f"sample_weights has {len(weights)} values for {len(source)} training samples.")
    if shares is not None:
        if (labels == UNLABELLED).any():
            raise ConfigError(f"Sampling by class needs labels, and {source.name(int(labels.argmin()))} has none.")
        totals = np.bincount(labels, weights)
        weights = weights * shares[labels] / np.where(totals > 0, totals, 1)[labels]
    if not weights.any():
        raise ConfigError("class_weights and sample_weights give every training sample a weight of 0.")
    return Weights(weights, labels)
