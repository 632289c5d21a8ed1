"""Plants one bug at a time in a kernel's protocol.

A mutant changes every op that one piece of source became, as editing the text would.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import field_names
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.effects import Effectful
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import View

GROUP_WAITS = (ops.WgmmaWait, ops.CopyWait, ops.TmaStoreWait)
WAITS = (ops.Wait, *GROUP_WAITS)
ARRIVALS = (ops.Arrive, ops.CopyArrive, ops.Tcgen05Commit)
SIGNALS = (*WAITS, *ARRIVALS, ops.CopyCommit, ops.ClusterSync)


@dataclass(frozen=True)
class Mutant:
    change: str
    op: object
    edit: Callable
    """Takes the op and the list that it is in, and returns False if it does not apply there."""
    detail: str = ""
    passed: object = None
    """The op that it is moved past."""

    @property
    def name(self):
        return f"{self.change}{self.detail and f' of {self.detail}'}: {self.op.span.text}"

    @property
    def line(self):
        return self.op.span.in_user_code().line

    def apply(self, program):
        """None if the change means nothing in this program."""
        program = program.clone()
        found = [(op, region.ops) for region in program.body.regions() for op in region.ops]
        edits = [self.edit(op, siblings) for op, siblings in found if _origin(op) == _origin(self.op)]
        return program if any(edit is not False for edit in edits) else None


def mutants_of(program):
    places = {_origin(op): (op, region.ops) for region in program.body.regions() for op in region.ops}
    for op, around in places.values():
        if isinstance(op, SIGNALS):
            yield Mutant("drop", op, lambda op, siblings: siblings.remove(op))
            yield Mutant("duplicate", op, lambda op, siblings: siblings.insert(siblings.index(op), op.clone({})))
            yield Mutant("move up", op, _move_up, passed=_neighbour(op, around, -1))
            yield Mutant("move down", op, _move_down, passed=_neighbour(op, around, 1))
        if isinstance(op, ops.Wait):
            yield Mutant("flip parity", op, partial(_recompute, "parity", Formula.ADD, 1))
            yield Mutant("freeze parity", op, partial(_freeze, "parity"))
        if isinstance(op, ops.Arrive) and op.expected:
            yield Mutant("more bytes", op, partial(_recompute, "expected", Formula.MUL, 2))
            yield Mutant("fewer bytes", op, partial(_recompute, "expected", Formula.FLOOR_DIV, 2))
        if isinstance(op, ops.MBarriers):
            yield Mutant("raise count", op, partial(_add, "count", 1, 1), op.result.name)
            yield Mutant("lower count", op, partial(_add, "count", -1, 1), op.result.name)
        if isinstance(op, GROUP_WAITS):
            yield Mutant("raise depth", op, partial(_add, "in_flight", 1, 0))
            yield Mutant("lower depth", op, partial(_add, "in_flight", -1, 0))
        for name in field_names(type(op)):
            if isinstance(view := getattr(op, name), View) and not view.is_global:
                for dimension, (index, extent) in enumerate(zip(view.indices, view.memory.shape)):
                    if index.axis is None and index.origin.is_scalar and extent > 1:
                        detail = f"{view.memory.name}{f'.{dimension}' if dimension else ''}"
                        yield Mutant("next stage", op, partial(_next_stage, name, dimension), detail)


def _origin(op):
    return type(op), op.span


def acts(op):
    return isinstance(op, Effectful) or any(acts(inner) for region in op.regions for inner in region.ops)


def _neighbour(op, siblings, direction):
    """The nearest op on that side that touches memory or signals."""
    at = siblings.index(op)
    return next(filter(acts, siblings[at + 1 :] if direction > 0 else reversed(siblings[:at])), None)


def _move_down(op, siblings):
    if (other := _neighbour(op, siblings, 1)) is None or _origin(other) == _origin(op):
        return False
    siblings.remove(op)
    return siblings.insert(siblings.index(other) + 1, op)


def _move_up(op, siblings):
    if (other := _neighbour(op, siblings, -1)) is None or _origin(other) == _origin(op):
        return False
    start, stop, moved = siblings.index(other), siblings.index(op), [op]
    for earlier in reversed(siblings[start:stop]):
        if any(value.producer is earlier for later in moved for value in later.operands):
            moved.insert(0, earlier)
    if other in moved:
        return False
    siblings[start : stop + 1] = moved + [x for x in siblings[start:stop] if x not in moved]
    return None


def _computed(formula, value, number, op, siblings):
    constant = ops.Constant(number, Tile(I64), span=op.span)
    result = ops.Elementwise(formula, (value, constant.result), I64, span=op.span)
    at = siblings.index(op)
    siblings[at:at] = [constant, result]
    return result.result


def _recompute(name, formula, number, op, siblings):
    setattr(op, name, _computed(formula, getattr(op, name), number, op, siblings))


def _freeze(name, op, siblings):
    return not isinstance(getattr(op, name).producer, ops.Constant) and _recompute(name, Formula.MUL, 0, op, siblings)


def _add(name, amount, least, op, siblings):
    return getattr(op, name) + amount >= least and setattr(op, name, getattr(op, name) + amount)


def _next_stage(name, dimension, op, siblings):
    view = getattr(op, name)
    indices = list(view.indices)
    following = _computed(Formula.ADD, indices[dimension].origin, 1, op, siblings)
    wrapped = _computed(Formula.MOD, following, view.memory.shape[dimension], op, siblings)
    indices[dimension] = replace(indices[dimension], origin=wrapped)
    setattr(op, name, replace(view, indices=tuple(indices)))
