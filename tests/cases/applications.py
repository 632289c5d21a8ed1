"""Rotary embedding, a convolution and an int4 matmul against float64 references, in small and ragged shapes."""

import numpy as np

from cases import Case, example
from cases.examples import BF16, NAMES, ROUNDING, normal, wide


def rotary(shape, dtype, interleaved=False):
    _, tokens, _, dim = shape
    angles = np.arange(tokens)[:, None] * 100.0 ** -np.linspace(0, 1, dim // 2)
    tables = {"cosines": np.cos(angles).astype(np.float32), "sines": np.sin(angles).astype(np.float32)}
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., : dim // 2], np.s_[..., dim // 2 :])
    )

    def reference(x, cosines, sines):
        turned = (wide(x[first]) + 1j * wide(x[second])) * (wide(cosines) + 1j * wide(sines))[:, None]
        y = np.empty(shape)
        y[first], y[second] = turned.real, turned.imag
        return y

    return Case(
        f"rotary-{NAMES[dtype]}-{'x'.join(map(str, shape))}{'-interleaved' * interleaved}",
        example("rotary"),
        lambda rng: {"x": normal(rng, shape, dtype), **tables},
        reference,
        statics={"INTERLEAVED": interleaved},
        rtol=ROUNDING[dtype],
        atol=1e-6,
    )


def conv2d(shape, filter_shape, dtype, stride, pad, **tiles):
    def reference(x, filters):
        padded = np.pad(wide(x), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[1:3], axis=(1, 2))
        return np.einsum("bpqcrs,frsc->bpqf", windows[:, ::stride, ::stride], wide(filters))

    return Case(
        f"conv2d-{NAMES[dtype]}-{'x'.join(map(str, shape))}-stride{stride}-pad{pad}",
        example("conv2d"),
        lambda rng: {"x": normal(rng, shape, dtype), "filters": normal(rng, (*filter_shape, shape[3]), dtype)},
        reference,
        statics={"STRIDE": stride, "PAD": pad, **tiles},
        rtol=ROUNDING[dtype],
        atol=1e-4,
    )


def matmul_int4(m, n, k, dtype, group=128):
    def inputs(rng):
        # Scales of four bits, so that a scaled weight is exact in bf16.
        scales = rng.integers(1, 16, (n, -(-k // group))) / 64
        return {
            "a": normal(rng, (m, k), dtype),
            "w": rng.integers(0, 256, (n, k // 2), np.uint8),
            "scales": scales.astype(dtype),
        }

    def reference(a, w, scales):
        nibbles = np.stack([w & 15, w >> 4], axis=-1).reshape(n, k)
        return wide(a) @ ((wide(nibbles ^ 8) - 8) * wide(scales).repeat(group, axis=1)[:, :k]).T

    return Case(
        f"matmul_int4-{NAMES[dtype]}-{m}x{n}x{k}-group{group}",
        example("matmul_int4"),
        inputs,
        reference,
        statics={"GROUP": group},
        rtol=ROUNDING[dtype],
        atol=1e-4,
    )


CASES = [
    rotary((2, 3, 16, 128), BF16),
    rotary((1, 3, 19, 22), np.float32),
    rotary((2, 2, 5, 80), np.float16, interleaved=True),
    conv2d((2, 9, 8, 64), (16, 3, 3), BF16, stride=1, pad=1),
    conv2d((1, 11, 7, 72), (136, 3, 2), np.float16, stride=2, pad=2),
    conv2d((2, 6, 9, 3), (5, 1, 3), np.float16, stride=3, pad=0, BN=16, BK=16),
    matmul_int4(16, 128, 512, BF16),
    matmul_int4(19, 70, 150, np.float16, group=64),
]
