"""Evaluates constant expressions outside any kernel."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.lang import syntax
from tilewright.lang.errors import CompileError
from tilewright.lang.parser import parse_expression
from tilewright.lang.source import Source
from tilewright.semantic.checker.interpreter import Interpreter
from tilewright.semantic.checker.names import Resolver
from tilewright.semantic.checker.values import Namespace, Typed


def evaluate_constant(text: str, namespace: Namespace | None = None) -> object:
    """The value of a closed expression, which may use the names of a module. Raises `CompileError` if invalid."""
    source = Source.of(text.strip(), "<expression>")
    node, namespace = parse_expression(source), namespace or Namespace(source)
    resolver = Resolver(namespace)
    resolver.resolve([node], set())
    if resolver.errors:
        raise CompileError(resolver.errors)
    return evaluate_with(node, namespace, {})


def evaluate_with(node: syntax.Expr, namespace: Namespace, variables: Mapping[str, object]) -> object:
    """A typed constant comes back as a plain number."""
    cx = Interpreter(namespace, node, None)
    cx.frame.update(variables)
    with cx.checking():
        value = cx.constant(cx.evaluate(node))
    return value.value if isinstance(value, Typed) else value
