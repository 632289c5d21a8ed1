"""Reads a kernel's signature, and binds arguments to it.

For `kernel k[T: float, BLOCK: int = next_pow2(N)](x: &T[M, N], starts: &i32[M + 1])`, an `f16` array of 3x100 gives
`T`, `M` and `N`. Then `starts` must have 4 elements, and `BLOCK` takes its default, 128.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from numbers import Integral, Real

import numpy as np

from tilewright.lang import limits, syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import did_you_mean, plural
from tilewright.lang.errors import CompileError, LaunchError, error
from tilewright.layouts.shapes import Shape, show
from tilewright.layouts.specs import Spec
from tilewright.semantic.checker.builtins import GLOBALS
from tilewright.semantic.checker.constants import evaluate_constant, evaluate_with
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.definitions import Argument, Binding, KernelDefinition, Signature, Static
from tilewright.semantic.checker.dimensions import DimensionSolver, Equation, checked_dimension
from tilewright.semantic.checker.values import (
    NOTHING,
    Builtin,
    DTypeSet,
    Function,
    Namespace,
    StaticKind,
    Typed,
    describe,
    is_int,
    spell,
)
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, F32, DType

__all__ = ["Argument", "Binding", "StaticKind", "Signature", "Static", "bind", "dimensions_of", "read_signature"]

SAMPLE_EXTENT = 1024
_SAMPLES: dict[StaticKind, object] = {
    StaticKind.INT: 64,
    StaticKind.BOOL: False,
    StaticKind.F32: 1.0,
    StaticKind.FN: GLOBALS["abs"],
}
_KINDS = "`int`, `bool`, `f32`, `layout`, `fn`, `dtype`, `float`, or dtypes such as `f16 | bf16`"


def _tensor_type(parameter: syntax.Parameter) -> syntax.Expr | None:
    annotation = parameter.annotation
    return annotation.target if isinstance(annotation, syntax.Reference) else annotation


def dimensions_of(kernel: syntax.Kernel, namespace: Namespace) -> tuple[str, ...]:
    """A kernel's dimensions: the names in its extents that are not otherwise defined."""
    taken = {parameter.name for parameter in (*kernel.statics, *kernel.parameters, *kernel.results)}
    types = [_tensor_type(parameter) for parameter in (*kernel.parameters, *kernel.results)]
    extents = [extent for kind in types if isinstance(kind, syntax.Subscript) for extent in kind.indices]
    called = {node.callee for extent in extents for node in extent.walk() if isinstance(node, syntax.Call)}
    bases = {node.base for extent in extents for node in extent.walk() if isinstance(node, syntax.Attribute)}
    names = (node.name for node in syntax.names_in(*extents) if node not in called and node not in bases)
    return tuple(dict.fromkeys(name for name in names if name not in taken and not namespace.defines(name)))


def read_signature(cx: Context, kernel: syntax.Kernel) -> Signature:
    statics, arguments = [], []
    for parameter in kernel.statics:
        with cx.recovering():
            statics.append(_read_static(cx, parameter))
    for parameter in (*kernel.parameters, *kernel.results):
        with cx.recovering():
            arguments.append(_read_argument(cx, parameter, parameter in kernel.results))
    inputs, results = (tuple(x for x in arguments if x.is_result == wanted) for wanted in (False, True))
    return Signature(tuple(statics), inputs, results, dimensions_of(kernel, cx.frame.namespace))


def _read_static(cx: Context, node: syntax.Parameter) -> Static:
    if node.annotation is None or node.mutable:
        message = f"`{node.name}` cannot be `mut`" if node.mutable else f"`{node.name}` needs a kind"
        raise cx.error(Code.SIGNATURE, message, node, help=f"write `{node.name}: KIND`, with {_KINDS}")
    found = cx.evaluate(node.annotation)
    kind = StaticKind.BOOL if found is BOOL else StaticKind.F32 if found is F32 else found
    dtypes = kind.members if isinstance(kind, DTypeSet) else (kind,) if isinstance(kind, DType) else ()
    if not dtypes and not isinstance(kind, StaticKind):
        raise cx.error(Code.SIGNATURE, f"{describe(found)} is not a kind", node.annotation, help=f"write {_KINDS}")
    default = node.default.span.text if node.default else None
    kind = kind if isinstance(kind, StaticKind) else StaticKind.DTYPE
    return Static(node.name, kind, dtypes, default, node.annotation.span.text, node)


