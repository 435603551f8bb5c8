"""One config from defaults, a checkpoint, a params file, config files and the command line, of which the later wins."""

from collections.abc import Iterable
from copy import deepcopy
from functools import reduce
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamodules.cli.config.checkpoint import Checkpoint
from datamodules.cli.config.grammar import Arguments
from datamodules.cli.config.layers import GROUPS, TARGET, Layer, Tree, literal, merge
from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean
from datamodules.registry import CONF, PROCESSORS, preset

RUN_DIR = "${run_dir}"
"""Stays in a resolved config, so that a run from a saved one does not write into the first run's folder."""


def _group(group: str, layers: Iterable[Layer]) -> tuple[str | None, Tree]:
    """The chosen name, and its preset under the layers' settings. Settings made for another class are dropped."""
    label, base, given = None, dict[str, Any](), dict[str, Any]()
    for layer in layers:
        name, section = layer.choices.get(group), layer.values.get(group, {})
        if name is not None and (name := PROCESSORS.get(name, name)) != label:
            label, earlier, base = name, base, preset(name, group)
            if given.get(TARGET, base.get(TARGET)) != base.get(TARGET):
                given = {}
            # A saved config repeats its preset, which must give way to the new one.
            given = {
                key: value for key, value in given.items() if key not in base and (key, value) not in earlier.items()
            }
        if name is None and section.get(TARGET, base.get(TARGET)) != base.get(TARGET):
            label, base = None, {}
        if "batch_size" in section:  # An earlier global batch would override it.
            given.pop("global_batch_size", None)
        given = merge(given, section)
    return label, merge(base | {key: given[key] for key in given.keys() & {TARGET}}, given)


class Config:
    """`options` are the command's own keys and their defaults."""

    def __init__(self, arguments: Arguments, options: Tree | None = None) -> None:
        arguments.allow_words(0)
        overrides = [override for override in arguments.overrides if not override.delete]
        self._user = [Layer.of_file(value) for key, value, _ in overrides if key == "config"]
        self._user.append(Layer.of_overrides([override for override in overrides if override.key != "config"]))
        defaults = Layer.of_file(CONF / "train.yaml")
        if options is not None:
            defaults = Layer(values=defaults.values | options)
        self._require_known(defaults.values)
        self._layers = [defaults, *self._user]
        self.checkpoint: Checkpoint | None = None
        self._compose()
        if (params := self["params"]) is not None:
            self._layers.insert(1, Layer.of_params(params))
        if (path := self["ckpt_path"]) is not None:
            self.checkpoint = Checkpoint.open(path)
            self._layers.insert(1, self.checkpoint.layer(self["stage"], self._user))
            defaults.choices["data"] = None
        self._compose()
        self._delete(override.key for override in arguments.overrides if override.delete)

    def _require_known(self, defaults: Tree) -> None:
        known = [*GROUPS, *defaults, "config"]
        for key in (key for layer in self._user for key in layer.values):
            if key not in known or key == "config":
                hint = did_you_mean(str(key), set(known) - {key}) or f" Did you mean data.{key} or trainer.{key}?"
                if str(key).endswith(("_dir", "_size")) and not str(key).startswith("out"):
                    hint = f" Did you mean data.{key}?"
                if str(key).endswith("_input"):
                    hint = " Pass a ModelZoo file as params=FILE."
                raise ConfigError(f"There is no setting '{key}'.{hint} See --help.")

    def _compose(self) -> None:
        self.tree: Tree = reduce(merge, deepcopy([layer.values for layer in self._layers]))
        self.choices: dict[str, str | None] = {}
        for group in GROUPS:
            self.choices[group], self.tree[group] = deepcopy(_group(group, self._layers))
        self.tree["trainer"] = merge(preset("default", "trainer"), self.tree["trainer"])
        if self.checkpoint is not None:
            chosen = [layer.values for layer in self._layers if layer is not self._layers[1]]
            presets = [{group: _group(group, self._user)[1]} for group in GROUPS]
            self.checkpoint.require_chosen_code(
                self.tree, [*chosen, *presets, {"trainer": preset("default", "trainer")}]
            )

    def _delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            *path, last = key.split(".")
            holder: Any = self.tree
            for name in path:
                holder = holder.get(name) if isinstance(holder, dict) else None
            if not path or not isinstance(holder, dict) or last not in holder:
                raise ConfigError(f"~{key} removes nothing: only a key that is set under a group can be removed.")
            del holder[last]

    def set_by_user(self, key: str, group: str | None = None) -> bool:
        return any(key in (layer.values.get(group, ()) if group else layer.values) for layer in self._user)

    def choose(self, group: str, name: str) -> None:
        """Take a preset for a group that has none, under whatever the user has set in it."""
        self.choices[group], self.tree[group] = name, merge(preset(name, group), self.tree[group])

    def fill(self, group: str, values: Tree) -> None:
        """Set values that were worked out, and are not to be interpolated."""
        self.tree[group] = self.tree[group] | literal(values)

    def __getitem__(self, key: str) -> Any:
        """A top-level value, with its interpolations resolved."""
        try:
            value = OmegaConf.create(self.tree | {"run_dir": literal(RUN_DIR)})[key]
            is_tree = OmegaConf.is_config(value)
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_tree else value
        except OmegaConfBaseException as error:
            raise ConfigError(f"Cannot resolve {error.full_key or key}: {str(error).splitlines()[0]}") from None

    def resolved(self) -> Tree:
        first = [key for key in self.tree if key not in GROUPS]
        return {key: self[key] for key in (*first, *GROUPS)}
