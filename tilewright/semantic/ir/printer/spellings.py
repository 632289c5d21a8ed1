"""How each op without control flow is written: as one expression, or for `assert`, one statement."""

from __future__ import annotations

from dataclasses import fields
from functools import singledispatch

from tilewright.layouts.shapes import show
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, one_formula
from tilewright.semantic.ir.printer.scope import Scope
from tilewright.semantic.ir.printer.text import Text, call, group, infix
from tilewright.semantic.ir.printer.views import view_text
from tilewright.semantic.ir.views import View

_UNWRITTEN = ("ring", "span", "results", "reason", "explicit")
"""The fields that only the compiler sets, and that no builtin takes."""
_COUNTS = ("extent", "bins", "size", "in_flight")


@singledispatch
def spelling(op: Op, scope: Scope) -> Text:
    """An op with no spelling of its own is a call of its name.

    Its operands, counts and regions come first, in the order of its fields. The other fields, and optional operands,
    are keywords, and are left out where they are None or False.
    """
    arguments, functions, keywords = list[object](), list[object](), dict[str, object]()
    for field in fields(op):
        match None if field.name in _UNWRITTEN else getattr(op, field.name):
            case None | False:
                pass
            case Value() as value if field.default is None:
                keywords[field.name] = scope.bare(value)
            case (Value() as value) | [Value() as value]:
                arguments.append(scope.typed(value))
            case [Value(), *_] as values:
                arguments.append(group([scope.typed(value) for value in values]))
            case View() as view:
                arguments.append(view_text(scope, view))
            case Region() as region:
                functions.append(scope.function("combine", region))
            case count if field.name in _COUNTS:
                arguments.append(count)
            case other:
                keywords[field.name] = other
    return scope.call(op.name, *arguments, *functions, **keywords)


def quoted(text: str | None) -> str | None:
    return None if text is None else '"' + repr(text + '"')[1:-2].replace('"', '\\"') + '"'


@spelling.register
def _constant(op: ops.Constant, scope: Scope) -> Text:
    kind = scope.type(op.type.dtype, op.type.shape)
    if repr(op.value) in ("0", "0.0", "False"):
        return scope.call("zeros", kind)
    return scope.call("full", kind, scope.number(op.value))


@spelling.register
def _position(op: ops.Position, scope: Scope) -> Text:
    has_axis = op.quantity in (ops.Quantity.PROGRAM_ID, ops.Quantity.NUM_PROGRAMS)
    return scope.call(op.quantity.value, *[op.axis] * has_axis)


@spelling.register
def _elementwise(op: ops.Elementwise, scope: Scope) -> Text:
    alike = op.inputs[op.formula is Formula.WHERE :]
    anchored = any(x.is_tile or constant_of(x) is None for x in alike)
    operands = [scope.bare(x) if anchored else scope.typed(x) for x in op.inputs]
    if op.formula in (Formula.DIV, Formula.DIV_BROADCAST):
        a, b = op.inputs
        repeated = a.is_tile and (b.is_scalar or isinstance(b.producer, ops.Broadcast))
        if repeated == (op.formula is Formula.DIV_BROADCAST) and not (b.is_tile and repeated):
            return infix("/", *operands)
    return scope.formula(op.formula, operands, op.dtype)


@spelling.register
def _chain(op: ops.Chain, scope: Scope) -> Text:
    stem, value = ("times", "d * x") if op.formula is Formula.MUL else ("over", f"{scope.builtin('div_approx')}(d, x)")
    doc = f'"""`{value}`, but 0 where `d` is 0, even if that would be NaN."""'
    name = scope.shared_function(stem, "d, x", [doc, f"return {scope.builtin('where')}(d == 0, 0, {value})"])
    return call(name, *map(scope.typed, op.inputs))


