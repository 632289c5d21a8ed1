"""The checker is an interpreter: it runs what is known at compile time, and emits ops for the rest."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.lang import limits, syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic
from tilewright.lang.errors import CompileError
from tilewright.semantic.checker import calls, statements
from tilewright.semantic.checker.annotations import Subject, check_static, conform
from tilewright.semantic.checker.context import Context, Frame, LimitReached, Poisoned, scoped
from tilewright.semantic.checker.expressions import EVALUATORS
from tilewright.semantic.checker.values import POISON, Function, Namespace, Struct

_PYTHON_FRAMES = 20_000
_IN_PROGRESS = object()


class Interpreter(Context):
    def evaluate(self, node: syntax.Expr) -> object:
        outer, self.node = self.node, node
        try:
            self.step()
            return EVALUATORS[type(node)](self, node)
        finally:
            self.node = outer

    def run(self, block: syntax.Block) -> None:
        statements.run(self, block)

    def assign(self, target: syntax.Expr, value: object) -> None:
        statements.assign(self, target, value)

    def call(self, callee: object, arguments: Sequence[object]) -> object:
        return calls.call(self, callee, [calls.CallArg(value) for value in arguments])

    def declared(self, namespace: Namespace, name: str) -> object:
        node = namespace.declarations[name]
        if name not in namespace.values:
            if isinstance(node, syntax.Const):
                self._define(namespace, node)
            elif isinstance(node, syntax.Function):
                namespace.values[name] = Function(node, namespace)
            else:
                namespace.values[name] = Struct(node, namespace) if isinstance(node, syntax.Struct) else node
        value = namespace.values[name]
        if value is _IN_PROGRESS:
            raise self.error(Code.NOT_STATIC, f"`{name}` is defined in terms of itself")
        if value is POISON:
            raise CompileError(namespace.errors) if namespace.errors else Poisoned
        return value

    def _define(self, namespace: Namespace, node: syntax.Const) -> None:
        """Every `const` is evaluated when its file is loaded, and so never inside a kernel."""
        namespace.values[node.name], value = _IN_PROGRESS, POISON
        try:
            with scoped(self, frame=Frame(namespace)), self.recovering(), self.at(node.value):
                subject = Subject(f"`{node.name}`", node.value.span)
                value = self.constant(conform(self, self.evaluate(node.value), node.annotation, subject))  # type: ignore[assignment]
        finally:
            namespace.values[node.name] = value

    def constant(self, value: object) -> object:
        check_static(self, value, Subject("this", self.span))
        return value

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Wraps a whole run of the checker, and at the end raises every error that was found."""
        with _DEEP_RECURSION:
            try:
                with self.recovering():
                    yield
            except LimitReached as limit:
                self.diagnostics += limit.args
            except RecursionError:
                self.diagnostics += self.limit_reached("this is nested too deeply to check").args
        self.diagnostics = distinct(self.diagnostics)
        if errors := [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error"]:
            raise CompileError(errors[: limits.REPORTED_ERRORS])


def distinct(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """An error in an unrolled loop, or in a function that is called twice, is reported once."""
    found: dict[object, Diagnostic] = {}
    for diagnostic in diagnostics:
        span = diagnostic.span
        note = diagnostic.severity == "note" and diagnostic.message
        found.setdefault((diagnostic.code, span.source, span.start, span.end, note), diagnostic)
    return list(found.values())


class _DeepRecursion:
    """Raises Python's recursion limit for as long as any thread is checking."""

    def __init__(self) -> None:
        self._lock, self._users, self._usual = threading.Lock(), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._usual = sys.getrecursionlimit()
                sys.setrecursionlimit(max(self._usual, _PYTHON_FRAMES))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                sys.setrecursionlimit(self._usual)


_DEEP_RECURSION = _DeepRecursion()
