"""Matrix multiplication: `dot`, and the MMA instructions whose accumulators are in registers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

from tilewright.layouts.instructions.nvidia import fragments
from tilewright.layouts.instructions.nvidia.descriptors import MatrixOperand, plan_matrix_operand
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.layouts.outer_products import operand_of, register_blocked
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import linear_part, powers_below
from tilewright.layouts.shared_access import Window
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Region, Value, op, types_of
from tilewright.semantic.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, F64, I8, I32, U8, DType
from tilewright.semantic.ir.effects import Access, Completion, Effect, Effectful
from tilewright.semantic.ir.layout_rules import Known, Option, RuleContext, Ruled, Tied, UsesShared
from tilewright.semantic.ir.ops.memory import Load
from tilewright.semantic.ir.scaling import Scaling
from tilewright.semantic.ir.types import Type
from tilewright.semantic.ir.views import View
from tilewright.targets.nvidia import MMA, WGMMA

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

ACCUMULATORS: dict[DType, tuple[DType, ...]] = {
    F16: (F32, F16),
    BF16: (F32,),
    F32: (F32,),
    F8E4M3: (F32, F16),
    F8E5M2: (F32, F16),
    I8: (I32,),
    U8: (I32,),
}
"""The tensor cores' accumulator dtypes for each input dtype. They read `f32` as tf32, ignoring its low 13 bits."""
WARP_ACCUMULATORS = {**ACCUMULATORS, F64: (F64,)}
"""Only `mma` multiplies `f64`, with all its bits."""
_COMPUTED_OPERAND_COST = 8
"""What an element of a computed left operand costs, in loaded ones. Every warp that needs it computes it again."""


def fits_tensor_cores(a: DType, b: DType, accumulator: DType, by_warp: bool = False) -> bool:
    mixable = (a.is_fp8 and b.is_fp8) or (a.is_integer and b.is_integer and b in ACCUMULATORS)
    return (a is b or mixable) and accumulator in (WARP_ACCUMULATORS if by_warp else ACCUMULATORS).get(a, ())


