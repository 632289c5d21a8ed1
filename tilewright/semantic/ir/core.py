"""The tile IR: typed, structured SSA. The ops themselves are in `ops/`.

An op is a dataclass. Its operands are the `Value`s in its fields, found through tuples and `Part`s such as views, and
its regions are the `Region`s found in the same way. So passes can walk and rewrite ops that they have never heard of.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_args, get_type_hints

from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Shape
from tilewright.layouts.tensor_memory import TmemLayout
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.types import Tile, Type


@record
class Reason:
    """Why a value has its layout."""

    text: str
    span: Span | None = None
    """The location of the op that fixed, offered or propagated the layout."""
    fixed: bool = False
    candidates: int = 1
    """How many layouts were compared."""


@dataclass(eq=False, repr=False)
class Value:
    type: Type
    name: str | None = None
    """The user's name for it."""
    producer: Op | None = None
    """None for a region's argument."""
    layout: RegisterLayout | None = None
    """The layout of a tile with axes, once inferred. It is always canonical."""
    shared_layout: SharedLayout | None = None
    """The layout of a buffer in shared memory, once inferred."""
    tmem_layout: TmemLayout | None = None
    """The layout of a buffer in tensor memory, once inferred."""
    pending: bool = False
    """A `wgmma` may still be writing it. Such a value is only chained, carried or waited for."""
    why: Reason | None = None
    """The reason for its layout, which is set together with the layout."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.type, Tile) and not self.shape

    @property
    def is_tile(self) -> bool:
        """In registers, with at least one axis."""
        return isinstance(self.type, Tile) and bool(self.shape)

    def __repr__(self) -> str:
        return f"<{self.name or type(self.producer).__name__}: {self.type}>"


@dataclass(eq=False)
class Region:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op in it at any depth, in program order, each before those inside it."""
        stack = self.ops[::-1]
        while stack:
            yield (current := stack.pop())
            if _REGION_FIELDS[type(current)]:
                for region in reversed(current.regions):
                    stack.extend(reversed(region.ops))

    def regions(self) -> Iterator[Region]:
        """This region and all inside it."""
        yield self
        for inner in self.walk():
            if _REGION_FIELDS[type(inner)]:
                yield from inner.regions

    def local_values(self) -> set[Value]:
        return {*self.arguments, *(result for inner in self.ops for result in inner.results)}

    def substitute(self, mapping: Mapping[Value, Value]) -> None:
        """Replaces uses, at any depth. A replacement that is itself replaced is followed."""

        def follow(value: Value) -> Value:
            while value in mapping:
                value = mapping[value]
            return value

        for region in self.regions() if mapping else ():
            region.results = list(map(follow, region.results))
            for inner in region.ops:
                if not mapping.keys().isdisjoint(inner.operands):
                    inner.map_operands(follow)


@record
class Part:
    """An immutable group of operands or regions in a field of an op."""

    @cached_property
    def _operands(self) -> list[Value]:
        return _operands_of(self)


@dataclass(eq=False, repr=False)
class Op:
    name: ClassVar[str]
    """The op's name in the printed IR."""
    pure: ClassVar[bool] = False
    """Its results depend on its operands alone, and it does nothing else. Its regions are pure too."""
    rematerializable: ClassVar[bool] = False
    """When its tile operands can be recomputed in any layout, so can its result."""
    portable: ClassVar[bool] = False
    """It needs no GPU, so the CPU back end compiles it."""

    span: Span = field(kw_only=True)
    results: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.results = [Value(kind, producer=self) for kind in self.result_types()]

    def result_types(self) -> Sequence[Type]:
        return ()

    def verify(self) -> None:
        """Asserts what the checker and the passes must have made sure of."""

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def operands(self) -> list[Value]:
        """The operands, in the order of the fields. Values that only its regions use are not included."""
        return _operands_of(self)

    @property
    def is_pure_scalar(self) -> bool:
        return self.pure and all(x.is_scalar for x in (*self.operands, *self.results))

    @property
    def controls(self) -> list[Value]:
        """The values that decide what it does. A loop's carried values only pass through it."""
        return self.operands

    @property
    def regions(self) -> list[Region]:
        return _add_regions(self, []) if _REGION_FIELDS[type(self)] else []

    def map_operands(self, function: Callable[[Value], Value]) -> None:
        """Calls the function on each operand in turn, and puts what it returns in that place."""
        _map_fields(self, _VALUE_FIELDS, function)

    def clone(self, mapping: MutableMapping[Value, Value]) -> Op:
        """A deep copy that uses the mapped operands. Its results, and all defined inside it, join the mapping."""
        cloned = copy(self)
        _map_fields(cloned, _VALUE_FIELDS, lambda value: mapping.get(value, value))
        _map_fields(cloned, _REGION_FIELDS, lambda region: clone_region(region, mapping))
        cloned.results = [replace(value, producer=cloned) for value in self.results]
        mapping.update(zip(self.results, cloned.results))
        return cloned

    def __repr__(self) -> str:
        return f"{self.results} = {type(self).__name__}({self.operands}) at {self.span}"