@spelling.register
def _inline_ptx(op: ops.InlinePtx, scope: Scope) -> Text:
    dtypes = [scope.builtin(dtype) for dtype in op.dtypes]
    return scope.call(
        "inline_ptx",
        quoted(op.text),
        *map(scope.typed, op.inputs),
        dtype=dtypes[0] if len(dtypes) == 1 else group(dtypes),
        pack=op.pack if op.pack > 1 else None,
        model=op.model and scope.function("model", op.model),
    )


@spelling.register
def _broadcast(op: ops.Broadcast, scope: Scope) -> Text:
    return scope.call("broadcast_to", scope.typed(op.x), show(op.shape))


@spelling.register
def _reshape(op: ops.Reshape, scope: Scope) -> Text:
    if len(op.shape) > len(op.x.shape) and tuple(n for n in op.shape if n > 1) == op.x.shape:
        return scope.typed(op.x).then(show(":" if n > 1 else None for n in op.shape))
    return scope.call("reshape", scope.typed(op.x), show(op.shape))


@spelling.register
def _permute(op: ops.Permute, scope: Scope) -> Text:
    x = scope.typed(op.x)
    return x.then(".T") if op.order == (1, 0) else scope.call("permute", x, show(op.order))


@spelling.register
def _slice(op: ops.Slice, scope: Scope) -> Text:
    boxes = zip(op.starts, op.shape, op.x.shape)
    return scope.typed(op.x).then(show(":" if n == whole else f"{start} +: {n}" for start, n, whole in boxes))


@spelling.register
def _pick(op: ops.Pick, scope: Scope) -> Text:
    return scope.typed(op.x).then(show([*":" * op.axis, scope.bare(op.index)]))


@spelling.register
def _shift(op: ops.Shift, scope: Scope) -> Text:
    return scope.call("shift", scope.typed(op.x), op.by, axis=op.axis, fill=scope.bare(op.fill))


@spelling.register
def _concat(op: ops.Concat, scope: Scope) -> Text:
    return scope.call("concat", group([scope.typed(part) for part in op.parts]), axis=op.axis)


@spelling.register
def _unpack(op: ops.Unpack, scope: Scope) -> Text:
    name = "unpack_fp4" if op.format is ops.Nibble.FP4 else "unpack_int4"
    signed = "False" if op.format is ops.Nibble.UINT4 else None
    return scope.call(name, scope.typed(op.x), scope.builtin(op.dtype), axis=op.axis, signed=signed)


@spelling.register
def _fix_layout(op: ops.FixLayout, scope: Scope) -> Text:
    return Text(f"{scope.typed(op.x).then('')} @ {scope.constant('LAYOUT', op.spelled)}", precedence=0)


@spelling.register
def _combines(op: traits.Combines, scope: Scope) -> Text:
    formula = one_formula(op.combiner)
    widens = formula is Formula.ADD and op.inputs[0].dtype.bits < 32
    if formula and formula in op.shorthands and not widens:
        reverse = getattr(op, "reverse", False) or None
        return scope.call(op.shorthands[formula], scope.typed(op.inputs[0]), axis=op.axis, reverse=reverse)
    return spelling.dispatch(Op)(op, scope)


@spelling.register
def _sort(op: ops.Sort, scope: Scope) -> Text:
    x = scope.typed(op.x)
    if op.is_whole and not op.indices:
        return scope.call("sort", x, axis=op.axis, descending=op.descending or None)
    return scope.call("topk", x, op.count, axis=op.axis, descending=str(op.descending), indices=op.indices or None)


@spelling.register
def _dot(op: ops.Dot, scope: Scope) -> Text:
    precision = '"tf32"' if op.tf32 else '"fast"' if op.fast else None
    a_scale, b_scale = (scale and scope.typed(scale) for scale in (op.a_scale, op.b_scale))
    operands = map(scope.typed, (op.a, op.b, op.acc))
    return scope.call("dot", *operands, a_scale=a_scale, b_scale=b_scale, precision=precision)


@spelling.register
def _wgmma_wait(op: ops.WgmmaWait, scope: Scope) -> Text:
    return scope.call(op.name, op.in_flight)


