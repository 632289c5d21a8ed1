"""Buffers, loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Collection
from math import prod

from tilewright.lang import limits
from tilewright.lang.codes import Code
from tilewright.layouts.shapes import Shape
from tilewright.semantic.checker import tiles
from tilewright.semantic.checker.arguments import choice
from tilewright.semantic.checker.arithmetic import boolean
from tilewright.semantic.checker.builtins.constructors import type_argument
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import convert
from tilewright.semantic.checker.tiles import tile_or_scalar
from tilewright.semantic.checker.tmem_views import is_tmem, tmem_transfer_view
from tilewright.semantic.checker.values import ViewRef, spell
from tilewright.semantic.checker.views import static_shape, view_argument, view_of
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Takes
from tilewright.semantic.ir.ops import Atomic, AtomicKind, Load, Shared, Store, TmemLoad, TmemStore
from tilewright.semantic.ir.ops.memory import EVICTIONS, LOAD_CACHES, ORDERS, SCOPES, STORE_CACHES
from tilewright.semantic.ir.types import Buffer
from tilewright.semantic.ir.views import View

builtin = Section("Memory")

_OTHER_SPELLINGS = {"cta": "block", "sys": "system", "evict_first": "first", "evict_last": "last"}
_LARGEST_BUFFER_BYTES = 1 << 26


@builtin()
def shared(cx: Context, type: object, layout: object = None) -> ViewRef:
    """A buffer in the block's shared memory, with no contents yet. Inside a role, each copy has its own."""
    kind = type_argument(cx, type, layout)
    if not 1 <= len(kind.shape) <= limits.TILE_RANK or min(kind.shape) < 1:
        help = f"it has 1 to {limits.TILE_RANK} axes, each of at least 1"
        raise cx.error(Code.EXTENT, f"a buffer cannot have the shape {spell(kind.shape)}", "type", help=help)
    if (size := prod(kind.shape) * kind.dtype.bytes) > _LARGEST_BUFFER_BYTES:
        most = f", and {cx.target.name} has {cx.target.shared_bytes:,}" if cx.target else ""
        raise cx.error(Code.SHARED_MEMORY, f"this buffer takes {size:,} bytes of shared memory{most}", "type")
    bound = None if kind.layout is None else tiles.shared_layout(cx, kind.layout, kind.shape)
    return ViewRef.whole(cx.emit(Shared(Buffer(kind.dtype, kind.shape), bound, span=cx.span)).result, kind.shape)


def transfer_view(cx: Context, value: object, parameter: str = "view", writes: bool = False) -> View:
    """A view whose elements pass through the threads, and so has a tile's shape."""
    ref = view_argument(cx, value, parameter, writes)
    if ref.is_tmem:
        message = "tensor memory takes only `load`, `store` and `tcgen05` instructions"
        raise cx.error(Code.INSTRUCTION, message, parameter)
    cx.check_shape(static_shape(cx, ref, parameter), parameter)
    return view_of(cx, ref, parameter)


def _mask(cx: Context, mask: object, shape: Shape) -> Value | None:
    return None if mask is None or mask is True else tile_or_scalar(cx, boolean(cx, mask, "mask"), shape, "mask")


def _option(cx: Context, value: object, parameter: str, options: Collection[str]) -> str:
    if isinstance(value, str):
        value = _OTHER_SPELLINGS.get(value, value.removeprefix("."))
    return choice(cx, value, parameter, options)


def eviction(cx: Context, evict: object) -> str | None:
    return None if evict is None else _option(cx, evict, "evict", EVICTIONS)


def _hints(cx: Context, cache: object, evict: object, caches: Collection[str]) -> tuple[str | None, str | None]:
    return None if cache is None else _option(cx, cache, "cache", caches), eviction(cx, evict)


@builtin(method=True)
def load(
    cx: Context,
    view: object,
    mask: object = None,
    other: object = 0,
    *,
    layout: object = None,
    cache: object = None,
    evict: object = None,
) -> Value:
    """Reads a view into a tile. Where the mask is false, or outside a tensor's view, it gives `other`.

    `cache` is `"ca"`, `"cg"`, `"cs"` or `"cv"`, as in PTX.
    `evict` is `"first"`, `"last"`, `"normal"` or `"no_allocate"`. A load that goes through a ring keeps its priority in
    L2 if TMA copies it, and no other hint.
    """
    if is_tmem(view):
        window = tmem_transfer_view(cx, view, mask=mask, cache=cache, evict=evict)
        return tiles.fix_layout(cx, cx.emit(TmemLoad(window, span=cx.span)).result, layout)
    source = transfer_view(cx, view)
    rest = tile_or_scalar(cx, convert(cx, 0 if other is None else other, source.dtype, "other"), source.shape, "other")
    op = Load(source, rest, _mask(cx, mask, source.shape), *_hints(cx, cache, evict, LOAD_CACHES), span=cx.span)
    return tiles.fix_layout(cx, cx.emit(op).result, layout)