OPS: list[type[Op]] = []
_OpClass = TypeVar("_OpClass", bound=type[Op])
_Item = TypeVar("_Item")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def op(
    name: str, *, pure: bool = False, rematerializable: bool = False, portable: bool = False
) -> Callable[[_OpClass], _OpClass]:
    def declare(kind: _OpClass) -> _OpClass:
        kind.name, kind.pure, kind.rematerializable, kind.portable = name, pure, rematerializable, portable
        OPS.append(kind)
        kind.__doc__ = kind.__doc__ or name  # `dataclass` would take its time to make one up
        return dataclass(eq=False, repr=False)(kind)  # type: ignore[return-value]

    return declare


def clone_region(region: Region, mapping: MutableMapping[Value, Value]) -> Region:
    arguments = [replace(value) for value in region.arguments]
    mapping.update(zip(region.arguments, arguments))
    ops = [inner.clone(mapping) for inner in region.ops]
    return Region(arguments, ops, [mapping.get(value, value) for value in region.results])


def captured(region: Region) -> list[Value]:
    """The values that a region uses and does not define, in order of first use."""
    defined: set[Value] = set()
    used: dict[Value, None] = {}
    for inner in region.regions():
        defined.update(inner.arguments, *(each.results for each in inner.ops))
        used.update(dict.fromkeys([*(value for each in inner.ops for value in each.operands), *inner.results]))
    return [value for value in used if value not in defined]


def needed_by(op: Op) -> list[Value]:
    """The operands, and the outer values that its regions use."""
    return [*op.operands, *(value for region in op.regions for value in captured(region))]


def reachable(roots: Iterable[_Item], edges: Mapping[_Item, Iterable[_Item]]) -> set[_Item]:
    """The roots, and every node that the edges lead to from them."""
    found, stack = set[_Item](), list(roots)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += edges.get(node, ())
    return found


def slice_within(ops: Iterable[Op], values: Iterable[Value]) -> set[Value]:
    """The values, and all that they are computed from by these ops."""
    return reachable(values, {value: needed_by(op) for op in ops for value in op.results})


def types_of(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.name not in ("span", "results"))


field_names: Callable[[Any], tuple[str, ...]] = cache(_field_names)
_type_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class _FieldsHolding(dict[type, tuple[str, ...]]):
    """For each class, the fields whose declared type includes one kind, through tuples, unions and `Part`s."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __missing__(self, owner: type) -> tuple[str, ...]:
        hints = _type_hints(owner)
        return self.setdefault(owner, tuple(name for name in field_names(owner) if self._holds(hints[name])))

    def _holds(self, declared: Any) -> bool:
        if isinstance(declared, type) and issubclass(declared, Part):
            return bool(self[declared])
        return declared is self.kind or any(map(self._holds, get_args(declared)))


_VALUE_FIELDS, _REGION_FIELDS = _FieldsHolding(Value), _FieldsHolding(Region)


def _operands_of(owner: Op | Part) -> list[Value]:
    found: list[Value] = []
    for name in _VALUE_FIELDS[type(owner)]:
        _add_operands(getattr(owner, name), found)
    return found


def _add_operands(item: object, found: list[Value]) -> None:
    if type(item) is Value:
        found.append(item)
    elif type(item) is tuple:
        for child in item:
            _add_operands(child, found)
    elif isinstance(item, Part):
        found += item._operands


def _add_regions(item: object, found: list[Region]) -> list[Region]:
    if type(item) is Region:
        found.append(item)
    elif type(item) is tuple:
        for child in item:
            _add_regions(child, found)
    elif isinstance(item, (Op, Part)):
        for name in _REGION_FIELDS[type(item)]:
            _add_regions(getattr(item, name), found)
    return found


def _map_fields(owner: Op, holding: _FieldsHolding, function: Callable[[_Item], _Item]) -> None:
    for name in holding[type(owner)]:
        setattr(owner, name, map_items(getattr(owner, name), holding.kind, function))


def map_items(item: Any, kind: type[_Item], function: Callable[[_Item], _Item]) -> Any:
    """A copy of a field with each item of that kind replaced."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, tuple):
        return tuple(map_items(child, kind, function) for child in item)
    if isinstance(item, Part):
        old = {name: getattr(item, name) for name in field_names(type(item))}
        new = {name: map_items(child, kind, function) for name, child in old.items()}
        return item if new == old else replace(item, **new)
    return item
