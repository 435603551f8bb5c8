"""A plan's effects on the CPU, in place."""

from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.jit import inlined, kernel
from datamodules.imaging.augment.plan import (
    AutoContrast,
    Blur,
    ColorMatrix,
    Contrast,
    Effect,
    Equalize,
    Erase,
    Levels,
    Sharpen,
    Warp,
    grey_weights,
)
from datamodules.imaging.render.cpu import deep_tone, filters, tone
from datamodules.imaging.render.cpu.simd import (
    PIXELS,
    Pointer,
    add_scaled,
    affine,
    copy,
    load_rgb,
    pointer,
    splat,
    store,
    store_rgb,
)
from datamodules.imaging.source import white

Pixels = NDArray[Any]
_BLOCK = 3 * PIXELS


@singledispatch
def apply(effect: Effect, rows: slice, pixels: Pixels) -> None:
    """Apply the effect's `rows` to `pixels`, shaped (rows, H, W, C). Inactive rows cost nothing."""
    raise NotImplementedError(f"The torch backend cannot render {type(effect).__name__}.")


@apply.register
def _(effect: ColorMatrix, rows: slice, pixels: Pixels) -> None:
    _recolor(effect.active[rows], effect.scaled(pixels.shape[3], white(pixels.dtype))[rows], pixels)


@apply.register
def _(effect: Blur, rows: slice, pixels: Pixels) -> None:
    filters.blur(effect.active[rows], effect.sigma[rows], effect.window[rows], pixels)


@apply.register
def _(effect: Sharpen, rows: slice, pixels: Pixels) -> None:
    filters.sharpen(effect.active[rows], effect.sigma[rows], effect.window[rows], effect.amount[rows], pixels)


@apply.register
def _(effect: Warp, rows: slice, pixels: Pixels) -> None:
    filters.warp(effect.active[rows], effect.matrix[rows], effect.nearest, effect.fill, pixels)


@apply.register
def _(effect: Erase, rows: slice, pixels: Pixels) -> None:
    fill = effect.stored_fill(pixels.shape[3], white(pixels.dtype)).astype(pixels.dtype)
    filters.erase(effect.active[rows], effect.corner[rows], effect.extent[rows], fill, pixels)


@apply.register
def _(effect: Levels, rows: slice, pixels: Pixels) -> None:
    settings = effect.active[rows], effect.bits[rows], effect.threshold[rows]
    if pixels.dtype == np.uint8:
        tone.levels(*settings, pixels)
    else:
        deep_tone.levels(*settings, effect.share * white(pixels.dtype), pixels)


@apply.register
def _(effect: Contrast, rows: slice, pixels: Pixels) -> None:
    contrast = tone.contrast if pixels.dtype == np.uint8 else deep_tone.contrast
    contrast(effect.active[rows], effect.factor[rows], grey_weights(pixels.shape[3]), pixels)


@apply.register
def _(effect: AutoContrast | Equalize, rows: slice, pixels: Pixels) -> None:
    settings = effect.active[rows], isinstance(effect, Equalize)
    if pixels.dtype == np.uint8:
        tone.spread(*settings, pixels)
    else:
        deep_tone.spread(*settings, effect.share * white(pixels.dtype), pixels)


@inlined
def _recolor_blocks(values: Pointer, count: int, m: Pointer, rgb: bool) -> None:
    for at in range(0, count, _BLOCK):
        if rgb:
            r, g, b = load_rgb(values, at)
            store_rgb(
                affine(r, m[0], affine(g, m[1], affine(b, m[2], m[3]))),
                affine(r, m[4], affine(g, m[5], affine(b, m[6], m[7]))),
                affine(r, m[8], affine(g, m[9], affine(b, m[10], m[11]))),
                values,
                at,
            )
        else:
            store(add_scaled(splat(m[1], 48), values, at, m[0]), values, at)


@kernel
def _recolor(active: NDArray[np.bool_], matrices: NDArray[np.float32], pixels: Pixels) -> None:
    count, rgb = pixels[0].size, pixels.shape[3] == 3
    whole, spare = count - count % _BLOCK, np.zeros(_BLOCK, pixels.dtype)
    for i in np.flatnonzero(active):
        start, matrix = np.int64(pixels[i].ctypes.data), pointer(matrices[i].ctypes.data, matrices)
        _recolor_blocks(pointer(start, pixels), whole, matrix, rgb)
        tail, size = start + whole * pixels.itemsize, (count - whole) * pixels.itemsize
        copy(tail, spare.ctypes.data, size)
        _recolor_blocks(pointer(spare.ctypes.data, spare), _BLOCK, matrix, rgb)
        copy(spare.ctypes.data, tail, size)
