"""C functions that kernels can call."""

import ctypes
from typing import Any

from llvmlite import binding
from numba import types

LIBC = ctypes.CDLL(None)


def external(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """A C function that kernels call by name, which unlike an address lets Numba cache them.

    If the library lacks it, the caller must see to it that it is never called.
    """
    function = getattr(library, name, LIBC.abort)
    binding.add_symbol(f"datamodules_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(f"datamodules_{name}", result(*arguments))


open_file = external(LIBC, "open", types.int32, types.uintp, types.int32)
close_file = external(LIBC, "close", types.int32, types.int32)
pread = external(LIBC, "pread", types.intp, types.int32, types.uintp, types.intp, types.int64)
pwrite = external(LIBC, "pwrite", types.intp, types.int32, types.uintp, types.intp, types.int64)
lseek = external(LIBC, "lseek", types.int64, types.int32, types.int64, types.int32)
fadvise = external(LIBC, "posix_fadvise", types.int32, types.int32, types.int64, types.int64, types.int32)
madvise = external(LIBC, "madvise", types.int32, types.uintp, types.uintp, types.int32)
syscall = external(LIBC, "syscall", types.int64, *[types.int64] * 6)
memcpy = external(LIBC, "memcpy", types.uintp, types.uintp, types.uintp, types.uintp)
