"""Ops that make values, or compute them element by element."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING

from tilewright.layouts.shapes import Shape
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Op, Region, Value, op, types_of
from tilewright.semantic.ir.dtypes import BOOL, I32, I64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, DIRECTED_CASTS, Formula
from tilewright.semantic.ir.layout_rules import Tied
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.slopes import SLOPES
from tilewright.semantic.ir.types import Tile, Type

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra


@op("full", pure=True, rematerializable=True, portable=True)
class Constant(Op):
    """A scalar, or a tile with one value throughout. The dtype holds `value` exactly."""

    value: Number
    type: Tile

    def result_types(self) -> Sequence[Type]:
        return [self.type]

    def verify(self) -> None:
        dtype = self.type.dtype
        assert type(self.value) is (float if dtype.is_float else bool if dtype is BOOL else int)
        assert dtype.is_float or dtype.limits[0] <= self.value <= dtype.limits[1]


@op("arange", pure=True, rematerializable=True, portable=True)
class Arange(Op):
    """0, 1, ... as `i32`."""

    extent: int

    def result_types(self) -> Sequence[Type]:
        return [Tile(I32, (self.extent,))]


class Quantity(Enum):
    PROGRAM_ID = "program_id"
    NUM_PROGRAMS = "num_programs"
    NUM_SMS = "num_sms"
    CLUSTER_RANK = "cluster_rank"
    ROLE_ID = "role_id"


@op("position", pure=True, portable=True)
class Position(Op):
    """This role copy's position in the launch, as an `i64`. `ROLE_ID` is valid only inside a role."""

    quantity: Quantity
    axis: int = 0

    def result_types(self) -> Sequence[Type]:
        return [Tile(I64)]


@op("elementwise", pure=True, rematerializable=True, portable=True)
class Elementwise(Tied, traits.Differentiable):
    """One formula. Each input is a scalar or has the result's shape, and `dtype` is the result's."""

    formula: Formula
    inputs: tuple[Value, ...]
    dtype: DType

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.dtype, _common_shape(self.inputs))]

    def verify(self) -> None:
        dtypes = [value.dtype for value in self.inputs]
        assert len(dtypes) == self.formula.arity
        if self.formula is Formula.WHERE:
            assert dtypes.pop(0) is BOOL
        assert len(set(dtypes)) == 1 and self.formula.takes.allows(dtypes[0])
        assert self.formula in CONVERSIONS or self.dtype is (BOOL if self.formula in COMPARISONS else dtypes[0])
        assert self.formula is not Formula.BITCAST or self.dtype.bits == dtypes[0].bits
        assert self.formula not in DIRECTED_CASTS or self.formula.takes.allows(self.dtype) and self.dtype.is_float

    @property
    def why_no_derivative(self) -> tuple[str, str] | None:
        advice = "put the result in `stop_gradient`, with `through=` if its gradient should go on"
        is_rebuilt = self.formula is Formula.BITCAST and self.dtype.is_float
        return ("a float that is made of another's bits", advice) if is_rebuilt else None

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return SLOPES[self.formula](b, d, b.widened(self.result), *map(b.widened, self.inputs))


@op("inline_ptx", pure=True, portable=True)
class InlinePtx(Tied, traits.Differentiable):
    """PTX applied to each element, or to `pack` of them at a time. It must have no side effects.

    `$0`, `$1`, ... are the registers of the results and then of the inputs. The `pack` elements of one operand fill
    as few registers as hold them, low bits first: one of 16 bits if that is enough, else 32 bits each (64 for a 64-bit
    dtype). A `bool` takes a predicate for each element. `model` is the same function of scalars, for the simulator.
    """

    text: str
    inputs: tuple[Value, ...]
    dtypes: tuple[DType, ...]
    pack: int
    model: Region | None

    def result_types(self) -> Sequence[Type]:
        return [Tile(dtype, _common_shape(self.inputs)) for dtype in self.dtypes]

    def verify(self) -> None:
        if self.model:
            assert types_of(self.model.arguments) == [Tile(value.dtype) for value in self.inputs]
            assert types_of(self.model.results) == [Tile(dtype) for dtype in self.dtypes]

    @property
    def why_no_derivative(self) -> tuple[str, str] | None:
        advice = "give it a `model`, whose derivative is then used, or call it through `custom_gradient`"
        return None if self.model else ("`inline_ptx` with no model", advice)

    def pull_back(self, grads: traits.Gradients, b: Algebra) -> traits.Gradients:
        assert self.model
        return b.pull_through(self.model, self.inputs, grads)


def constant_of(value: Value) -> Number | None:
    return value.producer.value if isinstance(value.producer, Constant) else None


def formula_of(op: Op | None) -> Formula | None:
    return op.formula if isinstance(op, Elementwise) else None


def one_formula(combiner: Region) -> Formula | None:
    """The formula of a combiner that does nothing else."""
    match combiner.ops:
        case [Elementwise(formula=formula, inputs=inputs) as only]:
            return formula if list(inputs) == combiner.arguments and combiner.results == only.results else None
    return None


def _common_shape(inputs: Sequence[Value]) -> Shape:
    shapes = {value.shape for value in inputs} - {()}
    assert len(shapes) <= 1 and all(isinstance(value.type, Tile) for value in inputs), inputs
    return shapes.pop() if shapes else ()
