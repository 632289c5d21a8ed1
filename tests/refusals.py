"""Which kernels each target refuses. The tests assert these, so both a new refusal and a lifted one fail.

A pattern matches the name of a case in `cases/`, or of a file in `examples/`.
"""

from fnmatch import fnmatchcase

import pytest

import tilewright as tw
from tilewright.lang.codes import Code

_WGMMA = ("wgmma-*", "matmul_hopper*", "matmul_cluster*", "matmul_pingpong*", "matmul_ring*")
_TCGEN05 = ("matmul_blackwell*",)
_TMA_OR_CLUSTERS = ("tma[-_]*", "ring_*", "add_three_*", "std-ring-fill-*", "wait-and-*", "peer_*", "multicast")
_SETMAXNREG = ("role-registers-*",)
_FP8_MMA = ("mma-f8*",)
_AMPERE_MMA = ("mma-bf16-*", "mma-f32-*", "mma-f64-*")
_CP_ASYNC = ("matmul_async*", "gather_ring", "std-ring-copy-*", "copy-before-roles-*")
_ROLES = ("language-roles-share-scalars", "moves-in-roles", "std-ring-publish-*")
_PRINT_OR_SYNC = ("talkative", "grid_sync", "scaled-with-a-barrier")
_AFTER_AMPERE = _WGMMA + _TCGEN05 + _TMA_OR_CLUSTERS + _SETMAXNREG + _FP8_MMA
_ON_AMD = _WGMMA + _TCGEN05 + _TMA_OR_CLUSTERS + _SETMAXNREG + _CP_ASYNC + _ROLES + ("tiles-packed",)
_RDNA = {Code.INSTRUCTION: ("mma-f16-f16-32x24x32-*",)}
_CDNA = _RDNA | {Code.LAUNCH: ("sort-*-w32",), Code.LAYOUT: ("tiles-layouts",)}

_REFUSED = {
    "cpu": {Code.TARGET: _WGMMA + _TCGEN05 + _TMA_OR_CLUSTERS + _SETMAXNREG + _CP_ASYNC + _ROLES + _PRINT_OR_SYNC},
    "sm_75": {Code.TARGET: _AFTER_AMPERE + _AMPERE_MMA + _CP_ASYNC + ("std-ring-publish-*",)},
    "sm_80": {Code.TARGET: _AFTER_AMPERE},
    "sm_90a": {Code.TARGET: _TCGEN05},
    "sm_100a": {Code.TARGET: _WGMMA},
    "sm_120": {Code.TARGET: _WGMMA + _TCGEN05},
    "gfx942": _CDNA | {Code.TARGET: _ON_AMD + _FP8_MMA},
    "gfx950": _CDNA | {Code.TARGET: _ON_AMD},
    "gfx1100": _RDNA | {Code.TARGET: (*_ON_AMD, *_FP8_MMA, "mma-f32-*")},
    "gfx1201": _RDNA | {Code.TARGET: (*_ON_AMD, "mma-f32-*")},
}


def refusal(name, target):
    """The code of the error that `target` gives for this kernel, or None if it must compile."""
    for code, patterns in _REFUSED[target].items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return code
    return None


def assert_refused(code, attempt):
    with pytest.raises(tw.CompileError) as caught:
        attempt()
    assert caught.value.diagnostics[0].code is code, caught.value