def _read_argument(cx: Context, node: syntax.Parameter, is_result: bool) -> Argument:
    def error(message: str, help: str | None = None) -> CompileError:
        return cx.error(Code.SIGNATURE, message, node, help=help)

    name, annotation, kind = node.name, node.annotation, _tensor_type(node)
    if annotation is None or kind is None:
        raise error(f"`{name}` needs a type", f"write `{name}: {'' if is_result else '&'}f32[N]`, say")
    if node.mutable:
        raise error("a kernel's parameter cannot be `mut`", f"for a writable tensor, write `{name}: &mut ...`")
    reference = annotation if isinstance(annotation, syntax.Reference) else None
    dtype, extents = (kind.base, kind.indices) if isinstance(kind, syntax.Subscript) else (kind, ())
    if is_result and reference:
        raise error("a result has no `&`: the launcher allocates it", f"write `{name}: {kind.span.text}`")
    if extents and not is_result and not reference:
        raise error("a tensor is passed by reference", f"write `{name}: &{kind.span.text}`")
    if not isinstance(dtype, (syntax.Name, syntax.Attribute, syntax.Conditional, syntax.Call)):
        raise error(f"`{annotation.span.text}` is not a tensor or a scalar", "only a tensor can be optional")
    if isinstance(dtype, syntax.Name) and dtype.name in ("int", "float"):
        raise error(f"`{name}` needs a dtype", f"write `{'i64' if dtype.name == 'int' else 'f32'}`")
    if len(extents) > limits.TILE_RANK:
        raise cx.error(Code.LIMIT, f"a tensor has at most {limits.TILE_RANK} axes", node)
    is_none = isinstance(node.default, syntax.Literal) and node.default.value is None
    optional = bool(reference and reference.optional)
    if reference and node.default and not (is_none and optional):
        raise error("only an optional tensor has a default, `None`", f"write `{name}: &{kind.span.text} | None = None`")
    mutable = is_result or bool(reference and reference.mutable)
    default = node.default.span.text if node.default else None
    is_tensor = is_result or reference is not None
    return Argument(name, is_tensor, mutable, optional, is_result, default, annotation.span.text, dtype, extents, node)


def bind(
    kernel: KernelDefinition,
    statics: Mapping[str, object],
    tensors: Mapping[str, tuple[DType, Shape] | None],
    dimensions: Mapping[str, int] | None = None,
    sample: bool = False,
) -> Binding:
    """Binds the compile-time parameters, and every dimension that the tensors give. A mismatch is a `LaunchError`.

    `statics` are values or source text. A tensor that is missing from `tensors` is not known, or if optional, absent.
    `dimensions` may also hold the integer scalar arguments, for the extents that mention one. With `sample`, what is
    needed and not known gets a sample value.
    """
    solver = _Solver(kernel, tensors)
    solver.take_statics(statics)
    for name, size in (dimensions or {}).items():
        solver.take_dimension(name, size)
    solver.solve(sample)
    solver.check()
    signature, known = kernel.signature, solver.known
    absent = frozenset(x.name for x in signature.arguments if x.optional and tensors.get(x.name) is None)
    sizes = {name: extent for name in signature.dimensions if is_int(extent := known.get(name))}
    return Binding({x.name: known[x.name] for x in signature.statics}, absent, sizes, tuple(solver.sampled))


