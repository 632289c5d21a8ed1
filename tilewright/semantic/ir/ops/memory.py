"""Buffers, and the synchronous ops that move data between memory and registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

from tilewright.layouts.global_access import (
    Contiguity,
    access_cost,
    coalesced,
    coalesced_within_warps,
    in_blocks,
    vector_bases,
)
from tilewright.layouts.memory import CHUNK_BYTES, SharedLayout
from tilewright.layouts.overlap import can_plan, cost_of_each
from tilewright.layouts.reduction import kept_together
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import powers_below
from tilewright.layouts.shared_access import SharedAccess, Window, plan_shared_access
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Region, Value, op, types_of
from tilewright.semantic.ir.dtypes import BF16, F16, F32, DType
from tilewright.semantic.ir.effects import Access, Effect, Effectful, Order
from tilewright.semantic.ir.formulas import Formula, Takes
from tilewright.semantic.ir.layout_rules import Known, Option, RuleContext, Ruled, UsesShared
from tilewright.semantic.ir.types import Buffer, Tile, Type
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature, Target

ORDERS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("block", "cluster", "gpu", "system")
LOAD_CACHES = ("ca", "cg", "cs", "cv")
STORE_CACHES = ("wb", "cg", "cs", "wt")
EVICTIONS = ("first", "last", "normal", "no_allocate")
_TRANSPOSED_BYTES = 8
_OPERAND_READS = 16
"""The cost of one run along K of a staged operand. It is written once, and read by several warps."""


@op("shared", portable=True)
class Shared(traits.AllocatesBuffer):
    """An uninitialized buffer. Inside a role, each copy has its own. `layout` is the user's, if they wrote one."""

    type: Buffer
    layout: SharedLayout | None = None
    reason: str | None = None

    def result_types(self) -> Sequence[Type]:
        return [self.type]


@op("reinterpret", pure=True, portable=True)
class Alias(traits.AliasesBuffer):
    """The memory of a slab of a buffer, as another type of no more bytes.

    The source has scalar indices and then whole axes, in their order. Without `layout` the two share their bytes in
    row-major order, as with NumPy's `view` and `reshape`. With it, they share the bytes as each lays them out.
    """

    source: View
    type: Buffer
    layout: SharedLayout | None = None

    def result_types(self) -> Sequence[Type]:
        return [self.type]

    def verify(self) -> None:
        self.source.verify()
        assert self.source.is_slab and self.source.peer is None
        assert isinstance(self.source.memory.type, Buffer) and self.type.bytes <= self.source.tile.bytes


