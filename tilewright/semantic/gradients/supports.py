"""Where along each axis a gradient turns to zeros, because the store that it came from was dropped there."""

from __future__ import annotations

from tilewright.semantic.gradients.polynomials import Poly, polynomial
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of

_Limits = dict[int, Poly]


def support(value: Value, known: dict[Value, _Limits] | None = None) -> _Limits:
    """By axis, the position from which on the tile is zero."""
    known = {} if known is None else known
    if value not in known:
        known[value] = _limits(value, known)
    return known[value]


def _limits(value: Value, known: dict[Value, _Limits]) -> _Limits:
    match op := value.producer:
        case ops.Load() if constant_of(op.other) == 0:
            pairs = zip(op.view.indices, op.view.extents)
            return {x.axis: polynomial(end) - polynomial(x.origin) for x, end in pairs if x.axis is not None}
        case ops.Elementwise(formula=Formula.MUL | Formula.DIV_BROADCAST | Formula.NEG | Formula.CAST):
            return support(op.inputs[0], known)  # Derivatives put the gradient first.
        case ops.Elementwise(formula=Formula.ADD | Formula.SUB | Formula.WHERE):
            terms = [support(x, known) for x in op.inputs[-2:] if constant_of(x) != 0]
            return dict(terms[0].items() & terms[-1].items()) if terms else {}
    return {}
