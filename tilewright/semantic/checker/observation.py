"""Records the values of a kernel's names while it is checked, for the language server. Errors do not stop it."""

from __future__ import annotations

from contextlib import suppress

from tilewright.lang import syntax
from tilewright.lang.errors import CompileError
from tilewright.lang.source import Span
from tilewright.semantic.checker.attributes import _attributes, methods_of
from tilewright.semantic.checker.context import LaunchSettings
from tilewright.semantic.checker.definitions import Binding, KernelDefinition
from tilewright.semantic.checker.kernels import _Instance
from tilewright.semantic.checker.values import Absent, DeferredError
from tilewright.targets import Target

_MOST_VALUES = 16


class Observation(_Instance):
    """A name has several values where it is unrolled or inlined, or where a loop was tried with a literal first."""

    def __init__(self, kernel: KernelDefinition, binding: Binding, target: Target) -> None:
        super().__init__(kernel, binding, target, LaunchSettings())
        self.seen: dict[Span, list[object]] = {}
        """The values of each name or attribute, by its span in the kernel's own file."""
        with suppress(CompileError), self.checking():
            self.check()

    def evaluate(self, node: syntax.Expr) -> object:
        statement, value = self.node, super().evaluate(node)
        if isinstance(node, (syntax.Name, syntax.Attribute)):
            self._note(node, value)
        if isinstance(statement, syntax.Assign) and statement.value is node and not statement.annotation:
            for target in statement.targets:
                self._note(target, value)
        return value

    def assign(self, target: syntax.Expr, value: object) -> None:
        super().assign(target, value)
        self._note(target, value)

    def run(self, block: syntax.Block) -> None:
        node = self.kernel.node
        for parameter in (*node.statics, *node.parameters, *node.results) if block is node.body else ():
            self._note(parameter, self.frame[parameter.name])
        super().run(block)

    def members(self, value: object) -> list[str]:
        """The names of the value's attributes and methods."""
        return [*_attributes(self, value), *sorted(methods_of(value))]

    def _note(self, node: syntax.Node, value: object) -> None:
        if isinstance(node, syntax.Tuple):
            for item, part in zip(node.items, value if isinstance(value, tuple) else ()):
                self._note(item, part)
        elif node.span.source is self.kernel.span.source and not isinstance(value, (Absent, DeferredError)):
            values = self.seen.setdefault(node.span, [])
            values[:] = [*values[1 - _MOST_VALUES :], value]