def _operand(cx: Context, value: object, view: View, parameter: str) -> Value:
    return tiles.broadcast(cx, convert(cx, value, view.dtype, parameter), view.shape, parameter)


@builtin(method=True)
def store(
    cx: Context, view: object, value: object, mask: object = None, *, cache: object = None, evict: object = None
) -> None:
    """Writes a scalar or a tile, except where the mask is false or outside a tensor's view.

    The value must convert to the view's dtype without change. `cache` is `"wb"`, `"cg"`, `"cs"` or `"wt"`.
    """
    if is_tmem(view):
        window = tmem_transfer_view(cx, view, mask=mask, cache=cache, evict=evict)
        cx.emit(TmemStore(window, _operand(cx, value, window, "value"), span=cx.span))
        return
    target = transfer_view(cx, view, writes=True)
    operands = _operand(cx, value, target, "value"), _mask(cx, mask, target.shape)
    cx.emit(Store(target, *operands, *_hints(cx, cache, evict, STORE_CACHES), span=cx.span))


def _atomic(
    cx: Context, kind: AtomicKind, view: object, operands: dict[str, object], mask: object, order: object, scope: object
) -> Value | None:
    target = transfer_view(cx, view, writes=kind is not AtomicKind.LOAD)
    if not kind.allows(target.dtype):
        takes = {Takes.NUMBER: "integers and floats", Takes.BITS: "integers"}.get(kind.takes, "dtypes")
        message = f"`atomic_{kind.spelling}` does not work on `{target.dtype}`"
        raise cx.error(Code.DTYPE, message, "view", help=f"it takes {takes} of 16 bits or more")
    barred = {AtomicKind.LOAD: ("release", "acq_rel"), AtomicKind.STORE: ("acquire", "acq_rel")}.get(kind, ())
    settings = _option(cx, order, "order", [x for x in ORDERS if x not in barred]), _option(cx, scope, "scope", SCOPES)
    values = tuple(_operand(cx, value, target, name) for name, value in operands.items())
    results = cx.emit(Atomic(kind, target, values, _mask(cx, mask, target.shape), *settings, span=cx.span)).results
    return results[0] if results else None


def _declare_atomic(kind: AtomicKind, doc: str) -> None:
    def update(
        cx: Context,
        view: object,
        value: object,
        mask: object = None,
        *,
        order: object = "relaxed",
        scope: object = "gpu",
    ) -> Value | None:
        return _atomic(cx, kind, view, {"value": value}, mask, order, scope)

    builtin(f"atomic_{kind.spelling}", doc=doc)(update)


_declare_atomic(
    AtomicKind.ADD,
    "Adds to each element, and returns the old values: 0 where masked off, or outside a tensor's view.\n\n"
    'With duplicate indices every update applies. `order` is `"relaxed"`, `"acquire"`, `"release"` or `"acq_rel"`,\n'
    'and covers the whole role. `scope` is `"block"`, `"cluster"`, `"gpu"` or `"system"`.',
)
_declare_atomic(AtomicKind.MIN, "As `atomic_add`, keeping the lesser.")
_declare_atomic(AtomicKind.MAX, "As `atomic_add`, keeping the greater.")
_declare_atomic(AtomicKind.AND, "As `atomic_add`, with `&`.")
_declare_atomic(AtomicKind.OR, "As `atomic_add`, with `|`.")
_declare_atomic(AtomicKind.XOR, "As `atomic_add`, with `^`.")
_declare_atomic(AtomicKind.EXCHANGE, "As `atomic_add`, writing the value in place of the old one.")
_declare_atomic(AtomicKind.STORE, 'Writes each element atomically. `order` is `"relaxed"` or `"release"`.')


@builtin()
def atomic_load(
    cx: Context, view: object, mask: object = None, *, order: object = "relaxed", scope: object = "gpu"
) -> Value | None:
    """Reads each element atomically. `order` is `"relaxed"` or `"acquire"`."""
    return _atomic(cx, AtomicKind.LOAD, view, {}, mask, order, scope)


@builtin()
def atomic_cas(
    cx: Context,
    view: object,
    expected: object,
    value: object,
    mask: object = None,
    *,
    order: object = "relaxed",
    scope: object = "gpu",
) -> Value | None:
    """As `atomic_add`, writing the value where the element has the bits of `expected`."""
    return _atomic(cx, AtomicKind.CAS, view, {"expected": expected, "value": value}, mask, order, scope)
