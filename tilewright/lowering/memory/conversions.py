"""Lists the layout conversions of a program, and rejects those that the user ruled out."""

from __future__ import annotations

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError
from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.layouts.conversion import ThroughShared, is_trivial
from tilewright.layouts.registers import RegisterLayout
from tilewright.lowering.canonical import shared_fallback
from tilewright.lowering.memory.exchanges import Exchanges
from tilewright.semantic.inference.indices import SHARED_DIVISION
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.ops.memory import root_buffer

WHOLE_SECTORS = "a store takes it in whole sectors"
_OPTIONAL = (SHARED_DIVISION, WHOLE_SECTORS)
"""Conversions for these reasons only save time, and settle no disagreement of layouts. Strict mode allows them."""


@record
class ListedConversion:
    span: Span
    name: str | None
    source: RegisterLayout
    destination: RegisterLayout
    route: str
    reason: str | None
    """Why the compiler inserted it. The user's own have none."""


def check_trivial_conversions(body: Region, exchanges: Exchanges) -> None:
    errors = []
    for op in body.walk():
        if isinstance(op, ops.ConvertLayout) and op.assert_trivial and not is_trivial(*_ends(op)):
            listed = _listed(op, exchanges)
            message = f"this conversion is not trivial: data crosses threads, by {listed.route}"
            errors.append(_diagnostic(listed, message, None))
    if errors:
        raise CompileError(errors)


def list_conversions(body: Region, exchanges: Exchanges, strict: bool) -> list[ListedConversion]:
    """A conversion that the compiler inserted and that only renames registers costs nothing, and is left out.

    So is an optional one, unless it goes through shared memory.
    """
    listed, stored = [], dict[Value, Value]()
    for op in body.walk():
        if isinstance(op, ops.ConvertLayout):
            if not op.reason or not is_trivial(*_ends(op)):
                listed.append(_listed(op, exchanges))
        elif isinstance(op, ops.Store):
            stored[op.view.memory] = op.value
        elif isinstance(op, ops.Load):
            buffer = root_buffer(op.view.memory)
            if isinstance(buffer.producer, ops.Shared) and buffer.producer.reason in shared_fallback.CONVERSIONS:
                source, reason = stored[buffer], buffer.producer.reason
                assert source.layout and op.result.layout
                route = ThroughShared.route
                listed.append(ListedConversion(op.span, source.name, source.layout, op.result.layout, route, reason))
    if strict and (inserted := [each for each in listed if each.reason and each.reason not in _OPTIONAL]):
        advice = "write the `convert_layout` yourself, or give layouts that agree"
        message = "strict mode forbids the conversion that this needs, by {0.route}: {0.reason}"
        raise CompileError(_diagnostic(each, message.format(each), advice) for each in inserted)
    return [each for each in listed if each.reason not in _OPTIONAL or each.route == ThroughShared.route]


def _ends(op: ops.ConvertLayout) -> tuple[RegisterLayout, RegisterLayout]:
    assert op.x.layout and op.result.layout
    return op.x.layout, op.result.layout


def _listed(op: ops.ConvertLayout, exchanges: Exchanges) -> ListedConversion:
    route = exchanges.conversion(*_ends(op), op.x.dtype).route
    return ListedConversion(op.span, op.x.name or op.result.name, *_ends(op), route, op.reason)


def _diagnostic(conversion: ListedConversion, message: str, advice: str | None) -> Diagnostic:
    notes = f"from {conversion.source}", f"to   {conversion.destination}"
    return Diagnostic(Code.CONVERSION, message, Label(conversion.span), help=advice, notes=notes)
