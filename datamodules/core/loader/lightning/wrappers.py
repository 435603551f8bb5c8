"""What can be told of a user's wrapper by looking at it."""

from collections.abc import Iterator
from io import IOBase

from datamodules.core.loader.lightning.fit_loop import is_ours


def is_one_shot(wrapper: object) -> bool:
    """Whether `iter` leaves it where it is. A class with `__next__` may also start again in `__iter__`."""
    code = getattr(getattr(type(wrapper), "__iter__", None), "__code__", None)
    return isinstance(wrapper, Iterator) and (code is None or not code.co_names)


def holds_iterator(wrapper: object, depth: int = 3) -> bool:
    """Whether it, or a wrapper within it, has an iterator as an attribute, which may outlast an epoch."""
    if is_ours(wrapper) or not depth:
        return False
    values = getattr(wrapper, "__dict__", {}).values()
    iterables = [value for value in values if hasattr(type(value), "__iter__") and not isinstance(value, IOBase)]
    return any(isinstance(value, Iterator) or holds_iterator(value, depth - 1) for value in iterables)
