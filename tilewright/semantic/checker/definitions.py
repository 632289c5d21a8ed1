"""A kernel as its callers see it: its signature, and one choice of its compile-time parameters."""

from __future__ import annotations

import hashlib
from dataclasses import field

from tilewright.lang import syntax
from tilewright.lang.records import identity_record, record
from tilewright.lang.source import Span
from tilewright.semantic.checker.values import Function, Namespace, StaticKind, spell
from tilewright.semantic.ir.dtypes import DType


@record
class Static:
    """A compile-time parameter."""

    name: str
    kind: StaticKind
    dtypes: tuple[DType, ...]
    """The dtypes that a parameter of kind `DTYPE` allows."""
    default: str | None
    """As source text."""
    annotation: str
    node: syntax.Parameter = field(repr=False)


@record
class Argument:
    """A tensor, a run-time scalar or a result."""

    name: str
    is_tensor: bool
    mutable: bool
    optional: bool
    is_result: bool
    default: str | None
    """The default as source text. For a result, it is the value that the launcher fills it with."""
    annotation: str
    dtype: syntax.Expr = field(repr=False)
    extents: tuple[syntax.Expr, ...] = field(repr=False)
    node: syntax.Parameter = field(repr=False)

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def has_default(self) -> bool:
        return self.default is not None


@record
class Signature:
    statics: tuple[Static, ...]
    arguments: tuple[Argument, ...]
    results: tuple[Argument, ...]
    dimensions: tuple[str, ...]
    """The run-time sizes, in order of first mention."""

    def __str__(self) -> str:
        def listed(items: tuple[Static, ...] | tuple[Argument, ...]) -> str:
            return ", ".join(f"{x.name}: {x.annotation}" + (f" = {x.default}" if x.default else "") for x in items)

        statics = f"[{listed(self.statics)}]" if self.statics else ""
        return f"{statics}({listed(self.arguments)})" + (f" -> ({listed(self.results)})" if self.results else "")


Candidate = dict[str, int | float | str]
"""Values for some compile-time parameters: numbers, or source text."""


@identity_record
class KernelDefinition:
    name: str
    doc: str | None
    span: Span
    signature: Signature
    node: syntax.Kernel = field(repr=False)
    namespace: Namespace = field(repr=False)
    candidates: tuple[Candidate, ...] = ()


@record
class Binding:
    statics: dict[str, object]
    """Every compile-time parameter: an `int`, a `bool`, a `float`, a `DType`, a layout `Spec` or a function."""
    absent: frozenset[str] = frozenset()
    """The optional tensors that are left out."""
    dimensions: dict[str, int] = field(default_factory=dict)
    """The dimensions whose sizes are known. The program does not depend on them."""
    sampled: tuple[str, ...] = ()
    """The dimensions and compile-time parameters whose values are samples."""

    @property
    def texts(self) -> dict[str, str]:
        """The compile-time parameters as source text."""
        return {name: spell(value) for name, value in self.statics.items()}

    @property
    def key(self) -> tuple[tuple[str, str], ...]:
        """A key that is equal, in any process, for bindings that give the same program."""
        statics = ((name, _identity(value)) for name, value in self.statics.items())
        return (*statics, *((name, "None") for name in sorted(self.absent)))


def _identity(value: object) -> str:
    if not isinstance(value, Function):
        return str(value) if isinstance(value, int) else spell(value)
    # Two modules may each have a function of this name.
    span = value.node.span
    digest = hashlib.sha256(f"{span.start}:{span.source.text}".encode()).hexdigest()[:12]
    return f"{value.node.name}@{digest}" + "".join(f"[{_identity(item)}]" for _, item in value.statics)
