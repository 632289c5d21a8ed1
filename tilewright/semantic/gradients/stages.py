"""A kernel while it is being written. Its grid has any number of axes, and each loop counts from 0, or back to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import Poly, polynomial
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, map_items, needed_by
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.numbering import Renaming
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.types import Tensor
from tilewright.semantic.ir.views import View

Write: TypeAlias = ops.Store | ops.Atomic
Path: TypeAlias = tuple[ops.Loop | tuple[ops.If, bool], ...]
"""The loops and the branches around an op, from the outermost in."""
_LONGEST_LIMIT = 1024


@dataclass(eq=False)
class Stage:
    name: str
    doc: str
    axes: dict[Value, Poly]
    """The block's position along each axis of the grid, with its count. The first changes fastest."""
    body: Region
    warps: int
    copies: int = 1
    """How many tiles it holds for each one of a loop, if that was unrolled."""

    @property
    def writes(self) -> list[Write]:
        return [op for op in self.body.walk() if isinstance(op, Write)]

    @property
    def loaded(self) -> set[Value]:
        return {op.view.memory for op in self.body.walk() if isinstance(op, ops.Load)}

    def drop(self, is_dropped: Callable[[Write], bool], keeps_mutable: bool = False) -> None:
        """Removes those writes, and all that no other write needs."""
        while True:
            remove_dead(self.body, also=LOADS_AND_CONTROL)
            loaded = self.loaded
            unread = {
                x for x in self.writes if is_mutable(x.view) and x.view.memory not in loaded and not keeps_mutable
            }
            dropped = unread.union(filter(is_dropped, self.writes))
            if not dropped:
                return
            for region in list(self.body.regions()):
                region.ops = [op for op in region.ops if op not in dropped]


def is_mutable(view: View) -> bool:
    return not isinstance(view.memory.type, Tensor) or view.memory.type.mutable


def value_of(write: Write) -> Value:
    return write.value if isinstance(write, ops.Store) else write.values[0]


def renamed_view(view: View, renamed: Renaming) -> View:
    return map_items(view, Value, lambda x: renamed.get(x, x))


def needed(stages: Sequence[Stage], outputs: Iterable[Value]) -> list[Stage]:
    """Cuts the stages down to what the outputs need."""
    wanted, kept = set(outputs), list[Stage]()

    def is_unwanted(write: Write) -> bool:
        return not is_mutable(write.view) and write.view.memory not in wanted

    for stage in reversed(stages):
        stage.drop(is_unwanted)
        if stage.writes:
            wanted |= stage.loaded
            kept.insert(0, stage)
    return kept


class Nest:
    """Where each op of a stage stands, and how often it runs. A *variable* is a grid axis or a loop's counter."""

    def __init__(self, cx: Context, stage: Stage) -> None:
        self.stage, self.counts, self._cx = stage, dict(stage.axes), cx
        self.paths: dict[Op | Value, Path] = {}
        self._depends: dict[Value, frozenset[Value]] = {x: frozenset([x]) for x in stage.axes}
        self.adopted: set[Value] = set()
        self._visit(stage.body, ())
        self.bounds = cx.bounds(self.counts)

    def _visit(self, region: Region, path: Path) -> None:
        around = frozenset(self.variables(path))
        for value in region.arguments:
            self.paths[value], self._depends[value] = path, frozenset([value]) if value in self.counts else around
        for op in region.ops:
            self.paths.update(dict.fromkeys([op, *op.results], path))
            if isinstance(op, ops.Loop):
                if op.stop:
                    is_forward = constant_of(op.step) == 1
                    self.counts[op.counter] = polynomial(op.stop) if is_forward else polynomial(op.start) + 1
                self._visit(op.body, (*path, op))
            elif isinstance(op, ops.If):
                self._visit(op.then, (*path, (op, True)))
                self._visit(op.otherwise, (*path, (op, False)))
            depends = frozenset().union(*map(self.depends, needed_by(op))) if is_repeatable(op) else around
            self._depends.update(dict.fromkeys(op.results, depends))

    def adopt(self, added: list[Op], path: Path) -> None:
        """Takes in ops as if they stood there. The stage does not change."""
        self._visit(Region(ops=added), path)
        self.adopted.update(x for op in added for x in op.results)

    @property
    def ops(self) -> list[Op]:
        """All but those of combiners."""
        return [x for x in self.paths if isinstance(x, Op)]

    def variables(self, path: Path) -> list[Value]:
        """From the slowest to the fastest."""
        return [*reversed(self.stage.axes), *(x.counter for x in path if isinstance(x, ops.Loop))]

    def depends(self, x: Value | Poly) -> frozenset[Value]:
        """The variables with which it may change."""
        if isinstance(x, Value):
            return self._depends.get(x, frozenset())
        return frozenset().union(*(self.depends(leaf) for leaf in x.leaves if isinstance(leaf, Value)))

    def most(self, variable: Value) -> Poly | None:
        """A bound on its count that the launcher can compute. One that may just stand for no limit is none."""
        if variable not in self.counts or not (bound := self.bounds.upper(count := self.counts[variable])):
            return None
        is_limit = bound != count and {*self._cx.program.dimensions.values()}.isdisjoint(bound.leaves)
        return None if is_limit and self._cx.estimate(bound) > _LONGEST_LIMIT else bound

    def runs(self, variables: Iterable[Value]) -> int:
        """How many values they take together, in a typical call."""
        return prod(self._cx.estimate(self.most(x)) for x in variables)


def is_repeatable(op: Op) -> bool:
    """Whether another kernel gets the same results from the same operands."""
    return op.pure or (isinstance(op, ops.Load) and not is_mutable(op.view))
