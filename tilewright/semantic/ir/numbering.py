"""A builder that numbers values: it writes each pure op once, in its simplest form, outside every loop that it can."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field

from tilewright.lang.source import Span
from tilewright.layouts.shapes import Shape
from tilewright.semantic.ir import numerics, ops
from tilewright.semantic.ir.core import Op, Region, Value, field_names, needed_by
from tilewright.semantic.ir.dtypes import BOOL, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.ops.values import constant_of, one_formula
from tilewright.semantic.ir.types import Tensor, Tile

Renaming = MutableMapping[Value, Value]
Hook = Callable[[Op], Sequence[Value] | None]
"""Writes something in place of an op and returns its results, or returns None to have it copied."""
_FOLDED = (Formula.CAST, Formula.NEG, Formula.INVERT, *numerics.ON_UNBOUNDED_INTEGERS)


@dataclass
class _Scope:
    region: Region
    is_loop: bool = False
    known: dict[Hashable, Op] = field(default_factory=dict)


class Numbering:
    """A load counts as pure unless its tensor is mutable. It is safe anywhere, since it cannot leave its tensor."""

    def __init__(self, span: Span, keeps_marks: bool = False) -> None:
        self.span, self.body, self._keeps_marks = span, Region(), keeps_marks
        self._scopes, self._depths = [_Scope(self.body)], dict[Value, int]()

    def emit(self, op: Op) -> list[Value]:
        if (simpler := self._simplified(op)) is not None:
            for old, new in zip(op.results, simpler):
                new.name = new.name or old.name
            return simpler
        depth = len(self._scopes) - 1
        if op.pure or (isinstance(op, ops.Load) and op.view.memory.type == _read_only(op.view.memory)):
            key = type(op), *(_key_of(getattr(op, name)) for name in field_names(type(op)))
            for scope in self._scopes:
                if same := scope.known.get(key):
                    same.results[0].name = same.results[0].name or op.results[0].name
                    return same.results
            least = max(map(self.depth, needed_by(op)), default=0)
            while depth > least and (self._scopes[depth].is_loop or op.is_pure_scalar):
                depth -= 1
            self._scopes[depth].known[key] = op
        self._scopes[depth].region.ops.append(op)
        self._depths.update(dict.fromkeys(op.results, depth))
        return op.results

    def depth(self, value: Value) -> int:
        return self._depths.get(value, 0)

    def is_invariant(self, value: Value) -> bool:
        """Whether it was computed before the innermost loop that is being written."""
        return any(scope.is_loop for scope in self._scopes[self.depth(value) + 1 :])

    @contextmanager
    def inside(self, region: Region, is_loop: bool = False) -> Iterator[Region]:
        self._depths.update(dict.fromkeys(region.arguments, len(self._scopes)))
        self._scopes.append(_Scope(region, is_loop))
        try:
            yield region
        finally:
            self._scopes.pop()

    def constant(self, number: Number, dtype: DType = I64, shape: Shape = ()) -> Value:
        exact = numerics.to_number(numerics.from_number(number, dtype))
        return self.emit(ops.Constant(exact, Tile(dtype, shape), span=self.span))[0]

    def number(self, value: Value) -> Number | None:
        return constant_of(value)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.emit(ops.Broadcast(x, shape, span=self.span))[0]

    def reshape(self, x: Value, shape: Shape) -> Value:
        return self.broadcast(x, shape) if x.is_scalar else self.emit(ops.Reshape(x, shape, span=self.span))[0]

    def loop(
        self,
        bounds: tuple[Value, Value | None, Value],
        initial: Sequence[Value],
        body: Callable[..., Sequence[Value]],
        names: Sequence[str | None] = (),
        like: ops.Loop | None = None,
    ) -> list[Value]:
        """`body` takes the counter and the carried values. It returns whether to leave, and then their next values."""
        arguments = [Value(Tile(I64)), *(Value(x.type) for x in initial)]
        with self.inside(Region(arguments), is_loop=True) as region:
            for argument, name in zip(arguments, names):
                argument.name = name
            region.results = list(body(*arguments))
        stages, unroll = (like.stages, like.unroll) if like else (None, 1)
        results = self.emit(ops.Loop(*bounds, tuple(initial), region, stages, unroll, span=self.span))
        for result, argument in zip(results, arguments[1:]):
            result.name = argument.name
        return results

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        if (known := constant_of(condition)) is not None:
            return list(then() if known else otherwise())
        regions = Region(), Region()
        for region, body in zip(regions, (then, otherwise)):
            with self.inside(region):
                region.results = list(body())
        results = self.emit(ops.If(condition, *regions, span=self.span))
        return [x if x is y else result for x, y, result in zip(regions[0].results, regions[1].results, results)]

    def replay(self, region: Region, renamed: Renaming, hook: Hook | None = None) -> list[Value]:
        """Writes the region's ops again, and returns its results. `renamed` gains all that they define."""
        for op in region.ops:
            self.span = op.span
            results = hook(op) if hook else None
            renamed.update(zip(op.results, self.copy(op, renamed, hook) if results is None else results))
        return [renamed.get(x, x) for x in region.results]

    def copy(self, op: Op, renamed: Renaming, hook: Hook | None = None) -> list[Value]:
        def new(value: Value) -> Value:
            return renamed.get(value, value)

        if isinstance(op, ops.If):
            then, otherwise = op.then, op.otherwise
            results = self.branch(
                new(op.condition),
                lambda: self.replay(then, renamed, hook),
                lambda: self.replay(otherwise, renamed, hook),
            )
            for old, result in zip(op.results, results):
                result.name = result.name or old.name
            return results
        if not isinstance(op, ops.Loop):
            cloned = op.clone(renamed)
            for result, kind in zip(cloned.results, cloned.result_types()):
                result.type = kind
            return self.emit(cloned)
        region = op.body

        def body(*arguments: Value) -> list[Value]:
            renamed.update(zip(region.arguments, arguments))
            return self.replay(region, renamed, hook)

        bounds, names = (new(op.start), op.stop and new(op.stop), new(op.step)), [x.name for x in region.arguments]
        return self.loop(bounds, [*map(new, op.initial)], body, names, op)

    def _simplified(self, op: Op) -> list[Value] | None:
        """Every rule here keeps each bit of the value."""
        match op:
            case ops.Mark() if not self._keeps_marks:
                return list(op.values)
            case ops.FixLayout() | ops.ConvertLayout():
                return [op.x]
            case ops.Broadcast() | ops.Reshape() | ops.Permute():
                return self._rearranged(op)
            case ops.Elementwise():
                return self._elementwise(op)
        return None

    def _rearranged(self, op: ops.Broadcast | ops.Reshape | ops.Permute) -> list[Value] | None:
        source, shape = op.x.producer, op.result.shape
        if isinstance(source, ops.Constant):
            return [self.constant(source.value, op.x.dtype, shape)]
        if not isinstance(op, ops.Permute):
            if op.x.shape == shape:
                return [op.x]
            if isinstance(source, ops.Broadcast) and (isinstance(op, ops.Broadcast) or source.x.is_scalar):
                return [self.broadcast(source.x, shape)]
            is_twice = isinstance(source, ops.Reshape) and isinstance(op, ops.Reshape)
            return [self.reshape(source.operands[0], shape)] if source and is_twice else None
        if isinstance(source, ops.Permute):
            return self.emit(ops.Permute(source.x, tuple(source.order[at] for at in op.order), span=op.span))
        return [op.x] if list(op.order) == sorted(op.order) else None

    def _elementwise(self, op: ops.Elementwise) -> list[Value] | None:
        first, numbers = op.inputs[0], [constant_of(x) for x in op.inputs]
        if None not in numbers and op.formula in _FOLDED and not isinstance(op, ops.Chain):
            arrays = [numerics.from_number(n, x.dtype) for n, x in zip(numbers, op.inputs) if n is not None]
            number = numerics.to_number(numerics.evaluate(op.formula, arrays, op.dtype))
            return [self.constant(number, op.dtype, op.result.shape)]
        if op.formula is Formula.CAST:
            if first.dtype is op.dtype:
                return [first]
            match first.producer:
                case ops.Elementwise(formula=Formula.CAST, inputs=(x,)) if _holds(first.dtype, x.dtype):
                    return self.emit(ops.Elementwise(Formula.CAST, (x,), op.dtype, span=op.span))
        if op.dtype is I64 and op.formula in (Formula.ADD, Formula.SUB, Formula.MUL):
            for kept, other in zip(op.inputs, numbers[::-1][: 1 if op.formula is Formula.SUB else 2]):
                if other == int(op.formula is Formula.MUL) and kept.shape == op.result.shape:
                    return [kept]
        sources = [self._before_broadcast(x) for x in op.inputs]
        shape = tuple(map(max, zip(*(x.shape for x in sources if x.shape))))
        inputs = tuple(self.broadcast(x, shape) if x.shape else x for x in sources)
        if inputs == op.inputs:
            return None
        smaller = copy(op)
        smaller.inputs = inputs
        smaller.__post_init__()
        return [self.broadcast(self.emit(smaller)[0], op.result.shape)]

    def _before_broadcast(self, x: Value) -> Value:
        if isinstance(x.producer, ops.Constant) and x.is_tile:
            return self.constant(x.producer.value, x.dtype)
        return x.producer.x if isinstance(x.producer, ops.Broadcast) else x


def _read_only(memory: Value) -> Tensor:
    return Tensor(memory.dtype, memory.shape, False)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one dtype is also one of the other."""
    if wide.is_float and narrow.is_float:
        return wide.bits > narrow.bits
    return narrow is not BOOL and wide is I64 and narrow.is_integer and narrow.bits < I64.bits


def _key_of(item: object) -> Hashable:
    if isinstance(item, Region):
        return one_formula(item) or item
    return repr(item) if isinstance(item, float) else item