class _Solver(DimensionSolver[syntax.Expr]):
    def __init__(self, kernel: KernelDefinition, tensors: Mapping[str, tuple[DType, Shape] | None]) -> None:
        self.kernel, signature = kernel, kernel.signature
        self.statics = {static.name: static for static in signature.statics}
        self.scalars = {argument.name for argument in signature.arguments if not argument.is_tensor}
        self.variables = {*self.statics, *signature.dimensions, *self.scalars}
        self.known: dict[str, object] = {}
        self.origins: dict[str, str] = {}
        self.sampled: list[str] = []
        self.given: list[tuple[Argument, DType, Shape]] = []
        for argument in (*signature.arguments, *signature.results):
            if tensor := tensors.get(argument.name):
                self.given.append((argument, tensor[0], tuple(map(int, tensor[1]))))
            elif argument.name in tensors and argument.is_tensor and not (argument.optional or argument.is_result):
                raise LaunchError(f"`{argument.name}` is not optional: it must be `{argument.annotation}`, and is None")
        for argument, _, shape in self.given:
            if len(shape) != argument.rank:
                wanted = f"`{argument.annotation}`, with {plural(argument.rank, 'dimension')}"
                raise LaunchError(f"`{argument.name}` must be {wanted}, and has the shape {show(shape)}")

    def take_statics(self, statics: Mapping[str, object]) -> None:
        for name, value in statics.items():
            if name not in self.statics:
                hint = did_you_mean(name, self.statics) or f"it has {', '.join(self.statics) or 'none'}"
                raise LaunchError(f"`{self.kernel.name}` has no compile-time parameter `{name}`; {hint}")
            if isinstance(value, str):
                try:
                    value = evaluate_constant(value, self.kernel.namespace)
                except CompileError as error:
                    first = error.diagnostics[0]
                    hint = f"; {first.help}" if first.help else ""
                    raise LaunchError(f"`{name}` cannot be `{value}`: {first.message}{hint}") from None
            self._assign(name, value, "as given")

    def take_dimension(self, name: str, size: int) -> None:
        if name not in self.variables or name in self.statics:
            hint = (
                did_you_mean(name, self.variables) or f"it has {', '.join(self.kernel.signature.dimensions) or 'none'}"
            )
            raise LaunchError(f"`{self.kernel.name}` has no dimension `{name}`; {hint}")
        if name not in self.scalars:
            size = checked_dimension(name, size)
        self._assign(name, int(size) if isinstance(size, Integral) else size, "as given")

    def _assign(self, name: str, value: object, origin: str) -> None:
        if static := self.statics.get(name):
            if (checked := _of_kind(static, value)) is NOTHING:
                shown = spell(value) if isinstance(value, (int, float, DType, Spec, Function)) else reprlib.repr(value)
                raise LaunchError(f"`{name}` must be `{static.annotation}`, and is `{shown}` ({origin})")
            value = checked
        self.known[name], self.origins[name] = value, origin

    def unknowns(self, node: syntax.Expr) -> list[str]:
        names = [node.name] if isinstance(node, syntax.Name) else (name.name for name in syntax.names_in(node))
        return list(dict.fromkeys(name for name in names if name in self.variables and name not in self.known))

    def evaluate(self, node: syntax.Expr, guess: Mapping[str, int] | None = None) -> object:
        if isinstance(node, syntax.Name) and node.name in self.known:
            return self.known[node.name]
        floats = {x: Typed(v, F32) for x, v in self.known.items() if x in self.statics and isinstance(v, float)}
        return evaluate_with(node, self.kernel.namespace, {**self.known, **floats, **(guess or {})})

    def _uses(self) -> Iterator[tuple[syntax.Expr, object, str]]:
        """Each expression of the signature whose value a tensor gives, with that value and where it comes from."""
        for argument, dtype, shape in self.given:
            yield argument.dtype, dtype, f"from `{argument.name}`"
            for axis, (node, extent) in enumerate(zip(argument.extents, shape)):
                yield node, extent, f"from axis {axis} of `{argument.name}`"

    def solve(self, sample: bool) -> None:
        for node, value, origin in self._uses():
            if isinstance(node, syntax.Name) and self.unknowns(node) and node.name not in self.scalars:
                self._assign(node.name, value, origin)
        while self._solve_an_extent() or self._take_a_default() or (sample and self._sample()):
            pass
        for static in self.statics.values():
            if static.name not in self.known:
                needs = self.unknowns(static.node.default) if static.node.default else []
                why = f": its default, `{static.default}`, depends on `{needs[0]}`, which is not known" if needs else ""
                raise LaunchError(f"`{self.kernel.name}` needs a value for `{static.name}`{why}")

    def _solve_an_extent(self) -> bool:
        """Solves for one name, from the extents in which it is the only unknown. Returns whether it found one."""
        equations = [Equation(node, size, origin) for node, size, origin in self._uses() if is_int(size)]
        unknowns = (self.unknowns(equation.extent) for equation in equations)
        for name in dict.fromkeys(names[0] for names in unknowns if len(names) == 1 and names[0] not in self.scalars):
            default = self.statics[name].node.default if name in self.statics else None
            preferred = self.evaluate(default) if default and not self.unknowns(default) else None
            match self.best_guess(name, equations, preferred):
                case guess, [satisfied, *_]:
                    self._assign(name, guess, satisfied.origin)
                    return True
        return False

    def _take_a_default(self) -> bool:
        for name, static in self.statics.items():
            if name not in self.known and (default := static.node.default) and not self.unknowns(default):
                value = self.evaluate(default)
                if _of_kind(static, value) is NOTHING:
                    message = f"`{name}` must be `{static.annotation}`, and its default is {describe(value)}"
                    raise error(Code.PARAMETER, message, default.span)
                self._assign(name, value, "by default")
                return True
        return False

    def _sample(self) -> bool:
        for static in (static for name, static in self.statics.items() if name not in self.known):
            samples: dict[str, object] = {}
            if static.node.default:
                samples = {x: SAMPLE_EXTENT for x in self.unknowns(static.node.default) if x not in self.statics}
            elif static.dtypes:
                samples = {static.name: F32 if F32 in static.dtypes else static.dtypes[0]}
            elif static.kind in _SAMPLES:
                samples = {static.name: _SAMPLES[static.kind]}
            for name, value in samples.items():
                self._assign(name, value, "a sample")
                self.sampled.append(name)
                return True
        return False

    def check(self) -> None:
        for argument, dtype, shape in self.given:
            wanted = None if self.unknowns(argument.dtype) else self.evaluate(argument.dtype)
            if isinstance(wanted, DType) and wanted is not dtype:
                raise LaunchError(f"`{argument.name}` must be `{wanted}`, and is `{dtype}`{self._why(argument.dtype)}")
            for axis, (node, extent) in enumerate(zip(argument.extents, shape)):
                found = f"`{argument.name}` is `{argument.annotation}` and has the shape {show(shape)}"
                if unknowns := self.unknowns(node):
                    if self.scalars.isdisjoint(unknowns):
                        names = " and ".join(f"`{name}`" for name in unknowns)
                        raise LaunchError(f"{found}, and {names} cannot be found from `{node.span.text}` = {extent}")
                elif is_int(wanted := self.evaluate(node)) and wanted != extent:
                    raise LaunchError(f"{found}, but axis {axis} must be {wanted}{self._why(node)}")

    def _why(self, node: syntax.Expr) -> str:
        names = dict.fromkeys(name.name for name in syntax.names_in(node) if name.name in self.known)
        reasons = [f"`{name}` is {spell(self.known[name])}, {self.origins[name]}" for name in names]
        return ": " + "; ".join(reasons) if reasons else ""


def fits_kind(static: Static, value: object) -> bool:
    return _of_kind(static, value) is not NOTHING


def _of_kind(static: Static, value: object) -> object:
    """The value as the parameter holds it, or `NOTHING` if it is of another kind."""
    is_bool = isinstance(value, (bool, np.bool_))
    match static.kind:
        case StaticKind.INT if isinstance(value, Integral) and not is_bool:
            return int(value) if int(value).bit_length() <= limits.CONSTANT_BITS else NOTHING
        case StaticKind.BOOL if is_bool or (isinstance(value, Integral) and value in (0, 1)):
            return bool(value)
        case StaticKind.F32 if isinstance(value, Real) and not is_bool:
            return float(numerics.from_number(int(value) if isinstance(value, Integral) else float(value), F32))
        case StaticKind.DTYPE if isinstance(value, DType) and value in static.dtypes:
            return value
        case StaticKind.LAYOUT if isinstance(value, Spec | None):
            return value
        case StaticKind.FN if isinstance(value, Function | Builtin | None):
            return value
    return NOTHING
