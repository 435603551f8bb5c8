"""From rendered pixels to normalised, channels-first floats, in one pass over memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.jit import kernel
from datamodules.imaging.render.cpu.simd import LINE, PIXELS, affine, fence, load_rgb, pointer, store, stream

Floats = NDArray[np.float32]


@kernel
def normalize(pixels: NDArray[Any], scale: Floats, shift: Floats, out: Floats, large: bool) -> None:
    """`out[i, c] = pixels[i, ..., c] * scale[c] + shift[c]`. A `large` batch bypasses the processor's cache."""
    count, height, width, channels = pixels.shape
    area = height * width
    done = area - area % PIXELS if channels == 3 else 0
    streams = large and done == area and out.ctypes.data % LINE == 0
    for i in range(count):
        source, target = pointer(pixels[i].ctypes.data, pixels), pointer(out[i].ctypes.data, out)
        for x in range(0, done, PIXELS):
            red, green, blue = load_rgb(source, 3 * x)
            red, green = affine(red, scale[0], shift[0]), affine(green, scale[1], shift[1])
            blue = affine(blue, scale[2], shift[2])
            if streams:
                stream(red, target, x)
                stream(green, target, area + x)
                stream(blue, target, 2 * area + x)
            else:
                store(red, target, x)
                store(green, target, area + x)
                store(blue, target, 2 * area + x)
        for c in range(channels):
            times, plus = scale[c], shift[c]
            for x in range(done, area):
                target[c * area + x] = np.float32(source[x * channels + c]) * times + plus
    fence()
