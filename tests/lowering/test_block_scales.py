"""A `dot` with block scales becomes a plain one, whose operands are widened in vectors and scaled in pairs."""

from functools import partial

import pytest
from backends import emulated, native
from cases import block_scales, example
from cases.block_scales import matmul_source
from lowering.compiling import build, ops_of
from lowering.test_quantized import count, main_loop, opcodes
from refusals import refusal

import tilewright as tw
from tilewright.lowering.canonical.block_scales import unpack_scaled_dots
from tilewright.lowering.remarks import Rewrite
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BF16, F16
from tilewright.semantic.ir.verifier import verify

RUNS = {"cpu": native, **{name: partial(emulated, target=name) for name in ("sm_80", "sm_100a", "sm_120")}}


@pytest.mark.only_if(holds=lambda case, run: not refusal(case.name, run))
@pytest.mark.parametrize("case", block_scales.CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("run", RUNS)
def test_every_case_runs_where_the_suite_only_samples(case, run):
    case.check(RUNS[run])


def test_packed_weights_change_sides_and_stay_in_registers():
    built = tw.compile(example("matmul_mxfp4"), target="sm_90a").matmul_mxfp4.build()
    assert {Rewrite.UNPACKED_SCALES, Rewrite.SWAPPED_OPERANDS} <= {x.applied for x in built.lowered.remarks}
    (mma,) = ops_of(ops.Wgmma, loop := main_loop(built))
    assert len(mma.views) == 1 and not ops_of((ops.Store, ops.ConvertLayout, ops.RoleBarrier), loop)
    assert not count(opcodes(built), r"mul\..*bf16|(ld|st)\..*8")


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4", "nvfp4"])
def test_of_two_scaled_operands_the_right_one_is_staged_in_vectors(kind):
    built = build(matmul_source(kind, kind, (128, 128, 128), warps=8))
    assert len(ops_of(ops.Store, loop := main_loop(built))) == 1 and not ops_of(ops.ConvertLayout, loop)
    assert not count(opcodes(built), r"ld\.shared.*8|st\.shared.*16") and built.binary.warnings == ()


def written(left, right):
    return build(matmul_source(left, right)).instance.program.clone()


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [("nvfp4", "nvfp4", F16), ("f8e4m3", "nvfp4", F16), ("bf16", "nvfp4", BF16), ("nvfp4", "mxfp8", BF16)],
)
def test_operands_are_f16_where_all_their_values_fit(left, right, dtype):
    assert unpack_scaled_dots(program := written(left, right), lambda dot: False, [])
    verify(program)
    (dot,) = ops_of(ops.Dot, program.body)
    assert dot.a.dtype is dot.b.dtype is dtype and not dot.is_scaled


def test_a_native_dot_keeps_its_scales():
    assert not unpack_scaled_dots(program := written("mxfp4", "mxfp4"), lambda dot: True, remarks := [])
    (dot,) = ops_of(ops.Dot, program.body)
    assert dot.is_scaled and not remarks
