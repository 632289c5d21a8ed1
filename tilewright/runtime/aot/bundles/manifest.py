"""Writes a bundle's manifest: everything needed to launch a build, as JSON. docs/shipping.md specifies it.

`entries` reads it back. Each field is named on purpose: unlike the compiler's records, a version is fixed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright.lang import syntax
from tilewright.lang.errors import CompileError, LaunchError
from tilewright.lang.syntax import names_in
from tilewright.runtime.aot.bundles.configs import Config
from tilewright.runtime.builds.interfaces import interface_to_json
from tilewright.runtime.kernels import Kernel
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.checker.constants import evaluate_with
from tilewright.semantic.checker.dimensions import SIZE_FORMULAS, from_source
from tilewright.semantic.checker.signature import Static
from tilewright.semantic.checker.values import spell
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Parameter
from tilewright.semantic.ir.size_expressions import Apply, Atom, Expression, fold
from tilewright.targets import Target


def describe_kernel(kernel: Kernel) -> dict[str, Any]:
    signature = kernel.definition.signature
    arguments = [
        {
            "name": x.name,
            "kind": "result" if x.is_result else "tensor" if x.is_tensor else "scalar",
            "written": x.mutable,
            "required": not (x.is_result or x.optional or x.has_default),
        }
        for x in (*signature.arguments, *signature.results)
    ]
    names = {"arguments": arguments, "statics": kernel.header.statics, "dimensions": signature.dimensions}
    return {"signature": str(signature), "doc": kernel.__doc__, **names, "entries": []}


def describe_entry(config: Config) -> dict[str, Any]:
    build = config.build
    program, specialization = build.instance.program, build.specialization
    return {
        "target": program.target.name,
        "statics": {x.name: _static(x, config) for x in config.kernel.definition.signature.statics},
        "parameters": [_parameter(x, specialization, program.target) for x in program.parameters],
        "scratch": [x.name for x in program.scratch],
        "dimensions": list(program.dimensions),
        "requirements": [
            {"condition": _expression(x.condition), "text": " ".join(x.span.text.split()), "message": x.message}
            for x in program.requirements
        ],
        "grid": list(map(_expression, program.grid)),
        "cluster": program.cluster,
        "resident": program.resident,
        "small": specialization.small,
        "folded": specialization.folded,
        **interface_to_json(build.binary.interface),
    }


def _expression(expression: Expression | None) -> object:
    """The expression as JSON. JSON has no infinities, so a float is stored as an object with its hexadecimal text."""

    def leaf(x: Atom) -> object:
        return {"float": x.hex()} if isinstance(x, float) else x

    return None if expression is None else fold(expression, leaf, lambda x, xs: [x.formula.name, x.dtype.name, *xs])


def _parameter(parameter: Parameter, specialization: Specialization, target: Target) -> dict[str, Any]:
    fields = {"name": parameter.name, "dtype": parameter.value.dtype.name}
    if parameter.value.is_scalar:
        return {**fields, "default": _expression(parameter.default)}
    known = specialization[parameter.name]
    return {
        **fields,
        "extents": list(map(_expression, parameter.extents)),
        "fill": _expression(parameter.fill),
        "contiguous": known.unit,
        "alignment": known.aligned_bytes,
        "extent_bytes": known.extent_bytes,
        "any_strides": not known.ascending,
        "same_as": known.same_as,
        **({"compact": known.compact} if target.is_amd else {}),
    }


def _static(static: Static, config: Config) -> dict[str, Any]:
    """The value of a compile-time parameter, and the conditions under which a call that omits it implies that value."""
    signature, value = config.kernel.definition.signature, config.binding.statics[static.name]
    tensors = [x for x in (*signature.arguments, *signature.results) if x.is_tensor]
    given_by = [
        tensor.name
        for tensor in tensors
        if any(isinstance(node, syntax.Name) and node.name == static.name for node in (tensor.dtype, *tensor.extents))
    ]
    values = [value if isinstance(value, int | float) else spell(value)]
    if isinstance(text := config.given.get(static.name), str) and text not in values:
        values.append(text)
    implied = static.name in config.free or _is_default(static, config)
    return {"values": list(map(_expression, values)), "given_by": given_by, "implied": _expression(implied)}


def _is_default(static: Static, config: Config) -> Expression:
    """When the parameter's default is this entry's value, as a condition on the dimensions. False if unknown."""
    definition, statics = config.kernel.definition, config.binding.statics
    if (default := static.node.default) is None:
        extents = [node for x in definition.signature.arguments if not x.optional for node in x.extents]
        return any(node.name == static.name for node in names_in(*extents))
    dimensions = config.build.instance.program.dimensions
    dynamic = {*definition.signature.dimensions, *config.kernel.header.scalars}

    def is_dynamic(node: syntax.Expr) -> bool:
        return any(name.name in dynamic for name in names_in(node))

    def leaf(node: syntax.Expr) -> Expression | None:
        if not is_dynamic(node):
            constant = evaluate_with(node, definition.namespace, statics)
            return constant if type(constant) is int and abs(constant) < 1 << 63 else None
        return node.name if isinstance(node, syntax.Name) and node.name in dimensions else None

    def apply(node: Apply[syntax.Expr], folded: Iterator[Expression | None]) -> Expression | None:
        operands = tuple(x for x in folded if x is not None)
        return Apply(node.formula, node.dtype, operands) if len(operands) == len(node.operands) else None

    value = statics[static.name]
    try:
        if is_dynamic(default):
            expression = fold(from_source(default, SIZE_FORMULAS, definition.namespace.values, is_dynamic), leaf, apply)
            return expression is not None and type(value) is int and Apply(Formula.EQ, BOOL, (expression, value))
        others = {name: other for name, other in statics.items() if name != static.name}
        header = config.kernel.header
        usual = header.bind(header.classify((), others, complete=False)).statics[static.name]
    except (CompileError, LaunchError):
        return False
    return bool(usual == value)
