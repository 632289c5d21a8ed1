"""What differs between the chips."""

from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Chip:
    generation: int
    lanes: int
    lds_bytes: int
    cache_bits: int
    """Those that a buffer instruction may set."""
    products: frozenset


def _mfmas(total, depth, *suffixes):
    """The 32x32 form has half the depth."""
    return {f"mfma.{total}.{n}x{n}x{depth * 16 // n}{suffix}" for n in (16, 32) for suffix in suffixes}


_FP8_PAIRS = [f".{a}.{b}" for a, b in product(("fp8", "bf8"), repeat=2)]
_CDNA = {
    "mfma.f64.16x16x4f64",
    *_mfmas("f32", 4, "f32"),
    *_mfmas("f32", 16, "f16", "bf16.1k"),
    *_mfmas("i32", 32, ".i8"),
}
_CDNA_3 = _CDNA | _mfmas("f32", 8, ".xf32")
"""Its fp8 instructions are left out. They read FNUZ, so they would be wrong for any dtype of the language."""
_CDNA_4 = _CDNA | _mfmas("f32", 32, ".f16", ".bf16", *_FP8_PAIRS) | _mfmas("i32", 64, ".i8")
_RDNA_3 = {"wmma.f32.16x16x16.f16", "wmma.f32.16x16x16.bf16", "wmma.i32.16x16x16.iu8"}
_RDNA_4 = _RDNA_3 | {f"wmma.f32.16x16x16{pair}" for pair in _FP8_PAIRS}

CHIPS = {
    "gfx942": Chip(9, 64, 64 << 10, 0b10011, frozenset(_CDNA_3)),
    "gfx950": Chip(9, 64, 160 << 10, 0b10011, frozenset(_CDNA_4)),
    "gfx1100": Chip(11, 32, 64 << 10, 0b00111, frozenset(_RDNA_3)),
    "gfx1201": Chip(12, 32, 64 << 10, 0b11111, frozenset(_RDNA_4)),
}


def chip_of(threads):
    return threads.block.cluster.launch.kernel.chip
