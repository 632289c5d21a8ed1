"""AMD's layouts and LDS banks. Where Triton 3.9 is installed, the layouts are compared with Gluon's, with no GPU."""

from itertools import product

import pytest

import tilewright as tw
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.specs import DotOperand, MfmaLayout, Sliced, WmmaLayout
from tilewright.layouts.spelling import spell_registers
from tilewright.targets import TARGETS, amd

WARPS = ((1, 1), (4, 1), (2, 2), (1, 8), (2, 4), (2, 1, 2))
DEPTHS = {(3, 16): (8, 16, 32), (3, 32): (4, 8, 16), (4, 16): (4, 16, 32, 64), (4, 32): (2, 8, 16, 32)}
"""For each version and size, the K of every MFMA with a 32-bit accumulator that the back end emits."""


def accumulators():
    for warps, flipped in product(WARPS, (False, True)):
        for (version, size), depths in DEPTHS.items():
            yield from (MfmaLayout(version, warps, (size, size, depth), flipped) for depth in depths)
        yield from (MfmaLayout(version, warps, (16, 16, 4), flipped, 64) for version in (3, 4))
        yield from (WmmaLayout(version, warps, flipped) for version in (1, 2))


def in_gluon(spec, gl):
    if isinstance(spec, DotOperand):
        return gl.DotOperandLayout(spec.index, in_gluon(spec.parent, gl), spec.k_width)
    if isinstance(spec, Sliced):
        return gl.SliceLayout(spec.dim, in_gluon(spec.parent, gl))
    if isinstance(spec, MfmaLayout):
        fields = list(spec.instr_shape), spec.transposed, list(spec.warps), spec.element_bits
        return gl.amd.AMDMFMALayout(spec.version, *fields)
    steps = [(axis, 1 << i) for axis in spec.warp_order for i in range(spec.warps[axis].bit_length() - 1)]
    bases = [[step * (axis == each) for each in range(spec.rank)] for axis, step in steps]
    return gl.amd.AMDWMMALayout(spec.version, spec.transposed, bases, rank=spec.rank)


def test_the_layouts_are_gluons():
    pytest.importorskip("triton")
    from triton._C.libtriton import amd as dialects
    from triton._C.libtriton import gluon_ir, ir
    from triton.experimental.gluon import language as gl

    context = ir.context()
    ir.load_dialects(context)
    dialects.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context, "gfx942")
    for parent in accumulators():
        widths = (1, 2, 4, 8, 16) if isinstance(parent, MfmaLayout) else (8, 16)  # Gluon refuses others for WMMA.
        operands = [DotOperand(parent, index, width) for index in (0, 1) for width in widths]
        for spec, sides in product((parent, Sliced(parent, 1), *operands), ((32, 32), (64, 256), (128, 64))):
            shape = (4, *sides)[-spec.rank :]
            found = builder.to_linear_layout(in_gluon(spec, gl)._to_ir(builder), list(shape))
            register, lane, warp = (tuple(map(tuple, x)) for x in (found.reg_bases, found.lane_bases, found.warp_bases))
            assert spec.bind(shape) == RegisterLayout(shape, tuple(filter(any, register)), lane, warp), (spec, shape)


@pytest.mark.parametrize("chip", amd.CHIPS, ids=lambda chip: chip.name)
def test_a_constructor_gives_each_layout_that_inference_offers(chip):
    cores = chip.matrix_cores
    for sizes, warps in product([(1, 4), (2, 4), *[(8, 8)] * (cores.kind == "mfma")], (1, 4, 8)):
        for layouts in cores.layouts([None] * 4, (128, 256), 64, sizes, warps, is_reduced=True):
            assert all(f"{cores.kind}_layout({cores.version}" in spell_registers(x, cores) for x in layouts)


def test_a_lane_holds_what_the_isa_guides_say():
    def rows_and_column(text, lane):
        bound = tw.layout(text).bind([16, 16])
        row, column = bound.origin(lane)
        return [row + at[0] for at in bound.held], column

    assert rows_and_column("mfma_layout(3, [1, 1], [16, 16])", 37) == ([8, 9, 10, 11], 5)
    assert rows_and_column("mfma_layout(3, [1, 1], [16, 16], element_bits=64)", 37) == ([2, 6, 10, 14], 5)
    assert rows_and_column("wmma_layout(1, [1, 1])", 21) == (list(range(1, 16, 2)), 5)
    assert rows_and_column("wmma_layout(2, [1, 1])", 21) == (list(range(8, 16)), 5)


@pytest.mark.parametrize(
    ("target", "lanes", "conflicts"),
    [("gfx942", "0-3, 20-23", 7), ("gfx950", "0-3, 12-15, 20-27", 7), ("gfx1201", "0-7", 7), ("sm_90a", "0-7", 7)],
)
def test_a_wide_read_serves_the_lanes_of_its_chip(target, lanes, conflicts):
    down, plain = (
        f"blocked([1, 4], [{TARGETS[target].lanes}, 1], [1, 1], [0, 1])",
        tw.layout("swizzled(1, 1, 1, [1, 0])"),
    )
    assert f"what lanes {lanes} ask" in plain.draw([64, 32], access=down, target=target).text()
    assert tw.bank_conflicts(down, plain, [64, 32], 32, target=target) == conflicts


def test_a_layout_for_the_other_width_is_refused_in_a_kernel():
    source = "const L = mfma_layout(3, [2, 2], [16, 16])\nkernel k(x: &mut f32[32, 32]):\n    store(x, load(x) @ L)"
    assert "mfma" not in tw.compile(source, target="gfx942").k.build().llvm
    with pytest.raises(tw.CompileError, match="has 64 lanes; a warp has 32"):
        tw.compile(source, target="gfx1100").k.build()
