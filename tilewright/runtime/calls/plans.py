"""Checks one call against an instance of its kernel. Every way of running a kernel starts from the plan made here."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import gcd, prod
from typing import Any

import numpy as np

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label, excerpt
from tilewright.lang.errors import CompileError, LaunchError
from tilewright.lang.records import record
from tilewright.layouts.shapes import show
from tilewright.lowering.abi import Interface
from tilewright.runtime.builds.build import Build, KernelInstance
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.overlap import check_overlaps
from tilewright.runtime.calls.scalars import checked_scalar
from tilewright.runtime.devices.cuda.tensor_maps import check_tensor_map
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.analysis.specialization import (
    ALIGNED_BYTES,
    SMALL,
    Specialization,
    TensorSpecialization,
    is_compact,
    pairable_axes,
)
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.program import Parameter, Program
from tilewright.semantic.ir.size_expressions import NUM_SMS, TypedNumber, evaluate, free_names
from tilewright.semantic.ir.types import Tensor
from tilewright.targets import Target

Grid = tuple[int, int, int]
_MAX_BYTES = 1 << 48


@record
class Plan:
    instance: KernelInstance
    tensors: dict[str, ArrayInfo]
    """Every tensor, including results and scratch. One that is yet to be allocated has the address 0."""
    allocated: tuple[str, ...]
    written: frozenset[str]
    scalars: dict[str, np.ndarray]
    dimensions: dict[str, int]
    fills: dict[str, np.ndarray]
    grid: Grid
    specialization: Specialization
    num_sms: int

    @property
    def program(self) -> Program:
        return self.instance.program

    @property
    def results(self) -> list[str]:
        return [parameter.name for parameter in self.program.parameters if parameter.is_result]

    @property
    def scratch(self) -> list[str]:
        """The scratch tensors. They are among the `allocated` and the `written`."""
        return [parameter.name for parameter in self.program.scratch]

    @property
    def is_empty(self) -> bool:
        return 0 in self.grid

    def launched_grid(self, interface: Interface) -> Grid:
        most = interface.blocks_per_sm * self.num_sms & (-2 if self.specialization.pairable else -1)
        return (min(prod(self.grid), most), 1, 1) if most else self.grid

    def cuda_grid(self, interface: Interface) -> Grid:
        if interface.blocks_per_sm or not self.specialization.folded:
            return self.launched_grid(interface)
        cluster = self.program.cluster_size
        clusters = prod(self.grid) // cluster
        rows = -(-clusters // (_folded_width(self.program.target) // cluster))
        return -(-clusters // rows) * cluster, rows, 1

    def build(self, assemble: bool = False) -> Build:
        """The build for these tensors, with its tensor maps checked. It is lowered, and assembled if asked."""
        build = self.instance.build(self.specialization)
        try:
            interface = build.binary.interface if assemble else build.lowered.interface
        except CompileError as error:
            if any(found.code is not Code.TMA for found in error.diagnostics):
                raise
            # If aligned, row-major tensors do not compile either, the error is in the program, and this raises it.
            self._check_maps(self.instance.build().lowered.interface)
            raise LaunchError(f"TMA cannot copy these tensors: {self._describe()}\n{error}") from None
        self._check_maps(interface)
        return build

    def allocate(self, name: str, allocator: Callable[[], Any]) -> Any:
        """Allocates a result or a scratch tensor, and raises `LaunchError` if the host has no memory for it."""
        try:
            return allocator()
        except MemoryError:
            dtype, shape, *_ = self.tensors[name]
            what = _allocated(name, name in self.scratch)
            raise LaunchError(f"there is no memory for {what}, {dtype}{show(shape)}") from None

    def _check_maps(self, interface: Interface) -> None:
        for tensor_map in interface.tensor_maps:
            check_tensor_map(tensor_map, self.tensors[tensor_map.tensor], tensor_map.tensor in self.written)

    def _describe(self) -> str:
        found = self.tensors.items()
        return "; ".join(f"`{name}` has shape {show(m.shape)} and strides {show(m.strides)}" for name, m in found)


def make_plan(instance: KernelInstance, call: Call, dimensions: Mapping[str, int], num_sms: int) -> Plan:
    program = instance.program
    for name in program.dimensions:
        if name not in dimensions:
            raise LaunchError(f"no argument gives the dimension `{name}`; pass it by name, as in `{name}=128`")
        if dimensions[name] > I64.limits[1]:
            raise LaunchError(f"the dimension `{name}` does not fit `i64`")
    scalars = [p for p in program.parameters if p.value.is_scalar]
    numbers = {p.name: checked_scalar(p.name, call.scalars.get(p.name, p.default), p.value.dtype) for p in scalars}
    names: dict[str, TypedNumber] = {name: (size, I64) for name, size in {**dimensions, NUM_SMS: num_sms}.items()}
    names |= {p.name: (numerics.to_number(numbers[p.name]), p.value.dtype) for p in scalars}
    _check_requirements(program, names)

    parameters = [p for p in program.parameters if isinstance(p.value.type, Tensor)]
    written = frozenset(p.name for p in parameters if isinstance(p.value.type, Tensor) and p.value.type.mutable)
    tensors = {p.name: _tensor(p, call.tensors.get(p.name), p.name in written, names, call.device) for p in parameters}
    same_as = check_overlaps({name: memory for name, memory in tensors.items() if name in call.tensors}, written)
    fills = {
        p.name: numerics.from_number(evaluate(p.fill, names), p.value.dtype) for p in parameters if p.fill is not None
    }
    grid = _grid(program, names)
    sizes = [*dimensions.values(), *grid, *(extent for memory in tensors.values() for extent in memory.shape)]
    operands = (x for name, x in tensors.items() if name not in written and (x.dtype.is_float or x.dtype.bytes == 1))
    strides = (step * x.dtype.bytes for x in operands for step in x.strides)
    specialization = Specialization(
        tuple(
            (name, tensor_specialization(memory, same_as.get(name), program.target)) for name, memory in tensors.items()
        ),
        small=max(sizes) <= SMALL,
        folded=any(side > limit for side, limit in zip(grid, program.target.grid_limits)),
        pairable=pairable_axes(program, grid, strides),
        coarsened=instance.coarsening.axis_for(grid, num_sms, names),
    )
    allocated = tuple(name for name in tensors if name not in call.tensors)
    return Plan(instance, tensors, allocated, written, numbers, dict(dimensions), fills, grid, specialization, num_sms)


def planning_names(program: Program) -> set[str]:
    """The dimensions and scalars whose values a plan depends on."""
    expressions = [*program.grid, *(requirement.condition for requirement in program.requirements)]
    for parameter in program.parameters:
        expressions += [*parameter.extents, *([] if parameter.fill is None else [parameter.fill])]
    return {name for expression in expressions for name in free_names(expression)}


def _check_requirements(program: Program, names: Mapping[str, TypedNumber]) -> None:
    for requirement in program.requirements:
        if not evaluate(requirement.condition, names):
            text = requirement.span.text.removeprefix("require").strip()
            values = {name: names[name][0] for name in free_names(requirement.condition)}
            words = set(re.findall(r"\w+", text))
            statics = {name: value for name, value in program.statics.items() if name in words}
            shown = ", ".join(f"{name} = {value}" for name, value in (values | statics).items())
            message = f"`{program.name}` requires `{text}`" + (f", and here {shown}" if shown else "")
            notes = [requirement.message] if requirement.message else []
            raise LaunchError(f"{message}\n{excerpt([Label(requirement.span, 'not met')], notes)}")


def _allocated(name: str, is_scratch: bool) -> str:
    return f"the {'scratch tensor' if is_scratch else 'result'} `{name}`"


def _tensor(
    parameter: Parameter, memory: ArrayInfo | None, written: bool, names: Mapping[str, TypedNumber], device: int | None
) -> ArrayInfo:
    name, dtype = parameter.name, parameter.value.dtype
    shape = tuple(int(evaluate(extent, names)) for extent in parameter.extents)
    if memory is None:
        what = _allocated(name, parameter.is_scratch)
        if min(shape, default=0) < 0:
            raise LaunchError(f"{what} would have the shape {show(shape)}, with a negative extent")
        if prod(extent or 1 for extent in shape) * dtype.bytes > _MAX_BYTES:
            raise LaunchError(f"{what} would have the shape {show(shape)}, which no memory holds")
        return ArrayInfo.row_major(dtype, shape, device)
    if memory.dtype is not dtype or memory.shape != shape:
        raise LaunchError(f"`{name}` must be {dtype}{show(shape)}, and is {memory.dtype}{show(memory.shape)}")
    if written and not memory.writable:
        raise LaunchError(f"`{name}` is written by the kernel, and the array is read-only; pass `{name}.copy()`")
    if memory.address % dtype.bytes and not memory.is_empty:
        raise LaunchError(f"the address of `{name}` is not aligned to its {dtype.bytes}-byte elements; pass a copy")
    return memory


def _folded_width(target: Target) -> int:
    return min(SMALL, target.grid_limits[0])


def _grid(program: Program, names: Mapping[str, TypedNumber]) -> Grid:
    x, y, z = grid = tuple(int(evaluate(side, names)) for side in program.grid)
    if min(grid) < 0:
        raise LaunchError(f"the grid of `{program.name}` is {grid}, with a negative extent")
    if x * y * z > (most := _folded_width(program.target) * program.target.grid_limits[1]):
        raise LaunchError(f"the grid of `{program.name}` is {grid}, and a launch has at most {most:,} blocks")
    if 0 not in grid and any(side % size for side, size in zip(grid, program.cluster)):
        raise LaunchError(
            f"the grid of `{program.name}` is {grid}, which its cluster {program.cluster} does not divide"
        )
    return x, y, z


def tensor_specialization(memory: ArrayInfo, same_as: str | None, target: Target) -> TensorSpecialization:
    if memory.is_empty:  # Nothing is addressed, so assume the best case, except for what the extent implies.
        last = len(memory.shape) - 1
        return TensorSpecialization(last, ALIGNED_BYTES, gcd(ALIGNED_BYTES, memory.shape[last] * memory.dtype.bytes))
    found = TensorSpecialization.of(memory.address, memory.shape, memory.strides, memory.dtype.bytes)
    compact = not target.is_amd or is_compact(memory.shape, memory.strides, memory.dtype.bytes)
    return replace(found, same_as=same_as, compact=compact)
