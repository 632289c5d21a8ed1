"""Rounding, and the float operations that NumPy lacks or defines otherwise."""

import math
from fractions import Fraction

import numpy as np

from emulator.values import bits_of


def directed(x, dtype, mode):
    """To a float, rounding down (`rm`), up (`rp`) or towards zero (`rz`)."""
    near, exact = x.astype(dtype), x.astype(np.longdouble)
    wide, infinity = near.astype(np.float64), np.full_like(near, np.inf)
    down = np.where(wide > exact, np.nextafter(near, -infinity), near)
    up = np.where(wide < exact, np.nextafter(near, infinity), near)
    return {"rm": down, "rp": up, "rz": np.where(exact < 0, up, down)}[mode]


def rounded(x, dtype):
    """To the nearest, once. NumPy reaches `bf16` through `f32`, so the first step rounds to odd."""
    if dtype.itemsize == 2 and x.itemsize > 2 and x.dtype != np.float32:
        down, up = directed(x, np.float32, "rm"), directed(x, np.float32, "rp")
        x = np.where(bits_of(down) & 1, down, up)
    return (x.astype(np.float32) if x.itemsize <= 2 else x).astype(dtype)


def fma(a, b, c, mode=None):
    if a.itemsize == 8:
        return np.array([_fma_of_doubles(*row) for row in zip(a.tolist(), b.tolist(), c.tolist())])
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    to_odd = np.isfinite(total) & (error != 0) & (bits_of(total) & 1 == 0)
    total = np.where(to_odd, np.nextafter(total, error * np.inf), total)
    return directed(total, a.dtype, mode) if mode else rounded(total, a.dtype)


def _fma_of_doubles(a, b, c):
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def extreme(a, b, greatest):
    """NaN wins, and -0 is below +0."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    above = (x > y) | ((x == y) & np.signbit(y))
    return np.where(np.isnan(x) | ((above == greatest) & ~np.isnan(y)), a, b)


def saturated(x, dtype):
    """To an integer type, towards zero. NaN gives 0."""
    x, limits = np.trunc(x.astype(np.float64)), np.iinfo(dtype)
    above, below = x >= float(limits.max + 1), x < float(limits.min)
    result = np.where(above | below | np.isnan(x), 0, x).astype(dtype)
    result[above], result[below] = limits.max, limits.min
    return result


def flushed(x):
    """Denormal `f32` values become zeros of the same sign."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def _fp8_values(fraction_bits, bias, top):
    """By code. `top` has the values of the last codes of each sign, which are not numbers."""
    exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
    sizes = ((exponent > 0) + fraction / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    sizes[-len(top) :] = top
    return np.concatenate([sizes, -sizes])


FP8 = {"e4m3": _fp8_values(3, 7, [np.nan]), "e5m2": _fp8_values(2, 15, [np.inf, np.nan, np.nan, np.nan])}


def to_fp8(x, name):
    """The code that `cvt.rn.satfinite` gives."""
    sizes = FP8[name][:128][np.isfinite(FP8[name][:128])]
    middles, size = (sizes[1:] + sizes[:-1]) / 2, np.abs(x.astype(np.float64))
    low, high = np.searchsorted(middles, size, "left"), np.searchsorted(middles, size, "right")
    code = np.where(low & 1, high, low) | np.signbit(x) << 7
    return np.where(np.isnan(x), 0x7F, code).astype(np.uint8)
