"""The formats with block scales, in which each run of elements along K shares one factor."""

from __future__ import annotations

from enum import Enum

import numpy as np

from tilewright.semantic.ir.dtypes import F8E4M3, U8, DType

FP4_NUMBERS = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""The number that each e2m1 code stands for."""
_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


class Scaling(Enum):
    """A format with block scales. fp4 operands are `u8`, two to a byte along K, and `u8` scales are 2**(x - 127)."""

    MXFP8 = "mxf8f6f4.block_scale.scale_vec::1X", 32, U8
    MXFP4 = "mxf4.block_scale.scale_vec::2X", 16, U8
    NVFP4 = "mxf4nvf4.block_scale.scale_vec::4X", 8, F8E4M3

    def __init__(self, spelling: str, block_bytes: int, scale_dtype: DType) -> None:
        self.spelling, self.block_bytes, self.scale_dtype = spelling, block_bytes, scale_dtype

    @staticmethod
    def of_operand(operand: DType, scale: DType) -> Scaling | None:
        fitting = [Scaling.MXFP8] if operand.is_fp8 else [Scaling.MXFP4, Scaling.NVFP4] * (operand is U8)
        return next((scaling for scaling in fitting if scaling.scale_dtype is scale), None)

    @staticmethod
    def of(a: DType, b: DType, scale: DType) -> Scaling | None:
        """The format of both operands, if they have the same."""
        scaling = Scaling.of_operand(a, scale)
        return scaling if scaling is Scaling.of_operand(b, scale) else None

    @property
    def per_byte(self) -> int:
        """How many numbers each element of an operand holds."""
        return 1 if self is Scaling.MXFP8 else 2

    @property
    def block(self) -> int:
        """How many numbers share a scale."""
        return self.block_bytes * self.per_byte

    def decode(self, rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The numbers that rows of an operand stand for, in `f64`. An `f8e4m3` scale has no sign."""
        if self is not Scaling.MXFP8:
            rows = np.take(FP4_NUMBERS, np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1))
        factors = np.abs(scales.astype(np.float64)) if self is Scaling.NVFP4 else _E8M0[scales]
        return rows.astype(np.float64) * np.repeat(factors, self.block, axis=1)
