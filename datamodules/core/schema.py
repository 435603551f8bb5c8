"""Declaring a DataModule's fields: each once, with its type, range, default and description."""

import dataclasses
import inspect
from abc import ABCMeta
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic.dataclasses
from omegaconf import OmegaConf
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from datamodules.core.field_errors import FieldError
from datamodules.core.storage.urls import StorageOptions, is_url, located, without_secrets
from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean

T = TypeVar("T")
_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True, defer_build=True)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _below(bits: int) -> AfterValidator:
    """A limit that only a slip reaches. As a validator, it stays out of the tables of fields."""

    def check(value: int) -> int:
        if value >> bits:
            raise ValueError(f"Input should be less than 2**{bits}")
        return value

    return AfterValidator(check)


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag), _below(64)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_flag), _below(48)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Paths = str | Path | Annotated[list[str | Path], Field(min_length=1)]


class _Inferred:
    """A field that, while it is None, reads as what `infer_<name>` finds in the data."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return None
        value = module.__dict__[self._name]
        return getattr(module, f"infer_{self._name}")() if value is None else value

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[self._name] = value


def _inherit_nearest(cls: type) -> None:
    """Take each field from the nearest base that declares it. A dataclass asks its first, which may only inherit."""
    annotations = inspect.get_annotations(cls)
    bases: list[Any] = [base for base in cls.__mro__[1:] if "__pydantic_fields__" in vars(base)]
    declared = {name: base for base in reversed(bases) for name in inspect.get_annotations(base)}
    for name, nearest in declared.items():
        first = next((base for base in bases if name in base.__pydantic_fields__), nearest)
        if name not in annotations and not issubclass(first, nearest):
            annotations[name] = inspect.get_annotations(nearest)[name]
            setattr(cls, name, nearest.__dataclass_fields__[name].default)
    cls.__annotations__ = annotations


def _annotate_required(cls: type) -> None:
    """Move a `Field` without a default into its annotation. Otherwise `LightningCLI` sees no fields at all."""
    annotations = inspect.get_annotations(cls)
    for name, annotation in annotations.items():
        if isinstance(field := vars(cls).get(name), FieldInfo) and field.is_required():
            annotations[name] = Annotated[annotation, field]
            setattr(cls, name, dataclasses.field())
    cls.__annotations__ = annotations


def _signature(cls: Any) -> inspect.Signature:
    """What a notebook completes. Pydantic writes one only once it has built the validator, which is put off."""
    parameters = []
    for name, field in cls.__pydantic_fields__.items():
        default = inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    return inspect.Signature(parameters)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(Field,))
def datamodule(cls: type[T]) -> type[T]:
    """Decorate every DataModule class that adds or changes fields."""
    _inherit_nearest(cls)
    _annotate_required(cls)
    made: Any = pydantic.dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False, config=_CONFIG)
    made.__signature__ = _signature(made)
    for field in dataclasses.fields(made):
        if hasattr(made, f"infer_{field.name}"):
            setattr(made, field.name, _Inferred(field.name))
    return cls


@contextmanager
def _plain_errors(given: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise FieldError.of(error, given) from None


class PlainErrors(ABCMeta):
    """Makes a constructor raise `FieldError`. Pydantic replaces `__init__` at first use, so that cannot be wrapped."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        try:
            with _plain_errors(given):
                return super().__call__(*args, **given)
        except FieldError as error:
            if any(fault["loc"][:1] == (0,) for fault in error.faults):
                raise ConfigError(f"{cls.__name__} takes its fields by name, as in data_dir=DIR.") from None
            raise


def rebuilt(module: T, fields: dict[str, Any]) -> T:
    """A validated copy of `module` with these fields. A subclass may have an `__init__` and attributes of its own."""
    kind: Any = type(module)
    copy: T = kind.__new__(kind)
    with _plain_errors(fields):
        next(base for base in kind.__mro__ if "__dataclass_fields__" in vars(base)).__init__(copy, **fields)
    for name, value in vars(module).items():
        if not isinstance(getattr(kind, name, None), cached_property):
            vars(copy).setdefault(name, value)
    return copy


@cache
def _validator(cls: Any, name: str) -> TypeAdapter[Any]:
    field = cls.__pydantic_fields__[name]
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return TypeAdapter(dict[str, kind], config=_CONFIG)


def checked_value(cls: Any, name: str, value: Any) -> Any:
    """`value` as the field `name` holds it. Checks that span several fields wait, so those can be set one by one."""
    given = checked_arguments(cls, {name: value})
    with _plain_errors(given):
        return _validator(cls, name).validate_python(given)[name]


def checked_arguments(cls: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Refuse unknown keys with a suggestion, and turn OmegaConf's containers into plain ones."""
    names = [field.name for field in dataclasses.fields(cls)]
    for name in given:
        if name not in names:
            raise ConfigError(f"{cls.__name__} has no field '{name}'.{did_you_mean(name, names)}")
    return {
        name: without_url_secrets(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
        for name, value in given.items()
    }


def without_url_secrets(value: Any) -> Any:
    """`value`, without the passwords and signatures in its URLs. The storage keeps those for its requests."""
    if isinstance(value, list) and value and isinstance(value[0], str | Path):
        return list(map(without_url_secrets, value))
    if isinstance(value, Path) and is_url(str(value)):
        return str(located(value))
    return without_secrets(value) if isinstance(value, str) and not any(map(str.isspace, value)) else value


def primitive(value: Any) -> Any:
    """`value` as lists, dicts, strings and numbers. What has no such form, such as a callable, becomes None."""
    if isinstance(value, StorageOptions):
        return None
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value) and not callable(value):
        value = vars(value)
    if isinstance(value, dict):
        return {primitive(name): primitive(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [primitive(item) for item in value]
    if isinstance(value, Path):
        return str(located(value))
    if isinstance(value, str):
        return str(without_url_secrets(value))
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), None)
