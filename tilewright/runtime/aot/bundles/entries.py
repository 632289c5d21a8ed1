"""One build of a bundle, read from the manifest, and the test of whether it matches a call.

It stands in for a compiled instance, as a program with no body. So a call to a bundled kernel goes through the same
checks and the same launcher as any other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.lang.source import Source, Span
from tilewright.lowering.pipeline import Options
from tilewright.runtime.aot.bundles.archive import code_parts
from tilewright.runtime.aot.bundles.sizes import dimensions_of
from tilewright.runtime.aot.specializations import usual_specialization
from tilewright.runtime.builds.build import Build, KernelInstance, build_class
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.builds.interfaces import interface_from_json
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.plans import Plan, make_plan, tensor_specialization
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.analysis.specialization import Specialization, TensorSpecialization
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import DTYPES, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Parameter, Program, Requirement
from tilewright.semantic.ir.size_expressions import Apply, evaluate, free_names
from tilewright.semantic.ir.tma import STRIDE_LIMIT_BYTES
from tilewright.semantic.ir.types import DYNAMIC, Tensor, Tile
from tilewright.targets import TARGETS, Target


class BundleEntry(KernelInstance):
    def __init__(
        self, name: str, fields: Mapping[str, Any], kinds: Mapping[str, Any], code: Mapping[str, bytes]
    ) -> None:
        """`kinds` has the kernel's arguments by name."""
        self.number: int = fields["number"]
        self._statics: dict[str, Any] = fields["statics"]
        machine_code, *assembly = (fields[part] for part in code_parts(fields))
        super().__init__(program := _program(name, fields, kinds), Options(), machine_code)
        tensors = tuple((x["name"], _assumed(x, program.target)) for x in fields["parameters"] if "extents" in x)
        self._optional = [name for name, kind in kinds.items() if kind["kind"] == "tensor" and not kind["required"]]
        binary = Binary(
            interface_from_json(fields), "".join(code[x].decode() for x in assembly), code[machine_code], 0, ()
        )
        specialization = Specialization(tensors, fields["small"], fields["folded"])
        self.stored = build_class(program.target)(self, specialization, binary)

    def build(self, specialization: Specialization | None = None) -> Build:
        return self.stored

    def plan(self, call: Call, num_sms: int) -> Plan:
        """Plans the call with this entry's parameters. Raises `LaunchError` if the call does not fit them."""
        present = {parameter.name for parameter in self.program.parameters}
        for name in self._optional:
            if (name in present) != (name in call.tensors):
                raise LaunchError(f"it is built {'with' if name in present else 'without'} `{name}`")
        for name, value in call.statics.items():
            if not any(_equal(value, _expression(stored)) for stored in self._statics[name]["values"]):
                raise LaunchError(f"it has {name}={self.program.statics[name]}, and the call has {name}={value}")
        dimensions = dimensions_of(self.program, call)
        return make_plan(self, call, dimensions, num_sms)

    def missing_statics(self, call: Call, plan: Plan) -> list[str]:
        """The omitted compile-time parameters for which the source might not choose this entry's values."""
        sizes = {name: (size, I64) for name, size in plan.dimensions.items()}
        return [
            name
            for name, static in self._statics.items()
            if name not in call.statics
            and call.tensors.keys().isdisjoint(static["given_by"])
            and not evaluate(_expression(static["implied"]), sizes)
        ]

    def specialized(self, plan: Plan) -> Plan:
        """The plan with the stored build's specialization. Raises `LaunchError` if the call does not satisfy it."""
        specialization = self.stored.specialization
        if specialization.small and not plan.specialization.small:
            raise LaunchError("it takes sizes up to 2**30")
        if plan.specialization.folded and not specialization.folded:
            raise LaunchError(f"the grid {plan.grid} is past the GPU's limits")
        for name, assumed in specialization.tensors:
            if needed := _mismatch(assumed, plan.tensors[name], plan.specialization[name]):
                raise LaunchError(f"it needs `{name}` {needed}")
        specialized = replace(plan, specialization=specialization)
        if not plan.is_empty:
            specialized.build(assemble=True)
        return specialized

    def inferred_config(self, call: Call) -> dict[str, object]:
        """A partial configuration: the dtypes that the tensors imply, and the sizes that defaults depend on."""
        config: dict[str, object] = {}
        sizes = {
            extent: size
            for parameter in reversed(self.program.parameters)
            if (memory := call.tensors.get(parameter.name))
            for extent, size in zip(parameter.extents, memory.shape)
        }
        for name, static in self._statics.items():
            given = [call.tensors[x] for x in static["given_by"] if x in call.tensors]
            if given and isinstance(static["values"][0], str):
                config[name] = given[0].dtype.name
            elif not given and name not in call.statics:
                config |= {x: sizes[x] for x in free_names(_expression(static["implied"])) if x in sizes}
        return config

    def matching_config(self, plan: Plan, target: Target) -> dict[str, object]:
        """A configuration with this entry's parameters that would match the plan's tensors, if built for `target`."""
        config: dict[str, object] = {name: _expression(x["values"][0]) for name, x in self._statics.items()}
        for name, usual in usual_specialization(self.program).tensors:
            found = tensor_specialization(plan.tensors[name], plan.specialization[name].same_as, target)
            size = plan.tensors[name].dtype.bytes
            fields: dict[str, object] = {}
            if found.same_as:
                fields = {"same_as": found.same_as}
            elif _mismatch(usual, plan.tensors[name], found):
                fields = {"contiguous": found.unit, "alignment": found.aligned_bytes}
                fields["multiple_of"] = found.extent_bytes // size
                if not found.ascending:
                    fields["any_strides"] = True
                if not found.compact:
                    fields["compact"] = False
            if fields or name in self._optional:
                config[name] = fields
        flags = {"$large": not plan.specialization.small, "$folded": plan.specialization.folded}
        return config | {key: True for key, on in flags.items() if on}


