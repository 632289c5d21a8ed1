"""The state of the emitter: what each value has become, and what the kernel uses that this back end lacks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import singledispatch

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.lowering.backends.ascend.writer import Term, Unsupported, Writer
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, reachable
from tilewright.semantic.ir.dataflow import dependencies, users_in
from tilewright.semantic.ir.dtypes import F64, DType
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Tile

_COVERED = "it takes windows, elementwise ops, casts, reductions, `dot`, loops and branches"


@record
class MemRef:
    """A tensor argument: its first element, and its strides."""

    name: str
    dtype: DType
    strides: tuple[Term, ...]
    is_written: bool


@singledispatch
def emit(op: Op, context: Context) -> Sequence[Term]:
    """Writes an op, and returns its results. An op with no handler of its own is named as the source calls it."""
    if isinstance(op, ops.FixLayout):
        raise Unsupported("a written layout", "leave layouts to the compiler")
    called = re.fullmatch(r"(?s)(?:\w+\.)*(\w+)\(.*\)", op.span.in_user_code().text)
    if isinstance(op, ops.Gather) and not called:
        raise Unsupported("this window of a tile, which needs `gather`,", "take rows, or a window of the tensor itself")
    name = called[1] if called else op.name
    raise Unsupported(f"`{name}`" if op.name in name else f"`{name}`, which needs `{op.name}`,")


class Context:
    def __init__(self, program: Program, ranges: Ranges) -> None:
        self.program, self.ranges, self.out = program, ranges, Writer(program.span)
        dots = [op for op in program.body.walk() if isinstance(op, ops.Dot)]
        self.factors = reachable((x for op in dots for x in (op.a, op.b)), dependencies(program.body))
        """The values that an operand of a `dot` is made from."""
        self.users, self.accumulators = users_in(program.body), set[Value]()
        self.has_offsets = False
        """Whether some slice may not start at 0. The vendor's split of a tile over two vector cores ignores that."""
        self.values: dict[Value, Term] = {}
        self.tensors: dict[Value, MemRef] = {}
        self.positions: dict[tuple[ops.Quantity, int], Term] = {}
        self.errors: dict[str, Diagnostic] = {}
        """The first use of each thing that is missing."""

    def __getitem__(self, value: Value) -> Term:
        return self.values[value]

    def refuse(self, what: str, span: Span, help: str = _COVERED) -> None:
        message = f"{what} is not available on {self.program.target.name}"
        self.errors.setdefault(what, Diagnostic(Code.TARGET, message, Label(span), help=help))

    def check_dtypes(self, values: Sequence[Value], span: Span) -> bool:
        missing = [x.dtype for x in values if x.dtype is F64 or x.dtype.is_fp8]
        for dtype in missing:
            self.refuse(f"`{dtype}`", span, "its floats are `f16`, `bf16` and `f32`")
        return not missing

    def run(self, region: Region, arguments: Sequence[Term] = ()) -> list[Term]:
        self.values.update(zip(region.arguments, arguments))
        outer = self.out.span
        for op in region.ops:
            self.out.span, made = op.span, None
            tiles = [x for x in (*op.operands, *op.results) if isinstance(x.type, Tile)]
            in_refused_buffer = isinstance(op, (ops.Load, ops.Store)) and not op.view.is_global
            try:
                made = emit(op, self) if self.check_dtypes(tiles, op.span) and not in_refused_buffer else None
            except Unsupported as missing:
                self.refuse(missing.args[0], op.span, *missing.args[1:])
            if made is None:  # Stand-ins, so that the search for errors goes on.
                self.values |= {x: Term(self.out, "%none", x.dtype, x.shape) for x in op.results if x in tiles}
            else:
                self.values.update(zip(op.results, made, strict=True))
        self.out.span = outer
        return [self[value] for value in region.results]
