"""Checks one instance of a kernel: turns its signature into IR values, and then checks its body."""

from __future__ import annotations

from dataclasses import replace

from tilewright.lang import syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import has_errors
from tilewright.lang.errors import error
from tilewright.semantic.checker.arguments import dtype_argument
from tilewright.semantic.checker.context import LaunchSettings
from tilewright.semantic.checker.conversions import convert, number_of
from tilewright.semantic.checker.definitions import Argument, Binding, KernelDefinition
from tilewright.semantic.checker.interpreter import Interpreter
from tilewright.semantic.checker.pruning import prune
from tilewright.semantic.checker.tensors import declare_tensor
from tilewright.semantic.checker.values import POISON, DeferredError, StaticKind, Typed, is_numeric
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import F32, I64
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.ops import Position, Quantity, drop_marks
from tilewright.semantic.ir.program import Parameter, Program
from tilewright.semantic.ir.types import Tensor, Tile
from tilewright.semantic.ir.verifier import verify
from tilewright.targets import Target


def instantiate(kernel: KernelDefinition, binding: Binding, target: Target, keeps_marks: bool = False) -> Program:
    """Checks the kernel with these compile-time parameters. A `CompileError` holds every error found.

    Only a program that is to be differentiated `keeps_marks`, the ops that change nothing but gradients.
    """
    cx = _Instance(kernel, binding, target, LaunchSettings())
    with cx.checking():
        program = cx.check()
        as_assumed = (cx.launch.warps, cx.launch.cluster) == (LaunchSettings.warps, LaunchSettings.cluster)
        if not as_assumed and cx.came_before_launch():
            again = _Instance(kernel, binding, target, replace(cx.launch, span=None))
            cx.diagnostics = again.diagnostics
            program = again.check()
        if not keeps_marks:
            drop_marks(program.body)
        prune(program.body)
    program.notes = cx.diagnostics
    verify(program)
    return program


class _Instance(Interpreter):
    def __init__(self, kernel: KernelDefinition, binding: Binding, target: Target, assumed: LaunchSettings) -> None:
        """`assumed` gives the launch settings to use until the `launch` statement is reached."""
        super().__init__(kernel.namespace, kernel.node, target)
        self.kernel, self.binding, self.launch = kernel, binding, assumed

    def came_before_launch(self) -> bool:
        """Whether code was checked before the warps and the cluster were known."""
        before = [
            node for node in self.kernel.node.body if self.launch.span and node.span.end <= self.launch.span.start
        ]
        return any(not isinstance(getattr(node, "value", None), syntax.Literal) for node in before)

    def check(self) -> Program:
        kernel, signature, frame = self.kernel, self.kernel.signature, self.frame
        for static in signature.statics:
            value = self.binding.statics[static.name]
            frame[static.name] = (
                Typed(value, F32) if static.kind is StaticKind.F32 and isinstance(value, float) else value
            )
        present = [x for x in (*signature.arguments, *signature.results) if x.name not in self.binding.absent]
        frame.update(dict.fromkeys(self.binding.absent))
        dimensions = self._dimensions(present)
        declared = {}
        for argument in sorted(present, key=lambda argument: argument.is_tensor):
            frame[argument.name] = POISON
            with self.recovering(), self.at(argument.node):
                declared[argument.name] = self._tensor(argument) if argument.is_tensor else self._scalar(argument)
        parameters = [declared[argument.name] for argument in present if argument.name in declared]
        self.run(kernel.node.body)
        parameters += self.scratch
        self.body.arguments = [*(parameter.value for parameter in parameters), *dimensions.values()]
        self._check_launched()
        self._check_stored(parameters)
        assert self.target
        return Program(
            name=kernel.name,
            span=kernel.span,
            target=self.target,
            statics=self.binding.texts,
            parameters=parameters,
            dimensions=dimensions,
            body=self.body,
            grid=self.launch.grid,
            warps=self.launch.warps,
            cluster=self.launch.cluster,
            resident=self.launch.resident,
            overlap=self.launch.overlap,
            requirements=self.requirements,
        )

    def _dimensions(self, present: list[Argument]) -> dict[str, Value]:
        mentioned = {node.name for argument in present for node in syntax.names_in(*argument.extents)}
        dimensions = {name: Value(Tile(I64), name) for name in self.kernel.signature.dimensions if name in mentioned}
        for name in self.kernel.signature.dimensions:
            message = f"`{name}` is a size of an optional tensor that is absent"
            help = "use it only where the tensor `is not None`"
            self.frame[name] = dimensions.get(name) or DeferredError(Code.MAYBE_UNSET, message, help=help)
        self.host_names |= {value: name for name, value in dimensions.items()}
        return dimensions

    def _scalar(self, argument: Argument) -> Parameter:
        dtype, default = dtype_argument(self, self.evaluate(argument.dtype), "its type", argument.dtype), None
        if node := argument.node.default:
            with self.at(node):
                known = convert(self, self.constant(self.evaluate(node)), dtype, "the default")
            assert not isinstance(known, Value)
            default = number_of(known)
        value = self.frame[argument.name] = Value(Tile(dtype), argument.name)
        self.host_names[value] = argument.name
        return Parameter(argument.name, value, self.span, default=default)

    def _tensor(self, argument: Argument) -> Parameter:
        name, fill = argument.name, argument.node.default if argument.is_result else None
        parameter, self.frame[name] = declare_tensor(
            self, name, argument.dtype, argument.extents, fill, argument.mutable
        )
        return replace(parameter, is_result=argument.is_result)

    def _check_stored(self, parameters: list[Parameter]) -> None:
        """Catches `y = tile` on a result, which rebinds the name and would leave the tensor unwritten."""
        written = {e.view.memory for op in self.body.walk() for e in effects_of(op) if e.access is not Access.READ}
        for parameter in () if has_errors(self.diagnostics) else parameters:
            name, kind = parameter.name, parameter.value.type
            is_unwritten = isinstance(kind, Tensor) and kind.mutable and parameter.value not in written
            if is_unwritten and is_numeric(self.frame[name]) and (span := self.frame.assigned_at.get(name)):
                message = f"this only gives the name `{name}` a new value, and nothing writes the tensor `{name}`"
                raise error(Code.MAYBE_UNSET, message, span, help=f"write it with `store({name}[...], value)`")

    def _check_launched(self) -> None:
        """Reports `program_id` in a kernel without `launch`, which would run as a single block."""
        if self.launch.span or has_errors(self.diagnostics):
            return
        if any(isinstance(op, Position) and op.quantity is Quantity.PROGRAM_ID for op in self.body.walk()):
            message = f"`{self.kernel.name}` uses `program_id`, and has no `launch`"
            raise self.error(Code.LAUNCH, message, help="begin it with `launch grid=...`")
