"""Turns one entry of a list of configurations into the build that it describes.

{"T": "bf16", "BLOCK": 1024, "x": {"alignment": 2}, "bias": {}, "$free": ["BLOCK"]}

The keys are the kernel's own names. Keys for the entry's settings begin with `$`, which no name can.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import gcd
from typing import Any

from tilewright.lang import syntax
from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import Error
from tilewright.lang.records import record
from tilewright.runtime.aot.specializations import usual_specialization
from tilewright.runtime.builds.build import Build
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.semantic.analysis.specialization import ALIGNED_BYTES, Specialization, TensorSpecialization
from tilewright.semantic.checker.signature import Binding
from tilewright.semantic.ir.program import Parameter, Program
from tilewright.targets import TARGETS, Target

_SETTINGS = ("$kernel", "$target", "$free", "$large", "$folded")
_TENSOR_KEYS = ("contiguous", "alignment", "multiple_of", "any_strides", "compact", "same_as")


@record
class Config:
    kernel: Kernel
    binding: Binding
    build: Build
    given: dict[str, Any]
    """The compile-time parameters as the entry spells them."""
    free: frozenset[str]
    """The compile-time parameters that the bundle may choose when a call omits them."""


def read_config(module: Module, entry: object, kernel_name: str | None, defines: Mapping[str, object]) -> Config:
    """Raises `Error` if the entry describes no valid build. `defines` are defaults that the entry may override."""
    if not isinstance(entry, dict):
        raise Error('an entry is an object, such as {"BLOCK": 128}')
    names = [kernel.name for kernel in module]
    if (name := entry.get("$kernel", kernel_name or (names[0] if len(names) == 1 else None))) is None:
        raise Error(f"the file has several kernels ({', '.join(names)}); choose one with `$kernel` or -k")
    kernel = module[_one_of(name, names, "a kernel of the file")]
    header = kernel.header
    settable = (*header.statics, *header.dimensions)
    scratch = {node.target.name for node in kernel.definition.node.walk() if isinstance(node, syntax.Scratch)}
    tensors = header.tensors | scratch
    for key in entry:
        _one_of(key, [*settable, *sorted(tensors), *_SETTINGS], f"a parameter or a tensor of `{kernel.name}`")
    values = {key: value for key, value in {**defines, **entry}.items() if key in settable}
    for key, value in values.items():
        if isinstance(value, list | dict):
            raise Error(f"`{key}` takes one value, not {json.dumps(value)}; write an entry for each")
    call = header.classify((), values, complete=False)
    binding = header.bind(call)
    stated = {key: value for key, value in entry.items() if key in tensors}
    for key in (key for key, value in stated.items() if value is None and key not in binding.absent):
        raise Error(f"`{key}` is not optional, so it cannot be null")
    stated = {key: value for key, value in stated.items() if value is not None}
    binding = replace(binding, absent=binding.absent - stated.keys())

    target = kernel.settings.host_target()
    if "$target" in entry:
        target = TARGETS[_one_of(entry["$target"], TARGETS, "a GPU target")]
    instance = kernel.instance(binding, target, show_notes=False)
    specialization = _specialization(instance.program, stated)
    specialization = replace(specialization, small=not _flag(entry, "$large"), folded=_flag(entry, "$folded"))
    if not isinstance(free := entry.get("$free", []), list):
        raise Error('`$free` is a list of compile-time parameters, such as ["BLOCK"]')
    free = [_one_of(key, header.statics, f"a compile-time parameter of `{kernel.name}`") for key in free]
    tuned = (key for candidate in kernel.candidates for key in candidate)
    build = instance.build(specialization)
    _ = build.lowered  # Lowering makes the remaining checks.
    return Config(kernel, binding, build, call.statics, frozenset([*free, *tuned]))


def _one_of(name: object, known: Collection[str], what: str) -> str:
    if not isinstance(name, str) or name not in known:
        hint = did_you_mean(str(name), known) or f"there are {', '.join(known) or 'none'}"
        raise Error(f"{json.dumps(name, ensure_ascii=False)} is not {what}; {hint}")
    return name


def _flag(fields: Mapping[str, object], key: str, default: bool = False) -> bool:
    if not isinstance(value := fields.get(key, default), bool):
        raise Error(f"`{key}` is true or false, not {json.dumps(value)}")
    return value


def _specialization(program: Program, stated: Mapping[str, object]) -> Specialization:
    tensors, parameters = dict(usual_specialization(program).tensors), {x.name: x for x in program.parameters}
    for at, name in enumerate(tensors):
        fields = stated.get(name, {})
        if not isinstance(fields, dict):
            raise Error(f'`{name}` is a tensor, and takes an object of assumptions, such as {{}} or {{"alignment": 4}}')
        for key in fields:
            _one_of(key, _TENSOR_KEYS, f"an assumption about `{name}`")
        if parameters[name].is_scratch and not fields.keys().isdisjoint(("same_as", "contiguous", "any_strides")):
            raise Error(
                f"`{name}` is a scratch tensor, which is row-major, "
                "and takes only `alignment`, `multiple_of` and `compact`"
            )
        if parameters[name].is_scratch and not fields:
            continue
        if "same_as" not in fields:
            tensors[name] = _tensor_specialization(parameters[name], fields, program.target)
            continue
        alias = _one_of(fields["same_as"], list(tensors)[:at], f"a tensor before `{name}`")
        first, second = parameters[alias].value, parameters[name].value
        if len(fields) > 1:
            raise Error(f"`{name}` takes the assumptions of `{alias}`, so `same_as` must be its only key")
        if (first.dtype, len(first.shape)) != (second.dtype, len(second.shape)):
            raise Error(f"`{name}` and `{alias}` differ in dtype or rank, so they cannot be the same view")
        tensors[name] = replace(tensors[alias], same_as=tensors[alias].same_as or alias)
    return Specialization(tuple(tensors.items()))


def _tensor_specialization(tensor: Parameter, fields: Mapping[str, object], target: Target) -> TensorSpecialization:
    rank, size = len(tensor.extents), tensor.value.dtype.bytes

    def number(key: str, default: int | None, allowed: Collection[int | None]) -> Any:
        value = fields.get(key, default)
        if type(value) not in (int, type(None)) or value not in allowed:
            listed = ", ".join(map(json.dumps, allowed))
            raise Error(f"`{key}` of `{tensor.name}` must be one of {listed}, and is {json.dumps(value)}")
        return value

    unit = number("contiguous", rank - 1 if rank else None, [*range(rank), None])
    extent = 1 if unit is None else tensor.extents[unit]
    most = gcd(ALIGNED_BYTES, extent * size) if isinstance(extent, int) else ALIGNED_BYTES
    powers = [1 << bit for bit in range(ALIGNED_BYTES.bit_length())]
    aligned = number("alignment", most, [x for x in powers if x >= size])
    multiple = number("multiple_of", min(aligned, most) // size, [x for x in powers if x * size <= most])
    ascending = not _flag(fields, "any_strides")
    compact = _flag(fields, "compact", ascending) or not target.is_amd
    return TensorSpecialization(unit, aligned, multiple * size, ascending=ascending, compact=compact)