@op("dot", pure=True, portable=True)
class Dot(traits.MultipliesInRegisters, traits.Differentiable):
    """`acc + a @ b` over the last two axes, of any extents; leading axes are equal in all three.

    Products are formed in the accumulator's dtype, or in `f32` if that is a narrower float. With `tf32`, `f32` inputs
    may lose their low 13 bits. With `fast`, fp8 inputs may be summed in as few bits as the tensor cores keep. The
    compiler chooses the instructions.

    With block scales the operands are matrices, and stay as they are stored: fp4 is `u8`, with K halved. `a_scale` has
    a row for each row of `a`, and `b_scale` for each column of `b`.
    """

    a: Value
    b: Value
    acc: Value
    tf32: bool = False
    fast: bool = False
    a_scale: Value | None = None
    b_scale: Value | None = None

    def result_types(self) -> Sequence[Type]:
        return [self.acc.type]

    def verify(self) -> None:
        *batch, rows, columns = self.acc.shape
        left, right = (scaling.per_byte if scaling else 1 for scaling in self.scalings)
        depth = self.a.shape[-1] * left
        assert self.a.shape[:-1] == (*batch, rows) and self.b.shape == (*batch, depth // right, columns)
        assert not (self.is_scaled and (batch or self.tf32 or self.fast))
        for scale, scaling, extent in zip((self.a_scale, self.b_scale), self.scalings, (rows, columns)):
            assert not scale or (scaling and scale.shape == (extent, depth / scaling.block))

    @property
    def why_no_derivative(self) -> tuple[str, str] | None:
        advice = "widen and scale the operand yourself, with `unpack_fp4` or `.to`, and use a plain `dot`"
        return ("a `dot` with block scales", advice) if self.is_scaled else None

    @property
    def is_scaled(self) -> bool:
        return bool(self.a_scale or self.b_scale)

    @property
    def scalings(self) -> tuple[Scaling | None, Scaling | None]:
        """The formats of `a` and `b`. An operand with no scales has none."""
        left = Scaling.of_operand(self.a.dtype, self.a_scale.dtype) if self.a_scale else None
        return left, Scaling.of_operand(self.b.dtype, self.b_scale.dtype) if self.b_scale else None

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [*b.product_gradients(d, self.a, self.b, self.tf32), d]


@op("outer_products", pure=True)
class OuterProducts(Ruled):
    """`acc + a @ b` in one dtype, where each thread holds all of K for its own rows and columns.

    It stands for a step of a `dot` while layouts are chosen, and then becomes multiply-adds.
    """

    a: Value
    b: Value
    acc: Value

    def result_types(self) -> Sequence[Type]:
        return [self.acc.type]

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        shape, vector = self.acc.shape, CHUNK_BYTES // self.acc.dtype.bytes
        accumulators = [*filter(None, known[2:]), register_blocked(shape, context.warps, context.target.lanes, vector)]
        options, last = [], len(shape) - 1
        for acc in dict.fromkeys(accumulators):
            a, b = operand_of(acc, self.a.shape, last), operand_of(acc, self.b.shape, last - 1)
            options.append(Option((a, b, acc, acc), acc.size * self.a.shape[-1] // 2 + (a.size + b.size) // 2))
        return options

    def leads(self, port: int) -> bool:
        return port >= 2


class _Instruction(Ruled):
    """Its last two ports are the accumulator and the result, whose layout determines the operands'."""

    is_instruction = True

    def fixes(self, port: int) -> bool:
        return self.explicit

    def leads(self, port: int) -> bool:
        return port >= len(self.ports) - 2


@op("mma", pure=True, portable=True)
class Mma(_Instruction, traits.MultipliesInRegisters, traits.Differentiable):
    """`acc + a @ b` on each warp's tensor cores. Unless `explicit`, the compiler chose it for a `dot`."""

    a: Value
    b: Value
    acc: Value
    explicit: bool = True

    def result_types(self) -> Sequence[Type]:
        return [self.acc.type]

    def verify(self) -> None:
        _verify_mma(self.a, self.b, self.acc, warpgroup=False)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        depth, sizes = self.a.shape[1], (self.a.dtype.bytes, self.acc.dtype.bytes)
        if cores := context.target.matrix_cores:
            layouts = cores.layouts(known, self.acc.shape, depth, sizes, context.warps, context.reduces_products)
        else:
            layouts = self._of_tensor_cores(known, context)
        options, weight = [], 1 if self.explicit or isinstance(self.a.producer, Load) else _COMPUTED_OPERAND_COST
        for a, b, acc in layouts:
            options.append(Option((a, b, acc, acc), acc.size * depth // 16 + (weight * a.size + b.size) // 2))
        return sorted(options, key=lambda option: option.cost)

    def _of_tensor_cores(
        self, known: Known, context: RuleContext
    ) -> Iterator[tuple[RegisterLayout, RegisterLayout, RegisterLayout]]:
        shape, depth = self.acc.shape, self.a.shape[1]
        accumulators = [x for x in known[2:] if x and fragments.is_accumulator(x, warpgroup=False)]
        accumulators += _accumulators_for(known[0], known[1], self.acc, warpgroup=False)
        accumulators += fragments.warp_accumulators(shape, context.warps)
        natural = fragments.natural_k_width(self.a.dtype.bytes)
        given = [max(layout.lane[0]) for layout in known[:2] if layout]
        widths = [natural, *(n for n in given if n in powers_below(linear_part(depth) // 2, natural))]
        for acc in dict.fromkeys(accumulators):
            for width in dict.fromkeys(widths):
                a, b = (fragments.operand_layout(acc, index, depth, width) for index in (0, 1))
                yield a, b, acc

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [*b.product_gradients(d, self.a, self.b, self.a.dtype is F32), d]


@op("wgmma")
class Wgmma(_Instruction, Effectful, UsesShared, traits.MultipliesAsynchronously):
    """Starts `acc + a @ b` on each warpgroup's tensor cores, as one group. The result is pending until waited for."""

    a: Value | View
    b: View
    acc: Value
    explicit: bool = True

    def result_types(self) -> Sequence[Type]:
        return [self.acc.type]

    def verify(self) -> None:
        _verify_mma(self.a, self.b, self.acc, warpgroup=True)
        for view in self.views:
            view.verify()
            assert not view.is_global and not view.is_gather and view.peer is None

    @property
    def views(self) -> list[View]:
        return [operand for operand in (self.a, self.b) if isinstance(operand, View)]

    def effects(self) -> Sequence[Effect]:
        return [Effect(view, Access.READ, Completion.WGMMA, async_proxy=True) for view in self.views]

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        accumulators = [x for x in known[-2:] if x and fragments.is_accumulator(x, warpgroup=True)]
        if isinstance(self.a, Value):
            accumulators += _accumulators_for(known[0], None, self.acc, warpgroup=True)
        accumulators.append(fragments.warpgroup_accumulator(self.acc.shape, context.warps))
        width = fragments.natural_k_width(self.a.dtype.bytes)
        options = [(fragments.operand_layout(acc, 0, self.a.shape[1], width), acc, acc) for acc in accumulators]
        return [Option(layouts[-len(known) :]) for layouts in dict.fromkeys(options)]

    def tiling(self) -> fragments.WarpTiling:
        assert self.result.layout is not None
        return fragments.plan_tiling(self.result.layout, warpgroup=True, integers=self.a.dtype.is_integer)

    def operand_plan(self, index: int, window: Window) -> MatrixOperand:
        extent = self.tiling().width if index else WGMMA.rows
        return plan_matrix_operand(window, 1 - index, extent, may_end_inside=True)

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        plans = [self.operand_plan(index, window) for index, x in enumerate((self.a, self.b)) if x is view]
        return sum(view.tile.bytes // plan.memory.width_bytes for plan in plans)


@op("wgmma_wait")
class WgmmaWait(Tied, Effectful):
    """Waits until at most `in_flight` groups are unfinished, and returns `values` unchanged.

    The checker leaves `values` empty. The pass that tracks pending values threads the accumulators and register
    operands through it, so that no use of them can move above it.
    """

    ANY_NUMBER: ClassVar[int] = 255
    """With this many or more, it waits for nothing."""

    in_flight: int
    values: tuple[Value, ...] = ()

    def result_types(self) -> Sequence[Type]:
        return types_of(self.values)

    def ties(self) -> Iterable[Sequence[Value]]:
        return zip(self.values, self.results)

    def awaits(self) -> tuple[Completion, int] | None:
        return (Completion.WGMMA, self.in_flight) if self.in_flight < self.ANY_NUMBER else None


def _verify_mma(a: Value | View, b: Value | View, acc: Value, warpgroup: bool) -> None:
    (rows, columns), depth = acc.shape, a.shape[1]
    assert a.shape == (rows, depth) and b.shape == (depth, columns)
    assert fits_tensor_cores(a.dtype, b.dtype, acc.dtype, by_warp=not warpgroup)
    assert (WGMMA if warpgroup else MMA).divides(rows, columns, depth * a.dtype.bytes)


def _accumulators_for(
    a: RegisterLayout | None, b: RegisterLayout | None, acc: Value, warpgroup: bool
) -> list[RegisterLayout]:
    """The accumulator whose warps own the rows of `a` and the columns of `b`, if there is one."""
    given = a or b
    if given is None:
        return []
    warps = [(a.warp[i][0] if a else 0, b.warp[i][1] if b else 0) for i in range(len(given.warp))]
    if not (a and b):
        axis = 1 if a else 0
        spare = powers_below(linear_part(acc.shape[axis]), MMA.columns if a else MMA.rows)
        warps = [w if any(w) or not spare else (0, spare.pop()) if a else (spare.pop(), 0) for w in warps]
    layout = RegisterLayout.from_threads(acc.shape, [*fragments.ACCUMULATOR_LANES, *warps], given.lanes)
    return [layout] if fragments.is_accumulator(layout, warpgroup) else []


def has_chosen_mmas(region: Region) -> bool:
    """Whether it holds an asynchronous MMA that the compiler made of a `dot`."""
    return any(isinstance(inner, traits.MultipliesAsynchronously) and not inner.explicit for inner in region.walk())