def _assumed(x: Mapping[str, Any], target: Target) -> TensorSpecialization:
    compact = x["compact"] if target.is_amd else True
    return TensorSpecialization(
        x["contiguous"], x["alignment"], x["extent_bytes"], x["same_as"], not x["any_strides"], compact
    )


def _equal(passed: object, stored: object) -> bool:
    if isinstance(stored, str):
        return "".join(str(passed).split()) == "".join(stored.split())
    if isinstance(stored, float) and type(passed) in (int, float):
        with np.errstate(over="ignore"):
            return np.float32(passed).tobytes() == np.float32(stored).tobytes()  # type: ignore[arg-type]
    return type(passed) in (int, bool) and passed == stored and (type(passed) is int or type(stored) is bool)


def _mismatch(assumed: TensorSpecialization, memory: ArrayInfo, found: TensorSpecialization) -> str | None:
    size, unit = memory.dtype.bytes, assumed.unit
    if unit is not None and memory.shape[unit] > 1 and memory.strides[unit] != 1 and not memory.is_empty:
        return f"to be contiguous along axis {unit}"
    if unit is not None and memory.shape[unit] * size % assumed.extent_bytes:
        return f"to have a multiple of {assumed.extent_bytes // size} elements along axis {unit}"
    if memory.is_empty:
        return None
    steps = [stride * size for axis, stride in enumerate(memory.strides) if axis != unit and memory.shape[axis] > 1]
    if any(number % assumed.aligned_bytes for number in (memory.address, *steps)):
        return f"to have its address and strides aligned to {assumed.aligned_bytes} bytes"
    if assumed.ascending and not all(0 < step < STRIDE_LIMIT_BYTES for step in steps):
        return "to have positive strides"
    if assumed.compact and not found.compact:
        return "to span under 2**31 bytes, with no negative stride"
    if assumed.same_as != found.same_as:
        return f"to be the same view as `{assumed.same_as}`" if assumed.same_as else f"apart from `{found.same_as}`"
    return None


def _expression(stored: Any) -> Any:
    if isinstance(stored, list):
        formula, dtype, *operands = stored
        return Apply(Formula[formula], DTYPES[dtype], tuple(map(_expression, operands)))
    return float.fromhex(stored["float"]) if isinstance(stored, dict) else stored


def _program(name: str, fields: Mapping[str, Any], kinds: Mapping[str, Any]) -> Program:
    def span(text: str) -> Span:
        return Span(Source(f"<entry {fields['number']}>", text), 0, len(text))

    def parameter(x: Mapping[str, Any]) -> Parameter:
        name, dtype = x["name"], DTYPES[x["dtype"]]
        kind: Any = {"kind": "scratch", "written": True} if name in fields["scratch"] else kinds[name]
        if "extents" not in x:
            return Parameter(name, Value(Tile(dtype)), span(name), default=_expression(x["default"]))
        extents = tuple(map(_expression, x["extents"]))
        value = Value(Tensor(dtype, tuple(n if isinstance(n, int) else DYNAMIC for n in extents), kind["written"]))
        is_result, is_scratch = kind["kind"] == "result", kind["kind"] == "scratch"
        return Parameter(name, value, span(name), extents, is_result, _expression(x["fill"]), is_scratch=is_scratch)

    three: Callable[[Any], Any] = tuple
    return Program(
        name=name,
        span=span(name),
        target=TARGETS[fields["target"]],
        statics={key: str(_expression(static["values"][0])) for key, static in fields["statics"].items()},
        parameters=list(map(parameter, fields["parameters"])),
        dimensions={key: Value(Tile(I64), key) for key in fields["dimensions"]},
        body=Region(),
        grid=three(map(_expression, fields["grid"])),
        cluster=three(fields["cluster"]),
        resident=fields["resident"],
        requirements=[
            Requirement(_expression(x["condition"]), span(x["text"]), x["message"]) for x in fields["requirements"]
        ],
    )
