"""The function for one block, with the arguments and attributes that the vendor's compiler and launcher expect."""

from __future__ import annotations

from dataclasses import replace

from tilewright.lang import limits
from tilewright.lang.errors import CompileError
from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.lowering.backends.ascend import control, cube, tiles, windows
from tilewright.lowering.backends.ascend.context import Context, MemRef
from tilewright.lowering.backends.ascend.formulas import apply
from tilewright.lowering.backends.ascend.writer import Term, type_of
from tilewright.lowering.canonical.cleanup import eliminate_common_scalars
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.analysis.specialization import Specialization, TensorSpecialization
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.dtypes import F32, I32, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.printer import print_header
from tilewright.semantic.ir.program import Parameter, Program

_EMITTERS = (control, cube, tiles, windows)
"""Importing these modules registers their handlers."""
_TENSOR_KINDS = {(True, False): 0, (False, True): 1, (True, True): 2}
"""By whether the kernel reads a tensor and whether it writes it. One that it never touches counts as an input."""


@record
class Module:
    program: Program
    lines: list[tuple[str, Span]]

    @property
    def text(self) -> str:
        return "".join(f"{text}\n" for text, _ in self.lines)


def emit_module(original: Program) -> Module:
    """Raises a `CompileError` that names each thing that the kernel uses and this back end lacks."""
    program = original.clone()
    remove_dead(program.body, also=LOADS_AND_CONTROL)
    eliminate_common_scalars(program.body)
    context = Context(program, _ranges(program))
    if program.resident or program.cluster_size > 1:
        context.refuse("`resident=True`" if program.resident else "`cluster=`", program.span)
    for parameter in program.parameters:
        context.check_dtypes([parameter.value], parameter.span)
    arguments = _Arguments(context).lines()
    if program.has_dots:
        context.out.opaque_one = context.positions[ops.Quantity.NUM_PROGRAMS, 0].minimum(1)
    context.run(program.body)
    if context.errors:
        raise CompileError(list(context.errors.values())[: limits.REPORTED_ERRORS])
    mix_mode = "mix" if program.has_dots else "aiv"
    is_whole = program.has_dots and context.has_offsets
    # The launcher searches the text for its attributes, so the comment holds no string of the user's.
    header = print_header(replace(program, requirements=[replace(x, message=None) for x in program.requirements]))
    attributes = 'SyncBlockLockArgIdx = 0 : i64, WorkspaceArgIdx = 1 : i64, global_kernel = "local"'
    head = [
        *(f"// {line}" for line in header.splitlines()),
        "module attributes {hivm.disable_auto_tile_and_bind_subblock} {" if is_whole else "module {",
        f"  func.func @{program.name}(",
        *(f"    {line}" for line in arguments),
        f'  ) attributes {{{attributes}, mix_mode = "{mix_mode}", parallel_mode = "simd"}} {{',
    ]
    body = [(f"    {text}", span) for text, span in context.out.lines()]
    start, end = ([(text, program.span) for text in texts] for texts in (head, ["    return", "  }", "}"]))
    return Module(program, [*start, *body, *end])


def _ranges(program: Program) -> Ranges:
    """They assume nothing of the arguments, but that the sides of the grid are `i32`."""
    tensors = tuple((x.name, TensorSpecialization(None, 1, 1)) for x in program.parameters if not x.value.is_scalar)
    return Ranges(replace(program, grid=(I32.limits[1],) * 3), Specialization(tensors, small=False))


class _Arguments:
    """Declares the arguments, and binds the program's values to them. The launcher finds them by the name `%argN`."""

    def __init__(self, context: Context) -> None:
        self._context, self._declared = context, list[tuple[str, str]]()
        program = context.program
        self._add("memref<?xi8>", "the vendor's locks")
        self._add("memref<?xi8>", "the vendor's workspace")
        for parameter in program.parameters:
            (self._scalar if parameter.value.is_scalar else self._tensor)(parameter)
        context.values |= {value: self._term(I64, name) for name, value in program.dimensions.items()}
        if any(isinstance(op, ops.Position) and op.quantity is ops.Quantity.NUM_SMS for op in program.body.walk()):
            context.positions[ops.Quantity.NUM_SMS, 0] = self._term(I64, "num_sms()")
        for quantity in (ops.Quantity.NUM_PROGRAMS, ops.Quantity.PROGRAM_ID):
            context.positions |= {(quantity, axis): self._term(I32, f"{quantity.value}({axis})") for axis in range(3)}

    def lines(self) -> list[str]:
        last = len(self._declared) - 1
        return [f"%arg{i}: {kind}{',' * (i < last)}  // {what}" for i, (kind, what) in enumerate(self._declared)]

    def _add(self, kind: str, what: str) -> str:
        self._declared.append((kind, what))
        return f"%arg{len(self._declared) - 1}"

    def _term(self, dtype: DType, what: str) -> Term:
        return Term(self._context.out, self._add(type_of(dtype), what), dtype)

    def _scalar(self, parameter: Parameter) -> None:
        """The launcher passes a `bool` or a narrow float in 32 bits, so all narrow scalars come that way."""
        dtype = parameter.value.dtype
        passed = self._term(dtype if dtype.bytes >= 4 else F32 if dtype.is_float else I32, parameter.name)
        self._context.values[parameter.value] = apply(Formula.CAST, [passed], dtype)

    def _tensor(self, parameter: Parameter) -> None:
        context, value = self._context, parameter.value
        accesses = {type(op) for op in context.users[value]}
        kind = _TENSOR_KINDS.get((ops.Load in accesses, ops.Store in accesses), 0)
        dtype = windows.stored_dtype(value.dtype)
        name = self._add(f"{type_of(dtype, ['?'], 'memref')} {{tt.tensor_kind = {kind} : i32}}", parameter.name)
        strides = [self._term(I64, f"stride {d} of {parameter.name}") for d in range(len(value.shape) - 1)]
        context.tensors[value] = MemRef(name, dtype, (*strides, context.out.constant(1, I64)), ops.Store in accesses)
