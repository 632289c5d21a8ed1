"""Whether two accesses by one role may reach the same element from different threads."""

from __future__ import annotations

from enum import Enum

from tilewright.lang.records import record
from tilewright.layouts.registers import RegisterLayout
from tilewright.lowering.memory.allocation import Allocation
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.effects import Access
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.views import Index, View

THIS_ITERATION = 1 << 30


class Threads(Enum):
    LEADER = "the role's first thread"
    WARPGROUPS = "each warpgroup as a whole"
    COPIES = "copies whose landing every thread has waited for"
    ANY = "any of the role's threads"


@record
class MemoryAccess:
    storage: Allocation | str
    """A buffer's allocation, or a tensor's name."""
    view: View | None
    """None if the access may be to any part of the storage."""
    kind: Access
    threads: RegisterLayout | Threads
    unordered: ops.AtomicKind | None = None
    """The kind of an atomic update whose result is unused. Two of one kind give the same outcome in either order."""
    depth: int = THIS_ITERATION
    """The depth of the loop whose back edge the access has crossed. Values defined that deep have since changed."""

    def shares_storage(self, other: MemoryAccess) -> bool:
        mine, theirs = self.storage, other.storage
        overlap = isinstance(mine, Allocation) and isinstance(theirs, Allocation) and mine.overlaps(theirs)
        return overlap or mine == theirs

    def may_conflict(self, other: MemoryAccess) -> bool:
        return not (self.kind is other.kind is Access.READ) and self.shares_storage(other)


class Hazards:
    def __init__(self, analyses: Analyses) -> None:
        self._ranges = analyses.ranges
        self._depths: dict[Value, int] = {}
        for op, op_context in analyses.op_contexts():
            self._depths.update(dict.fromkeys(op.results, op_context.loops))
            if isinstance(op, ops.Loop):
                self._depths.update(dict.fromkeys(op.body.arguments, op_context.loops + 1))

    def needs_barrier(self, earlier: MemoryAccess, later: MemoryAccess) -> bool:
        if not earlier.may_conflict(later) or earlier.threads is later.threads is Threads.LEADER:
            return False
        if earlier.unordered and earlier.unordered is later.unordered:
            return False
        old, new = earlier.view, later.view
        if old is None or new is None or earlier.storage != later.storage:
            return True
        if not old.is_global and (old.memory is not new.memory or old.peer or new.peer):
            return True
        pairs = list(zip(old.indices, new.indices))
        if any(self._are_disjoint(old, first, new, second, earlier.depth) for first, second in pairs):
            return False
        return not (
            _same_threads(earlier, later)
            and (old.shape, old.axes) == (new.shape, new.axes)
            and not (old.is_gather or new.is_gather)
            and all(self._coincide_or_disjoint(old, first, second, earlier.depth) for first, second in pairs)
        )

    def _distance(self, old: Value, new: Value, depth: int) -> int | None:
        (old_base, old_offset), (new_base, new_offset) = _split(old), _split(new)
        invariant = old_base is None or (old_base.is_scalar and self._depths.get(old_base, 0) < depth)
        return new_offset - old_offset if old_base is new_base and invariant else None

    def _are_disjoint(self, old: View, first: Index, new: View, second: Index, depth: int) -> bool:
        old_size, new_size = _reach(old, first), _reach(new, second)
        if (distance := self._distance(first.origin, second.origin, depth)) is not None:
            return distance >= old_size or -distance >= new_size
        if old_size == new_size == 1 and self._are_other_stages(first.origin, second.origin, depth):
            return True
        before, after = self._ranges[first.origin], self._ranges[second.origin]
        return before.high + old_size <= after.low or after.high + new_size <= before.low

    def _are_other_stages(self, old: Value, new: Value, depth: int) -> bool:
        """Whether two indices are different ring stages, like `s` and `(s + 2) % 3`, or `n % 3` and `(n + 1) % 3`."""
        (old_count, old_stages), (new_count, new_stages) = _in_ring(old), _in_ring(new)
        if _split(new_count)[0] is old:  # `s` may itself be a remainder.
            old_count, old_stages = old, None
        distance, stages = self._distance(old_count, new_count, depth), old_stages or new_stages
        if distance is None or not stages or {old_stages, new_stages} - {None, stages}:
            return False
        unwrapped = all(self._ranges[count].high < I64.limits[1] for count in (old_count, new_count))
        return unwrapped and distance % stages != 0

    def _coincide_or_disjoint(self, view: View, first: Index, second: Index, depth: int) -> bool:
        """Whether the two windows either coincide along this dimension or are disjoint."""
        size = _reach(view, first)
        aligned = all(self._ranges[index.origin].multiple % size == 0 for index in (first, second))
        return aligned or self._distance(first.origin, second.origin, depth) == 0


def _reach(view: View, index: Index) -> int:
    return 1 if index.axis is None else view.shape[index.axis]


def _in_ring(value: Value) -> tuple[Value, int | None]:
    """Matches `count % stages` with constant `stages`. Any other value is returned with None."""
    match value.producer:
        case ops.Elementwise(formula=Formula.MOD, inputs=(count, divisor)) if stages := constant_of(divisor):
            return count, int(stages)
    return value, None


def _same_threads(earlier: MemoryAccess, later: MemoryAccess) -> bool:
    """Whether one thread makes both accesses to each element. Of its holders, all read it and only the first writes."""
    layout = earlier.threads
    if not isinstance(layout, RegisterLayout) or layout != later.threads:
        return False
    return not layout.replica_bits or Access.READ not in (earlier.kind, later.kind)


def _split(value: Value) -> tuple[Value | None, int]:
    """Splits a value into a base and a constant offset. The base of a constant is None."""
    offset = 0
    while (number := constant_of(value)) is None:
        match value.producer:
            case ops.Elementwise(formula=Formula.ADD, inputs=(x, y)) if (step := constant_of(y)) is not None:
                value, offset = x, offset + int(step)
            case ops.Elementwise(formula=Formula.ADD, inputs=(y, x)) if (step := constant_of(y)) is not None:
                value, offset = x, offset + int(step)
            case ops.Elementwise(formula=Formula.SUB, inputs=(x, y)) if (step := constant_of(y)) is not None:
                value, offset = x, offset - int(step)
            case _:
                return value, offset
    return None, offset + int(number)
