"""Keeps what a loop carried into each iteration, for the loop that runs back through them.

Every carried value gets a table. The tables that the backward pass does not read are dropped as dead code.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import Poly
from tilewright.semantic.gradients.stages import Nest
from tilewright.semantic.gradients.workspace import Table
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Op, Value, slice_within
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numbering import Hook, Renaming

SLOTS = 32
"""For a loop whose length the launcher cannot bound. If it is longer, it runs again from the nearest checkpoint."""


class Checkpoints:
    def __init__(self, cx: Context, nest: Nest, loop: ops.Loop, is_scratch: bool) -> None:
        """Unless they are scratch, an earlier kernel writes them, and the loop's results too."""
        self.loop, self.is_scratch, self._block = loop, is_scratch, nest.variables(())
        grid, most = [nest.counts[x] for x in self._block], nest.most(loop.counter)
        self.is_sparse, carried = most is None, loop.body.arguments[1:]
        slots = [*grid, most + int(bool(self._costly)) if most else Poly.of(SLOTS)]
        self.tables = [Table(cx, f"{x.name or 'carry'}_history", x.type, slots, None, is_scratch) for x in carried]
        self.finals = [Table(cx, f"{x.name or 'carry'}_final", x.type, grid) for x in carried if not is_scratch]

    def _count(self, renamed: Renaming) -> Value:
        assert self.loop.stop
        return renamed.get(self.loop.stop, self.loop.stop)

    def _stride(self, b: Algebra, renamed: Renaming) -> Value:
        return b.apply(Formula.CEIL_DIV, self._count(renamed), SLOTS)

    def _advance(self, b: Algebra, renamed: Renaming, hook: Hook, arguments: Sequence[Value]) -> list[Value]:
        renamed.update(zip(self.loop.body.arguments, arguments))
        return b.replay(self.loop.body, renamed, hook)[1:]

    def record(self, b: Algebra, renamed: Renaming, hook: Hook) -> list[Value]:
        """Writes the loop with its stores, and returns its results."""
        loop = self.loop

        def store(slot: Value, values: Sequence[Value]) -> list[Value]:
            for table, value in zip(self.tables, values):
                table.store(b, [*self._block, slot], value)
            return []

        def body(index: Value, *carried: Value) -> list[Value]:
            if self.is_sparse:
                stride = self._stride(b, renamed)
                is_kept = b.apply(Formula.EQ, b.apply(Formula.MOD, index, stride), 0)
                b.branch(is_kept, lambda: store(b.apply(Formula.FLOOR_DIV, index, stride), carried), list)
            else:
                store(index, carried)
            return self._advance(b, renamed, hook, (index, *carried))

        if loop.stop and b.number(loop.leave) is False:
            count, names = self._count(renamed), [x.name for x in loop.body.arguments]
            results = b.repeat(count, [renamed.get(x, x) for x in loop.initial], body, names, like=loop)
            if not self.is_sparse:
                for at in self._costly:
                    self.tables[at].store(b, [*self._block, b.apply(Formula.MAXIMUM, count, 0)], results[at])
        else:
            results = b.copy(loop, renamed, hook)
        for table, result in zip(self.finals, results):
            table.store(b, self._block, result)
        return results

    def results(self, b: Algebra) -> list[Value]:
        return [_named(table.load(b, self._block), x) for table, x in zip(self.finals, self.loop.results)]

    @property
    def _costly(self) -> list[int]:
        """The carried values whose next ones are better read than computed: they take a reduction or a `dot`."""
        body, found = self.loop.body, []
        for at, (carried, following) in enumerate(zip(body.arguments[1:], body.results[1:])):
            sources = slice_within(body.ops, [following])
            is_costly = any(isinstance(x.producer, ops.Reduce | ops.Dot) and x.producer in body.ops for x in sources)
            op = following.producer
            if carried in sources and is_costly and op and len(op.results) == 1 and not isinstance(op, ops.Loop):
                found.append(at)
        return found

    def restore(self, b: Algebra, renamed: Renaming, hook: Hook, index: Value) -> dict[Op | None, Value]:
        """Gives the body's arguments their values in that iteration. Returns ops of the body with their results."""
        body, slot = self.loop.body, index
        if self.is_sparse:
            slot = b.apply(Formula.FLOOR_DIV, index, stride := self._stride(b, renamed))
        carried = [_named(x.load(b, [*self._block, slot]), like) for x, like in zip(self.tables, body.arguments[1:])]
        if self.is_sparse:
            first = b.mul(slot, stride)
            carried = b.repeat(
                b.apply(Formula.MOD, index, stride),
                carried,
                lambda step, *values: self._advance(b, renamed, hook, (b.add(first, step), *values)),
                ["again", *(x.name for x in carried)],
            )
        renamed.update(zip(body.arguments, (index, *carried)))
        later = [(body.results[1 + at], self.tables[at]) for at in self._costly if not self.is_sparse]
        return {x.producer: _named(table.load(b, [*self._block, b.add(index, 1)]), x) for x, table in later}


def _named(value: Value, like: Value) -> Value:
    value.name = value.name or like.name
    return value
