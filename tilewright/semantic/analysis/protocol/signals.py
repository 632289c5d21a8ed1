"""Finds the waits on barriers that no arrival anywhere in the kernel can reach."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.semantic.ir import numerics, ops, traits
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.views import View

_MOST_VALUES = 64
Candidates = dict[Value, frozenset[int]]
"""For some integer scalars, a set that holds every value that it can take."""


def fold(op: ops.Elementwise, numbers: Sequence[int]) -> int:
    return _folded(op.formula, op.dtype, tuple(numbers), tuple(value.dtype for value in op.inputs))


@lru_cache(maxsize=4096)
def _folded(formula: Formula, dtype: DType, numbers: tuple[int, ...], dtypes: tuple[DType, ...]) -> int:
    """Cached, because the stages and parities of a ring buffer repeat."""
    return int(numerics.evaluate(formula, list(map(numerics.from_number, numbers, dtypes)), dtype))


def is_integer_scalar(value: Value) -> bool:
    return value.is_scalar and not value.dtype.is_float


def row_name(row: Value) -> str:
    return row.name or "mbarriers"


def unsignalled_waits(program: Program) -> list[Diagnostic]:
    everything, candidates = list(program.body.walk()), _candidates(program)

    def indices(view: View) -> frozenset[int]:
        row = frozenset(range(view.memory.shape[0]))
        return candidates.get(view.indices[0].origin, row) & row

    signalled: dict[Value, set[int]] = {}
    for op in everything:
        if isinstance(op, traits.Arrives):
            signalled.setdefault(op.barrier.memory, set()).update(indices(op.barrier))
    errors: dict[Value, Diagnostic] = {}
    for op in everything:
        if isinstance(op, ops.Wait) and not all(parity & 1 for parity in candidates.get(op.parity, [0])):
            row, awaited = op.barrier.memory, indices(op.barrier)
            if awaited and not awaited & signalled.get(row, set()) and row not in errors:
                copies = [x for x in everything if isinstance(x, ops.TmaLoad) and x.barrier.memory is row]
                errors[row] = _never_signalled(op, awaited, [x for x in copies if indices(x.barrier) & awaited])
    return list(errors.values())


def _never_signalled(wait: ops.Wait, awaited: frozenset[int], copies: list[ops.TmaLoad]) -> Diagnostic:
    row = wait.barrier.memory
    assert row.producer is not None
    name = row_name(row) + (f"[{min(awaited)}]" if len(awaited) == 1 else "")
    related = [Label(row.producer.span, "made here")]
    related += [Label(copy.span, "this counts bytes on it, but does not arrive") for copy in copies[:2]]
    advice = "`expect` the bytes of its copies, which also arrives" if copies else "`arrive` on it in another role"
    primary = Label(wait.span, "this would wait for ever")
    return Diagnostic(Code.NEVER_SIGNALLED, f"nothing arrives on `{name}`", primary, tuple(related), advice)


def _candidates(program: Program) -> Candidates:
    found: Candidates = {}
    for op in program.body.walk():
        if isinstance(op, ops.Constant) and is_integer_scalar(op.result):
            found[op.result] = frozenset([int(op.value)])
        elif isinstance(op, ops.Loop) and op.stop:
            start, stop, step = (constant_of(value) for value in (op.start, op.stop, op.step))
            if start is not None and stop is not None and step and abs(stop - start) <= _MOST_VALUES * abs(step):
                found[op.counter] = frozenset(range(int(start), int(stop), int(step)))
        elif isinstance(op, ops.Elementwise) and is_integer_scalar(op.result):
            inputs = [found[value] for value in op.inputs if value in found]
            if len(inputs) == len(op.inputs) and prod(map(len, inputs)) <= _MOST_VALUES:
                found[op.result] = frozenset(fold(op, numbers) for numbers in product(*inputs))
            elif op.formula is Formula.MOD and 0 < (divisor := constant_of(op.inputs[1]) or 0) <= _MOST_VALUES:
                found[op.result] = frozenset(range(int(divisor)))
    return found
