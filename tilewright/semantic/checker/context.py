"""The state of one run of the checker: variables, the region being filled, and the errors found so far."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

from tilewright.lang import limits, syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError, error
from tilewright.lang.source import Span
from tilewright.layouts.shapes import LARGEST_REPEAT, LayoutError, Shape, is_extent, show
from tilewright.semantic.checker.values import NOTHING, DeferredError, Namespace, spell
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.ops import Role
from tilewright.semantic.ir.program import Parameter, Requirement
from tilewright.semantic.ir.size_expressions import Expression
from tilewright.targets import DEFAULT_TARGET, Feature, Target, advice_on_targets

_Op = TypeVar("_Op", bound=Op)

# `break`, `continue` and `return` are assignments to these hidden variables, so they merge like any others.
STOPPED = "$stopped"
"""The rest of the loop body, or outside a loop the rest of the function, is skipped."""
BROKE = "$broke"
"""The innermost loop runs no further iteration."""
RETURNED = "$returned"
RESULT = "$result"
FLAGS = (STOPPED, BROKE, RETURNED)


class Poisoned(Exception):
    """Abandons a statement that depends on an error which has already been reported."""


class NotConstant(Exception):
    """Abandons the attempt to run a `while` at compile time."""


class LimitReached(Exception):
    """Abandons the whole check, as a limit has been reached. It holds the diagnostic."""


@contextmanager
def scoped(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes of the owner inside the block, and restores them however it ends."""
    outer = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(outer)


class Frame:
    """The variables of one kernel, or of one call."""

    def __init__(self, namespace: Namespace, caller: Span | None = None, mutable: Iterable[str] = ()) -> None:
        self.namespace, self.caller = namespace, caller
        self.mutable = frozenset(mutable)
        """The `mut` parameters, which still matter after a `return`."""
        self.static_names: frozenset[str] = frozenset()
        """The compile-time parameters, which matching an argument to its annotation may bind."""
        self.variables: dict[str, object] = dict.fromkeys(FLAGS, False)
        self.assigned_at: dict[str, Span] = {}
        self.partial: dict[str, DeferredError] = {}
        """Variables that are valid for the rest of this iteration, but not on the paths that left it early."""
        self._journals: list[dict[str, object]] = []

    def __getitem__(self, name: str) -> object:
        return self.variables.get(name, NOTHING)

    def __setitem__(self, name: str, value: object) -> None:
        if self._journals:
            self._journals[-1].setdefault(name, self[name])
        self.variables[name] = value

    def update(self, changes: Mapping[str, object]) -> None:
        for name, value in changes.items():
            self[name] = value

    @contextmanager
    def trial(self) -> Iterator[dict[str, object]]:
        """Rolls back the assignments made inside, and records them in the dictionary. No other variable is copied."""
        changes: dict[str, object] = {}
        self._journals.append({})
        try:
            yield changes
        finally:
            for name, old in self._journals.pop().items():
                changes[name], self.variables[name] = self.variables[name], old


@dataclass
class LaunchSettings:
    grid: tuple[Expression, Expression, Expression] = (1, 1, 1)
    warps: int = 4
    cluster: tuple[int, int, int] = (1, 1, 1)
    resident: bool = False
    overlap: bool = False
    span: Span | None = None
    """The location of the `launch` statement, once it has been checked."""


@dataclass
class CarryState:
    """The state of the search for loop-carried values and their dtypes, which `carries.py` explains."""

    weak: set[Value] = field(default_factory=set)
    """Run-time scalars that stand in for untyped numbers."""
    adaptations: int = 0
    """How often a weak value was converted to another dtype."""
    depth: int = 0
    """How many of the enclosing loops carry weak values."""
    hints: dict[Hashable, Any] = field(default_factory=dict)
    path: Hashable = None
    """The calls and unrolled iterations that led here. It is part of each key of `hints`."""