class Transfer(Ruled, Effectful, UsesShared):
    """Each thread moves its own elements, in any layout. All its tiles have that one layout."""

    view: View
    mask: Value | None

    @property
    def layout(self) -> RegisterLayout | None:
        return next((port.layout for port in self.ports), None)

    def contiguity(self, context: RuleContext) -> Contiguity:
        """A vector is moved whole or not at all, so it ends where the mask may change."""
        memory = context.contiguity(self.view)
        return replace(memory, vector=min(memory.vector, context.constancy(self.mask, memory.axis or 0)))

    def fixes(self, port: int) -> bool:
        return True

    def can_use_matrices(self, context: RuleContext) -> bool:
        return False

    def shared_access(self, layout: RegisterLayout, window: Window, context: RuleContext) -> SharedAccess:
        return plan_shared_access(layout, window, context.target.banks.for_writes, self.can_use_matrices(context))

    def global_cost(self, layout: RegisterLayout, memory: Contiguity, context: RuleContext) -> int:
        return access_cost(layout, memory, context.target.cache)

    def global_layouts(self, memory: Contiguity, context: RuleContext) -> list[RegisterLayout]:
        shape, widths = self.view.shape, powers_below(2 * memory.vector)[::-1]
        return [coalesced(shape, context.warps, context.target.lanes, memory.axis, n) for n in widths]

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        shape, size = self.view.shape, self.view.dtype.bytes
        layouts, warps, lanes = [layout for layout in known if layout], context.warps, context.target.lanes
        if self.view.is_global:
            memory = self.contiguity(context)
            if self.view.is_gather:
                layouts += filter(None, [coalesced_within_warps(x, memory, context.target.cache) for x in layouts])
            layouts += self.global_layouts(memory, context)
            costs = [self.global_cost(layout, memory, context) for layout in layouts]
        else:
            window = context.window(self.view)
            axes = [axis for axis in reversed(self.view.axes) if axis is not None] or [len(shape) - 1]
            layouts += [
                coalesced(shape, warps, lanes, axis, CHUNK_BYTES // size) for axis in axes[: 2 if window else 1]
            ]
            costs = [
                self.shared_access(x, window, context).cost if window else _estimated_cost(x, size, axes[0])
                for x in layouts
            ]
        return sorted((Option((x,) * len(known), cost) for x, cost in zip(layouts, costs)), key=lambda x: x.cost)

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        if (layout := self.layout) is None:
            return 0
        return self.shared_access(layout, window, context).cost


def _estimated_cost(layout: RegisterLayout, element_bytes: int, axis: int) -> int:
    """The cost of an access to a buffer that has no layout yet, and so can be given one that suits it.

    But neither copies nor `ldmatrix` transpose bytes, so those most likely lie along `axis`, the buffer's last.
    """
    if element_bytes > 1:
        return layout.size * element_bytes // 4
    return layout.size >> len(vector_bases(layout, Contiguity(1, axis, 4)))


@op("load", portable=True)
class Load(Transfer):
    """Where the mask is false, or outside a tensor view's bounds, the result is `other`: a scalar, or a whole tile."""

    view: View
    other: Value
    mask: Value | None = None
    cache: str | None = None
    evict: str | None = None

    def result_types(self) -> Sequence[Type]:
        return [self.view.tile]

    def verify(self) -> None:
        self.view.verify(self.mask)
        assert self.other.type in (self.view.tile, Tile(self.view.dtype))
        assert self.cache in (None, *LOAD_CACHES) and self.evict in (None, *EVICTIONS)

    def effects(self) -> Sequence[Effect]:
        return [Effect(self.view, Access.READ, tile=self.result)]

    def contiguity(self, context: RuleContext) -> Contiguity:
        """The mask does not limit a load's vectors: elements that are in bounds can be read and then dropped."""
        return context.contiguity(self.view)

    def global_layouts(self, memory: Contiguity, context: RuleContext) -> list[RegisterLayout]:
        """A thread that holds neighbours along an axis shares the most between windows that are shifted along it."""
        if not (windows := context.neighbourhood(self)):
            return super().global_layouts(memory, context)
        layouts = super().global_layouts(max(memory, windows.memory, key=lambda x: x.vector), context)
        shifted = [axis for axis, along in enumerate(zip(*windows.offsets)) if len(set(along)) > 1]
        return layouts + [kept_together(layouts[0], axis, len(layouts[0].lane)) for axis in shifted]

    def global_cost(self, layout: RegisterLayout, memory: Contiguity, context: RuleContext) -> int:
        alone = super().global_cost(layout, memory, context)
        if (windows := context.neighbourhood(self)) and can_plan(layout):
            return min(alone, cost_of_each(layout, windows, context.target.cache))
        return alone

    def can_use_matrices(self, context: RuleContext) -> bool:
        return self.mask is None and self.view.peer is None

    def shared_access(self, layout: RegisterLayout, window: Window, context: RuleContext) -> SharedAccess:
        matrices = self.can_use_matrices(context)
        return plan_shared_access(layout, window, context.target.banks, matrices, broadcasts=self.mask is None)


@op("store", portable=True)
class Store(Transfer):
    """Where the mask is false, or outside a tensor view's bounds, nothing is written."""

    view: View
    value: Value
    mask: Value | None = None
    cache: str | None = None
    evict: str | None = None

    def verify(self) -> None:
        self.view.verify(self.mask)
        assert self.value.type == self.view.tile
        assert self.cache in (None, *STORE_CACHES) and self.evict in (None, *EVICTIONS)

    def effects(self) -> Sequence[Effect]:
        return [Effect(self.view, Access.WRITE, tile=self.value)]

    def can_use_matrices(self, context: RuleContext) -> bool:
        return self.mask is None and self.view.peer is None and context.target.has(Feature.STMATRIX)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        """Without `ldmatrix`, an MMA's operand must lie along K in its buffer. So threads transpose small blocks."""
        view, size = self.view, self.view.dtype.bytes
        is_open = not (context.target.banks.has_ldmatrix or view.is_global or view.is_gather or context.window(view))
        if not is_open or len(view.shape) != 2 or (k := context.depth_axis(view)) is None:
            return super().options(known, context)
        threads, run = (view.shape, context.warps, context.target.lanes), max(1, _TRANSPOSED_BYTES // size)
        layouts = [*filter(None, known), coalesced(*threads, k, CHUNK_BYTES // size)]
        layouts += [in_blocks(*threads, 1 - k, vector, run) for vector in powers_below(2 * CHUNK_BYTES // size)[::-1]]
        costs = [_OPERAND_READS * x.size >> len(vector_bases(x, Contiguity(size, k, run))) for x in layouts]
        return sorted((Option((x,) * len(known), cost) for x, cost in zip(layouts, costs)), key=lambda x: x.cost)


class AtomicKind(Enum):
    ADD = "add", 1, Takes.NUMBER, Formula.ADD
    MIN = "min", 1, Takes.NUMBER, Formula.MINIMUM
    MAX = "max", 1, Takes.NUMBER, Formula.MAXIMUM
    AND = "and", 1, Takes.BITS, Formula.AND
    OR = "or", 1, Takes.BITS, Formula.OR
    XOR = "xor", 1, Takes.BITS, Formula.XOR
    EXCHANGE = "exchange", 1, Takes.ANY
    CAS = "cas", 2, Takes.ANY
    """Takes the expected value and the new one, and compares bits."""
    LOAD = "load", 0, Takes.ANY
    STORE = "store", 1, Takes.ANY

    def __init__(self, spelling: str, arity: int, takes: Takes, formula: Formula | None = None) -> None:
        """`formula` combines the old value with the operand. Updates that have one may run in any order."""
        self.spelling, self.arity, self.takes, self.formula = spelling, arity, takes, formula

    def allows(self, dtype: DType) -> bool:
        """In global memory, the hardware has no 8-bit update that would not also write the neighbouring bytes."""
        return self.takes.allows(dtype) and (dtype.bytes > 1 or self in (AtomicKind.LOAD, AtomicKind.STORE))


@op("atomic", portable=True)
class Atomic(Transfer):
    """Returns the old values, and 0 where it is masked off or out of bounds. `STORE` returns nothing."""

    kind: AtomicKind
    view: View
    values: tuple[Value, ...]
    mask: Value | None = None
    ordering: str = "relaxed"
    scope: str = "gpu"

    def result_types(self) -> Sequence[Type]:
        return [] if self.kind is AtomicKind.STORE else [self.view.tile]

    def verify(self) -> None:
        self.view.verify(self.mask)
        assert types_of(self.values) == [self.view.tile] * self.kind.arity and self.kind.allows(self.view.dtype)
        assert self.ordering in ORDERS and self.scope in SCOPES
        assert self.kind is not AtomicKind.LOAD or Order.RELEASE not in self.order()
        assert self.kind is not AtomicKind.STORE or Order.ACQUIRE not in self.order()

    def effects(self) -> Sequence[Effect]:
        return [Effect(self.view, Access.ATOMIC, tile=(*self.values, *self.results)[0])]

    def order(self) -> Order:
        both = Order.ACQUIRE | Order.RELEASE
        return dict(zip(ORDERS, (Order.NONE, Order.ACQUIRE, Order.RELEASE, both)))[self.ordering]

    def contiguity(self, context: RuleContext) -> Contiguity:
        memory = super().contiguity(context)
        return replace(memory, vector=min(memory.vector, self.widest_vector(context.target)))

    def widest_vector(self, target: Target) -> int:
        """Only float additions to a tensor come in vectors, whose elements are each atomic (PTX manual, "atom")."""
        dtype = self.view.dtype
        if self.kind is not AtomicKind.ADD or dtype not in (F16, BF16, F32) or not self.view.is_global:
            return 1
        if target.is_hopper_or_later:
            return CHUNK_BYTES // dtype.bytes
        return 2 if dtype is F16 or (dtype is BF16 and target.is_amd) else 1


def tensor_orders(body: Region) -> Order:
    """The orders of the kernel's atomics on tensors."""
    found = Order.NONE
    for each in body.walk():
        if isinstance(each, Atomic) and each.view.is_global:
            found |= each.order()
    return found


def root_buffer(memory: Value) -> Value:
    """The buffer that an alias is part of."""
    while isinstance(memory.producer, traits.AliasesBuffer):
        memory = memory.producer.source.memory
    return memory
