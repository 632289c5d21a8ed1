"""The cached analyses of a program's values and memory, which layout rules, passes and the emitter query."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from tilewright.lang.records import record
from tilewright.layouts.global_access import Contiguity, coalesced
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.overlap import Neighbourhood
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Shape, linear_part, next_power_of_two
from tilewright.layouts.shared_access import Window
from tilewright.layouts.tensor_memory import TmemWindow
from tilewright.semantic.analysis.axis_info import AxisInfoAnalysis
from tilewright.semantic.analysis.invariance import varying_values
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.analysis.specialization import Specialization, TensorSpecialization
from tilewright.semantic.analysis.windows import Family, find_families
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.ops.memory import tensor_orders
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Tensor
from tilewright.semantic.ir.views import View
from tilewright.targets import Target


class Analyses:
    """Each analysis runs when it is first asked for, and is kept until `invalidate`.

    It covers the values that the program has at that time. Any added later are unknown, which is always safe.
    """

    def __init__(self, program: Program, specialization: Specialization) -> None:
        self.program, self.specialization = program, specialization
        self.names = {each.value: each.name for each in program.parameters if isinstance(each.value.type, Tensor)}
        self.tensors: dict[Value, TensorSpecialization] = {
            value: specialization[name] for value, name in self.names.items()
        }

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.program, self.specialization)

    @cached_property
    def axis_info(self) -> AxisInfoAnalysis:
        return AxisInfoAnalysis(self.program.body, self.ranges)

    @cached_property
    def varying(self) -> set[Value]:
        return varying_values(self.program.body)

    @cached_property
    def families(self) -> dict[Op, Family]:
        return find_families(self)

    @cached_property
    def depth_dimensions(self) -> dict[Value, int]:
        """The buffers from which MMAs load their operands, each with its dimension that is K."""
        mmas = (op for op in self.program.body.walk() if isinstance(op, ops.Mma))
        loads = (
            (1 - i, load) for op in mmas for i, x in enumerate((op.a, op.b)) if isinstance(load := x.producer, ops.Load)
        )
        return {load.view.memory: load.view.axes.index(k) for k, load in loads if k in load.view.axes}

    @cached_property
    def reduces_products(self) -> bool:
        loops = (op for op in self.program.body.walk() if isinstance(op, ops.Loop))
        return any({ops.Mma, ops.Reduce} <= set(map(type, loop.body.ops)) for loop in loops)

    @cached_property
    def _has_ordered_atomics(self) -> bool:
        return bool(tensor_orders(self.program.body))

    def run_all(self) -> None:
        """Runs every analysis now, for a pass that will query them while the program is half rewritten."""
        _ = self.axis_info, self.families

    def invalidate(self) -> None:
        for name, member in vars(Analyses).items():
            if isinstance(member, cached_property):
                vars(self).pop(name, None)

    def storage(self, tensor: Value) -> str:
        """One name for all the arguments that are the same view."""
        return self.tensors[tensor].same_as or self.names[tensor]

    def is_constant(self, tensor: Value) -> bool:
        """Whether a tensor cannot change during the launch. If an atomic has a memory order, others may write it."""
        aliases = (other.type for other in self.names if self.storage(other) == self.storage(tensor))
        return not self._has_ordered_atomics and not any(isinstance(x, Tensor) and x.mutable for x in aliases)

    def contiguity(self, view: View) -> Contiguity:
        """How a tensor's view vectorizes. A window's vector may cross the far edge, if wider than `edge_multiple`."""
        specialization, size = self.tensors[view.memory], view.dtype.bytes
        if specialization.unit is None or not view.shape:
            return Contiguity(size, None, 1)
        index = view.indices[specialization.unit]
        limits = [self.ranges[index.low].alignment] if index.low else []
        if index.axis is not None:
            axis = index.axis
            limits += [self.ranges[index.origin].alignment]
        elif index.origin.is_tile:
            gathered = [axis for axis in range(len(view.shape)) if axis not in view.axes]
            run, axis = max((self.axis_info.along(index.origin, axis).contiguity, axis) for axis in gathered)
            limits += [self.axis_info.along(x.origin, axis).constancy for x in view.indices if x is not index]
            limits += [run, self.edge_multiple(view)]
        else:
            return Contiguity(size, None, 1)
        vector = min(specialization.aligned_bytes // size, linear_part(view.shape[axis]), *limits)
        return Contiguity(size, axis, max(1, vector))

    def edge_multiple(self, view: View) -> int:
        """A power of two that divides the view's upper bound along the tensor's contiguous dimension."""
        tensor = self.tensors[view.memory]
        assert tensor.unit is not None
        high = view.indices[tensor.unit].high
        extent = max(tensor.extent_bytes // view.dtype.bytes, self.ranges[view.extents[tensor.unit]].alignment)
        return min(extent, self.ranges[high].alignment) if high else extent

    def window(self, view: View, layout: SharedLayout) -> Window:
        multiples = tuple(
            min(self.ranges[index.origin].alignment, next_power_of_two(extent))
            for index, extent in zip(view.indices, layout.shape)
        )
        return Window(layout, view.dtype.bytes, view.shape, view.axes, multiples)

    def op_contexts(self) -> Iterator[tuple[Op, OpContext]]:
        """Every op with its context, in program order."""
        return _walk(self.program.body, OpContext(self, self.program.warps))


@record
class OpContext:
    """What surrounds an op: its role, warps and loop depth. It is the `RuleContext` that its layout rule sees."""

    analyses: Analyses
    warps: int
    loops: int = 0
    role: ops.Role | None = None

    @property
    def target(self) -> Target:
        return self.analyses.program.target

    @property
    def weight(self) -> int:
        """A guess at how often the op runs."""
        return 16 ** min(self.loops, 4)

    @property
    def reduces_products(self) -> bool:
        return self.analyses.reduces_products

    def inside(self, role: ops.Role) -> OpContext:
        return replace(self, warps=role.warps or self.warps, role=role)

    def default_layout(self, shape: Shape) -> RegisterLayout:
        return coalesced(shape, self.warps, self.target.lanes)

    def contiguity(self, view: View) -> Contiguity:
        return self.analyses.contiguity(view)

    def neighbourhood(self, load: Op) -> Neighbourhood | None:
        family = self.analyses.families.get(load)
        return family.windows if family else None

    def constancy(self, mask: Value | None, axis: int) -> int:
        return self.analyses.axis_info.along(mask, axis).constancy if mask else 1 << 30

    def depth_axis(self, view: View) -> int | None:
        dimension = self.analyses.depth_dimensions.get(view.memory)
        return None if dimension is None else view.axes[dimension]

    def window(self, view: View) -> Window | None:
        layout = view.memory.shared_layout
        return None if layout is None or view.is_gather else self.analyses.window(view, layout)

    def tmem_window(self, view: View) -> TmemWindow:
        """Origins that would take the window outside the buffer are ignored here. The simulator reports them."""
        layout = view.memory.tmem_layout
        assert layout is not None
        origins = []
        for index, extent in zip(view.indices, layout.shape):
            known = self.analyses.ranges[index.origin]
            last = extent - (1 if index.axis is None else view.shape[index.axis])
            step = known.multiple or 1
            origins.append(range(-(-max(known.low, 0) // step) * step, min(known.high, last) + 1, step) or range(1))
        return TmemWindow(layout, view.shape, view.axes, tuple(origins))


def _walk(region: Region, context: OpContext) -> Iterator[tuple[Op, OpContext]]:
    for op in region.ops:
        yield op, context
        if isinstance(op, ops.Specialize):
            for role in op.roles:
                yield from _walk(role.body, context.inside(role))
        else:
            for inner in op.regions:
                yield from _walk(inner, replace(context, loops=context.loops + isinstance(op, ops.Loop)))
