"""Ops that only differentiation sees. No pass or back end does, so they are not among `OPS`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Region, Value, needed_by, types_of
from tilewright.semantic.ir.ops.values import Elementwise
from tilewright.semantic.ir.types import Type

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra


class Chain(Elementwise):
    """A gradient times or over a slope, and 0 wherever the gradient is 0.

    Padding may hold infinities and NaN, which a store drops or a `where` passes over. They must not reach a sum.
    """


@dataclass(eq=False, repr=False)
class Mark(traits.Differentiable):
    """Its results are its `values`. It changes only where their gradients go."""

    pure = True
    values: tuple[Value, ...]

    def result_types(self) -> Sequence[Type]:
        return types_of(self.values)


@dataclass(eq=False, repr=False)
class StopGradient(Mark):
    """The gradient of its one value goes nowhere, or to `through`, which has the same type."""

    name = "stop_gradient"
    through: Value | None = None

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [None, d]


@dataclass(eq=False, repr=False)
class CustomGradient(Mark):
    """`rule` takes the values' gradients, in their own dtypes, and returns those of `inputs`."""

    name = "custom_gradient"
    inputs: tuple[Value, ...]
    rule: Region

    def pull_back(self, grads: traits.Gradients, b: Algebra) -> traits.Gradients:
        """The values were computed from stopped inputs, so they pass gradients on only to what the function loaded."""
        given = [b.cast(d, x.dtype) if d else b.constant(0, x.dtype, x.shape) for d, x in zip(grads, self.values)]
        return [*grads, *map(b.widened, b.replay(self.rule, dict(zip(self.rule.arguments, given))))]


def drop_marks(body: Region) -> None:
    """Removes each mark, and the pure ops that served nothing else."""
    if not (marks := [op for op in body.walk() if isinstance(op, Mark)]):
        return
    wanted = [value for mark in marks for value in needed_by(mark) if value not in mark.values]
    for region in list(body.regions()):
        region.ops = [op for op in region.ops if not isinstance(op, Mark)]
    for mark in reversed(marks):
        for result, value in zip(mark.results, mark.values):
            value.name = value.name or result.name
    body.substitute({result: value for mark in marks for result, value in zip(mark.results, mark.values)})
    uses = Counter(value for op in body.walk() for value in op.operands)
    uses.update(value for region in body.regions() for value in region.results)
    dropped = set[object]()
    while wanted:
        op = wanted.pop().producer
        if op and op.pure and not isinstance(op, Mark) and op not in dropped and not any(uses[x] for x in op.results):
            dropped.add(op)
            uses.subtract(op.operands)
            wanted += op.operands
    for region in list(body.regions()):
        region.ops = [op for op in region.ops if op not in dropped]
