"""A module's `hparams`, as a view of its fields."""

from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from datamodules.core.schema import primitive


class Hyperparameters(AttributeDict):
    """The fields as plain values. Setting one here sets the field; a copy is an ordinary `AttributeDict`."""

    def __init__(self, module: Any) -> None:
        super().__init__(primitive(module.settings()))
        vars(self)["_module"] = module

    def __getitem__(self, name: str) -> Any:
        """A view that is kept follows later changes to the fields."""
        return primitive(self._module.settings()[name])

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)
        super().__setitem__(name, primitive(value))

    def update(self, *others: Any, **values: Any) -> None:
        for name, value in dict(*others, **values).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)
