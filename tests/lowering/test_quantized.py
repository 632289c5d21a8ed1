"""Quantized operands take wide loads and packed arithmetic, and reach the MMA from registers."""

import re
from collections import Counter
from functools import partial

import pytest
from backends import emulated, native, plan_of
from cases import pipelined, quantized
from cases.quantized import FP4, INT4, INT8, SCALED_RIGHT, UINT4, linear_source
from lowering.compiling import build, ops_of

from tilewright.semantic.ir import ops

PAIRS = 32
"""The pairs of weights that a thread widens in one iteration."""


def opcodes(built):
    return Counter(re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]+)\s", built.ptx, re.M))


def count(found, pattern):
    return sum(n for opcode, n in found.items() if re.fullmatch(pattern, opcode))


def pairs_in(built):
    """The loop's prologue widens an iteration's weights too."""
    return PAIRS * (2 if built.target == "sm_90a" and built.lowered.program.warps >= 4 else 1)


def main_loop(built):
    loops = ops_of(ops.Loop, built.lowered.program.body)
    return [loop for loop in loops if ops_of((ops.Mma, ops.Wgmma), loop.body)][-1].body


@pytest.mark.parametrize("case", quantized.CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("run", [partial(emulated, target="sm_80"), native], ids=["sm_80", "cpu"])
def test_every_case_runs_where_the_suite_only_samples(case, run):
    case.check(run)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize(
    ("call", "dtype", "each"),
    [(UINT4, "bf16", 3), (UINT4, "f16", 3), (INT4, "bf16", 4), (INT4, "f16", 3), (FP4, "bf16", 2), (INT8, "f16", 3)],
)
def test_weights_are_widened_and_scaled_in_pairs(call, dtype, each, target):
    built = build(linear_source(call, dtype), target=target)
    found = opcodes(built)
    assert count(found, r"(add|sub|mul|fma)\..*f16x2") == each * pairs_in(built)
    assert not count(found, r"(add|sub|mul|fma)\..*f16|cvt\.rn\..*")
    assert pairs_in(built) <= count(found, "prmt.b32") <= pairs_in(built) + 4
    assert not ops_of((ops.Store, ops.ConvertLayout), main_loop(built))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("tiles", [{}, {"BN": 32, "WARPS": 2}], ids=["four warps", "two warps"])
def test_packed_bytes_move_sixteen_at_a_time(target, tiles):
    found = opcodes(built := build(linear_source(UINT4, "bf16"), target=target, **tiles))
    assert found["ld.shared.v4.b32"] == pairs_in(built) // 4
    assert not count(found, r"(ld|st)\..*8|cp\.async\.ca.*")


def test_warps_split_the_rows_of_a_computed_operand_before_they_compute_it_many_times():
    loop = main_loop(build(linear_source(UINT4, "bf16"), target="sm_80", BM=256, BN=128, WARPS=8))
    (unpack,) = ops_of(ops.Unpack, loop)
    assert unpack.result.layout.size <= 4 * PAIRS and not ops_of(ops.ConvertLayout, loop)


def test_an_interleaved_operand_stays_in_registers():
    source = linear_source("interleave(packed & 15, packed >> 4).to(bf16)", "bf16")
    assert not ops_of((ops.Store, ops.ConvertLayout), main_loop(build(source)))


def test_a_computed_right_operand_changes_sides():
    loop = main_loop(build(SCALED_RIGHT))
    (mma,) = ops_of(ops.Wgmma, loop)
    assert len(mma.views) == 1 and not ops_of((ops.Store, ops.ConvertLayout, ops.RoleBarrier), loop)


def test_without_wgmma_a_right_operand_of_bytes_is_read_and_staged_in_vectors():
    found = opcodes(build(SCALED_RIGHT, target="sm_80"))
    assert not count(found, r"(ld|st)\.(shared|global).*\.[ub](8|16)|cvt\.rn\..*")


def test_a_ring_is_laid_out_for_asynchronous_copies_even_if_its_reader_runs_across_them():
    (case,) = (case for case in pipelined.CASES if case.name == "pipelined-fp8")
    assert not count(opcodes(plan_of(case, case.arguments(), "sm_80").build()), r"ld\.global\.u8")
