"""`grouped_matmul`: each run of rows against a matrix of its own, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import DTYPE
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import (
    Array,
    Result,
    dtype_named,
    viewed,
)
from tilewright.library.common.operations import Autocast, Call, Operation, Results
from tilewright.library.matmuls.cpu import grouped_on_cpu
from tilewright.library.matmuls.dense import FLOATS, check_apart, result_dtype, transposed
from tilewright.library.matmuls.gradients import GROUPED_WEIGHTS_BACKWARD
from tilewright.library.matmuls.problems import problem_of, takes_bulk_stores
from tilewright.library.matmuls.tiling import MatmulProblem, SmemPlan, Tiling, cycles
from tilewright.semantic.ir.dtypes import I32, I64

_SHAPES = (Tiling(128, 256), Tiling(128, 128), Tiling(64, 256, consumers=1), Tiling(64, 128, consumers=1))


def grouped_matmul(a: Array, b: Array, offsets: Array, *, out_dtype: object = None, out: Array | None = None) -> Array:
    """Rows `offsets[g]` to `offsets[g + 1]` of the result are those rows of `a` times `b[g]`.

    `offsets` must not decrease, and is read only on the device. Rows that are in no group come out as zeros.
    """
    return _GROUPED.apply((a, b, offsets, out), (out_dtype,))[0]


class _Grouped(Operation):
    array_names, optional, differentiable = ("a", "b", "offsets", "out"), ("out",), ("a", "b")
    options = {"out_dtype": DTYPE}
    autocast = Autocast("aten::matmul", ("a", "b"), "lower")

    def results(self, call: Call) -> list[Result]:
        a, b = call.a, call.b
        a.expect(FLOATS)
        b.expect((a.dtype,))
        if len(a.shape) != 2 or len(b.shape) != 3 or a.shape[1] != b.shape[1]:
            raise LaunchError(f"`a` and `b` must be [M, K] and [G, K, N], and are {show(a.shape)} and {show(b.shape)}")
        call.offsets.expect((I32, I64), (b.shape[0] + 1,))
        return [(result_dtype(call, a.dtype, FLOATS), (a.shape[0], b.shape[2]))]

    def plan(self, plan: Plan, call: Call) -> None:
        check_apart(call.out, call.a, call.b, call.offsets)
        left, c = (viewed(x, (1, *x.shape), (0, *x.strides)) for x in (call.a.info, call.result))
        stack = transposed(call.b.info)
        problem = problem_of(left, stack, c, plan.machine)
        if plan.machine.is_cpu:
            kernel, statics = grouped_on_cpu(left, stack)
        # A group starts at any row, and TMA can start anywhere only along a strided axis.
        elif problem and problem.a_k_major and takes_bulk_stores(c):
            kernel, statics = "matmuls.grouped.specialized", _statics(problem, stack.shape[0])
        else:
            kernel, statics = "matmuls.grouped.plain", {}
        plan.launch(kernel, statics, a=left, b=stack, offsets=call.offsets.info, c=c)

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        return ["b", "offsets", *["a"] * ("b" in wanted)]

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        grad, found = xp.cast(grads[0], dtype_named("b", call.b.dtype)), {}
        if "a" in wanted:
            found["a"] = grouped_matmul(grad, call.b.mT, call.offsets)
        if "b" in wanted and xp.is_column_major(call.b):
            found["b"] = GROUPED_WEIGHTS_BACKWARD.apply((grad, call.a, call.offsets), ())[0].mT
        elif "b" in wanted:
            found["b"] = GROUPED_WEIGHTS_BACKWARD.apply((call.a, grad, call.offsets), ())[0]
        return found


_GROUPED = _Grouped("grouped_matmul")


def _statics(problem: MatmulProblem, groups: int) -> dict[str, int]:
    """The host does not know the groups' sizes, so it plans for equal ones."""
    even = replace(problem, m=-(-problem.m // groups), batch=groups)
    tiling = min(_SHAPES, key=lambda shape: cycles(even, shape))
    smem = SmemPlan.of(tiling, problem.result_bytes, problem.shared_bytes)
    shape = {"BM": tiling.rows, "BN": tiling.cols, "CONSUMERS": tiling.consumers}
    return shape | {"STAGES": smem.stages, "CHUNK": smem.chunk, "BUFFERS": smem.buffers}