@spelling.register
def _buffer(op: ops.Shared | ops.Tmem, scope: Scope) -> Text:
    layout = op.layout or op.result.shared_layout or op.result.tmem_layout
    kind = scope.type(op.type.dtype, op.type.shape)
    return scope.call(op.name, kind, layout=layout and scope.constant(op.name.upper(), layout))


@spelling.register
def _alias(op: ops.Alias | ops.TmemAlias, scope: Scope) -> Text:
    kind, stem = scope.type(op.type.dtype, op.type.shape), "TMEM" if op.source.in_tmem else "SHARED"
    layout = op.layout and scope.constant(stem, op.layout)
    return scope.call("reinterpret", view_text(scope, op.source), kind, layout=layout)


@spelling.register
def _load(op: ops.Load, scope: Scope) -> Text:
    other = None if op.other.is_scalar and repr(constant_of(op.other)) in ("0", "0.0", "False") else op.other
    settings = {"mask": scope.optional(op.mask), "other": scope.optional(other)}
    return scope.call("load", view_text(scope, op.view), **settings, cache=quoted(op.cache), evict=quoted(op.evict))


@spelling.register
def _store(op: ops.Store, scope: Scope) -> Text:
    settings = {"mask": scope.optional(op.mask), "cache": quoted(op.cache), "evict": quoted(op.evict)}
    return scope.call("store", view_text(scope, op.view), scope.bare(op.value), **settings)


@spelling.register
def _tma_load(op: ops.TmaLoad, scope: Scope) -> Text:
    views = (view_text(scope, view) for view in (op.buffer, op.view, op.barrier))
    return scope.call("tma_load", *views, multicast=scope.optional(op.multicast), evict=quoted(op.evict))


@spelling.register
def _atomic(op: ops.Atomic, scope: Scope) -> Text:
    return scope.call(
        f"atomic_{op.kind.spelling}",
        view_text(scope, op.view),
        *map(scope.bare, op.values),
        mask=scope.optional(op.mask),
        order=None if op.ordering == "relaxed" else quoted(op.ordering),
        scope=None if op.scope == "gpu" else quoted(op.scope),
    )


@spelling.register
def _arrive(op: ops.Arrive, scope: Scope) -> Text:
    barrier = view_text(scope, op.barrier)
    return scope.call("expect", barrier, scope.bare(op.expected)) if op.expected else scope.call("arrive", barrier)


@spelling.register
def _wait(op: ops.Wait, scope: Scope) -> Text:
    return scope.call("wait", view_text(scope, op.barrier), scope.bare(op.parity))


@spelling.register
def _tma_store(op: ops.TmaStore, scope: Scope) -> Text:
    reduction = op.reduction and quoted(op.reduction.spelling)
    return scope.call("tma_store", view_text(scope, op.view), view_text(scope, op.buffer), reduce=reduction)


@spelling.register
def _copy_async(op: ops.CopyAsync, scope: Scope) -> Text:
    return scope.call("copy_async", view_text(scope, op.buffer), view_text(scope, op.view), mask=scope.bare(op.mask))


@spelling.register
def _print(op: ops.Print, scope: Scope) -> Text:
    return scope.call("print", *(quoted(item) if isinstance(item, str) else scope.typed(item) for item in op.items))


@spelling.register
def _assert(op: ops.Assert, scope: Scope) -> Text:
    return Text(f"assert {scope.bare(op.condition)}, {quoted(op.message)}")


@spelling.register
def _tcgen05_mma(op: ops.Tcgen05Mma, scope: Scope) -> Text:
    views = (view_text(scope, view) for view in (op.a, op.b, op.acc))
    scales = {name: view_text(scope, view) for name, view in zip(("a_scale", "b_scale"), op.scales)}
    return scope.call(op.name, *views, use_acc=scope.bare(op.use_acc), **scales, pair=op.pair or None)
