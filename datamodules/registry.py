"""DataModules by name: a file in `conf/data/` with a class and what it changes, or another package's entry point."""

from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean

_PACKAGE = Path(__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
ENTRY_POINTS = "datamodules.datasets"

# The ModelZoo processors that each preset replaces.
PROCESSORS = {
    "CityscapesDataProcessor": "cityscapes",
    "InriaAerialDataProcessor": "inria",
    "SeverstalBinaryClassDataProcessor": "severstal",
    "UNetDataProcessor": "mask_folder",
    "Hdf5DataProcessor": "hdf5_segmentation",
    "Hdf5BaseDataProcessor": "hdf5_segmentation",
    "Hdf5BaseIterDataProcessor": "hdf5_segmentation",
    "SkmDataProcessor": "skm_tea",
    "ImageNet1KProcessor": "imagenet",
    "SmallNORBProcessor": "smallnorb",
    "GptHDF5DataProcessor": "gpt_hdf5",
    "GptHDF5MapDataProcessor": "gpt_hdf5",
    "GptTextDataProcessor": "gpt_text",
    "HuggingFaceDataProcessorEli5": "eli5",
    "HuggingFaceIterableDataProcessorEli5": "eli5",
    "DummyDataProcessor": "dummy",
    "DummyIterableDataProcessor": "dummy",
}


def _plugins() -> dict[str, str]:
    """The classes that installed packages offer, by name. None is imported until it is asked for."""
    return {point.name: f"{point.module}.{point.attr}" for point in entry_points(group=ENTRY_POINTS)}


def names(group: str = "data") -> list[str]:
    """What `create` and `data=NAME` accept; or `model=NAME` or `trainer=NAME`, for those groups."""
    return sorted({*(path.stem for path in (CONF / group).glob("*.yaml")), *(_plugins() if group == "data" else ())})


def preset(name: str, group: str = "data") -> dict[str, Any]:
    """A name's `_target_` and settings. Another package cannot take over a name that is built in."""
    name, known = PROCESSORS.get(name, name), names(group)
    if name not in known:
        kind = "dataset" if group == "data" else group
        raise ConfigError(f"There is no {kind} '{name}'.{did_you_mean(name, known)} Choose from: {', '.join(known)}.")
    if not (path := CONF / group / f"{name}.yaml").exists():
        return {"_target_": _plugins()[name]}
    settings: Any = OmegaConf.to_container(OmegaConf.load(path))
    return dict(settings)


def resolve_target(target: str) -> Any:
    """The class or function at a dotted path."""
    module, _, name = target.rpartition(".")
    try:
        found = import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot import '{target}': {error}. Give an importable path, as in my.pkg.Class.") from None
    if not hasattr(found, name):
        raise ConfigError(f"'{module}' has no '{name}'.{did_you_mean(name, dir(found))}")
    return getattr(found, name)


def create(name: str, /, **overrides: Any) -> Any:
    """The DataModule called `name`, or that replaces the ModelZoo processor of that name."""
    settings = preset(name) | overrides
    return resolve_target(settings.pop("_target_"))(**settings)
