"""A module's `hparams`, as a view of its fields."""

from typing import Any, Self

from lightning.fabric.utilities.data import AttributeDict

from datamodules.core.schema import primitive


class Hyperparameters(AttributeDict):
    """The fields as plain values. Setting one here sets the field; a copy is an ordinary `AttributeDict`."""

    def __init__(self, module: Any) -> None:
        super().__init__(primitive(module.settings()))
        vars(self)["_module"] = module
        module._views[id(self)] = self

    def follow(self, name: str) -> None:
        """Take a field's new value. `dict(view)`, `get` and `items` read what is stored here."""
        super().__setitem__(name, primitive(vars(self._module)[name]))

    def __getitem__(self, name: str) -> Any:
        """A list may have been changed in place."""
        return primitive(self._module.settings()[name])

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def update(self, *others: Any, **values: Any) -> None:
        for name, value in dict(*others, **values).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)