class Context(ABC):
    def __init__(self, namespace: Namespace, node: syntax.Node, target: Target | None) -> None:
        self.target = target
        """None while a constant is evaluated, outside any kernel."""
        self.chip = target or DEFAULT_TARGET
        """The target whose limits apply. A constant outside any kernel is held to those of the default."""
        self.frame, self.node = Frame(namespace), node
        self.body = self.region = Region()
        self.diagnostics: list[Diagnostic] = []
        self.argument_nodes: Mapping[str, syntax.Node] = {}
        """The syntax of each argument of the builtin being called, by parameter name."""
        self.launch = LaunchSettings()
        self.role: Role | None = None
        self.host_names: dict[Value, str] = {}
        self.declared_at: dict[Value, Span] = {}
        """Where each tensor is declared."""
        self.requirements: list[Requirement] = []
        self.scratch: list[Parameter] = []
        self.carry = CarryState()
        self.literal_choices: dict[Value, tuple[int | float, ...]] = {}
        """Scalars that a branch selected from these literals. A later merge may still change their dtype."""
        self.in_combiner = self.constants_only = False
        self.steps = self.region_depth = self.loop_depth = self.call_depth = 0
        self.unrolled = 1
        """The product of the iteration counts of the unrolled loops around this point."""

    @abstractmethod
    def evaluate(self, node: syntax.Expr) -> object: ...

    @abstractmethod
    def run(self, block: syntax.Block) -> None: ...

    @abstractmethod
    def assign(self, target: syntax.Expr, value: object) -> None: ...

    @abstractmethod
    def call(self, callee: object, arguments: Sequence[object]) -> object: ...

    @abstractmethod
    def declared(self, namespace: Namespace, name: str) -> object:
        """The value of a file's declaration."""

    @abstractmethod
    def constant(self, value: object) -> object:
        """Returns the value, after checking that every part of it is known at compile time."""

    @property
    def span(self) -> Span:
        return self.span_of(self.node)

    def span_of(self, node: syntax.Node) -> Span:
        span, caller = node.span, self.frame.caller
        return span if caller is None else Span(span.source, span.start, span.end, caller)

    @property
    def warps(self) -> int:
        return (self.role and self.role.warps) or self.launch.warps

    def error(
        self,
        code: Code,
        message: str,
        at: syntax.Node | str | None = None,
        label: str = "",
        *,
        related: Iterable[Label] = (),
        help: str | None = None,
    ) -> CompileError:
        """`at` is a node, or a parameter of the builtin being called. It defaults to the current node."""
        node = self.argument_nodes.get(at) if isinstance(at, str) else at
        return error(code, message, self.span_of(node or self.node), label, related=related, help=help)

    def text_of(self, parameter: str, otherwise: str = "x") -> str:
        """What the user wrote for an argument of the builtin being called, if it is short enough to quote."""
        return quotable(self.argument_nodes.get(parameter), otherwise)

    def limit_reached(self, message: str, help: str | None = None) -> LimitReached:
        return LimitReached(*self.error(Code.LIMIT, message, help=help).diagnostics)

    def step(self, count: int = 1, help: str | None = None) -> None:
        self.steps += count
        if self.steps > limits.CHECKED_STEPS:
            raise self.too_long(help)

    def too_long(self, help: str | None = None) -> LimitReached:
        message = f"after inlining and unrolling, this comes to more than {limits.CHECKED_STEPS:,} steps"
        return self.limit_reached(message, help or "use `range` in place of `static_range` or recursion")

    def need(self, feature: Feature, what: str) -> None:
        self.need_target(lambda target: target.has(feature), what)

    def need_target(self, suits: Callable[[Target], bool], what: str, instead: str = "") -> None:
        if self.target and not suits(self.target):
            message = f"{what} is not available on {self.target.name}"
            raise self.error(Code.TARGET, message, help=advice_on_targets(self.target, suits, instead))

    def check_shape(self, shape: Shape, at: str | None = None) -> Shape:
        """Makes sure that a tile can have this shape."""
        if len(shape) > limits.TILE_RANK:
            raise self.error(Code.LIMIT, f"a tile has at most {limits.TILE_RANK} axes, and this has {len(shape)}", at)
        most = min(limits.TILE_ELEMENTS, limits.ELEMENTS_PER_THREAD * self.chip.lanes * self.warps)
        if shape and min(shape) > 0 and prod(shape) > most:
            message = f"a tile of {spell(shape)} has {spell(prod(shape))} elements, and the limit here is {most}"
            help = f"each thread holds at most {limits.ELEMENTS_PER_THREAD:,}: loop over smaller tiles"
            raise self.error(Code.LIMIT, message, at, help=help)
        for extent in shape:
            if not is_extent(extent):
                message = f"a tile cannot have the extent {spell(extent)}"
                raise self.error(Code.EXTENT, message, at, f"of shape {spell(shape)}", help=_extent_help(extent))
        return shape

    def elements_in(self, extents: Sequence[int]) -> int:
        return prod(extents)

    def emit(self, op: _Op) -> _Op:
        if self.constants_only:
            raise NotConstant
        self.step()
        for result in op.results:
            if result.is_tile:
                self.check_shape(result.shape)
        self.region.ops.append(op)
        return op

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        if self.constants_only:
            raise NotConstant
        if self.region_depth > limits.NESTING:
            raise self.limit_reached(f"after inlining, blocks are nested more than {limits.NESTING} deep here")
        with scoped(self, region=region, region_depth=self.region_depth + 1):
            yield region

    def at(self, node: syntax.Node) -> AbstractContextManager[None]:
        return scoped(self, node=node)

    @contextmanager
    def layout_errors(self, at: str | None = None, prefix: str = "") -> Iterator[None]:
        """Reports a `LayoutError` as an error in the user's program."""
        try:
            yield
        except LayoutError as reason:
            raise self.error(Code.LAYOUT, f"{prefix}{reason}", at) from None

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Records an error, and continues after the block."""
        try:
            yield
        except CompileError as error:
            self.diagnostics += error.diagnostics
        except Poisoned:
            pass


def quotable(node: syntax.Node | None, otherwise: str) -> str:
    """What the user wrote, if it is short enough to quote."""
    if node is None or node.span.source.builtin:
        return otherwise
    return text if len(text := node.span.text) <= 40 and "\n" not in text else otherwise


def as_operand(node: syntax.Node | None, otherwise: str) -> str:
    """Like `quotable`, but in parentheses where an index or a method call after it would need them."""
    text = quotable(node, otherwise)
    tight = text == otherwise or isinstance(node, (syntax.Name, syntax.Call, syntax.Subscript, syntax.Attribute))
    return text if tight else f"({text})"


def _extent_help(extent: int) -> str:
    if extent <= 0:
        return "an extent is at least 1"
    spare = max(0, extent.bit_length() - LARGEST_REPEAT.bit_length())
    nearest = show(n << spare for n in (extent >> spare, (extent >> spare) + 1))[1:-1].replace(",", " and")
    return f"an extent is m * 2**k with m odd and at most {LARGEST_REPEAT}; the nearest are {nearest}"
