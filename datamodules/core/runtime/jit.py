"""Numba compilation, with the project's defaults."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

# A child that was forked while another thread compiled would wait for this lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _helper_modules(module: str, found: set[str]) -> set[str]:
    """The other modules whose compiled functions and intrinsics `module` imports, at any remove."""
    for value in vars(sys.modules[module]).values():
        if type(value).__module__.startswith("numba.") and callable(value) and hasattr(value, "__wrapped__"):
            owner = value.__module__
            if owner != module and not owner.startswith("numba") and owner not in found:
                found.add(owner)
                _helper_modules(owner, found)
    return found


def _helpers_stamp(module: str) -> list[str]:
    files = (Path(sys.modules[name].__file__ or "") for name in sorted(_helper_modules(module, set())))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


class _KernelCache(FunctionCache):
    """Compiled code on disk. If the disk is full or a file is damaged, the kernel is compiled again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba notices edits to the function's own file alone, though helpers from other files are compiled into it.
        self._cache_file._source_stamp = self._cache_file._source_stamp, _helpers_stamp(function.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling raises many kinds.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled: Any = numba.njit(error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # No folder is writable.
        compiled._cache = _KernelCache(function)
    return compiled


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a long loop, which runs without the GIL."""
    return _compile(function, nogil=True)


def brief(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop so short that winning the GIL back would cost more than keeping it."""
    return _compile(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper into each of its callers, where constant arguments specialise it."""
    return _compile(function, forceinline=True)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to the element type of the array `like`."""
    result = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, like), emit
