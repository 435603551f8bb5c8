"""DataModules by name. A name is a file in `conf/data/`: a class, and what the preset changes in it."""

from importlib import import_module
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean

_PACKAGE = Path(__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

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


def names() -> list[str]:
    """What `create` and `data=NAME` accept."""
    return sorted(path.stem for path in (CONF / "data").glob("*.yaml"))


def preset(name: str) -> dict[str, Any]:
    """A name's `_target_` and settings."""
    name = PROCESSORS.get(name, name)
    if name not in names():
        raise ConfigError(
            f"There is no dataset '{name}'.{did_you_mean(name, names())} Choose from: {', '.join(names())}."
        )
    settings: Any = OmegaConf.to_container(OmegaConf.load(CONF / "data" / f"{name}.yaml"))
    return dict(settings)


def resolve_target(target: str) -> Any:
    """The class or function at a dotted path."""
    module, _, name = target.rpartition(".")
    try:
        found = import_module(module)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"Cannot import '{target}': {error}. Give an importable path, as in my.pkg.Class.") from None
    if not hasattr(found, name):
        raise ConfigError(f"'{module}' has no '{name}'.{did_you_mean(name, dir(found))}")
    return getattr(found, name)


def create(name: str, /, **overrides: Any) -> Any:
    """The DataModule called `name`, or that replaces the ModelZoo processor of that name."""
    settings = preset(name) | overrides
    return resolve_target(settings.pop("_target_"))(**settings)
