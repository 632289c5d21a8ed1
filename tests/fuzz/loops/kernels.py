"""A random loop kernel from a seed: accumulators, one or two loops that update them, and their stores."""

from dataclasses import dataclass

import numpy as np
from cases import Case

from fuzz.loops import forms, reference
from fuzz.loops.accesses import operand, output, perhaps_side_effect
from fuzz.loops.control import condition, looked_up, perhaps_branch, perhaps_leave
from fuzz.loops.draft import Draft, Window
from tilewright.lowering.schedule.caution import Caution

_NEST = "nest"
_FORMS = [forms.matmul] * 6 + [forms.chained] * 3 + [forms.softmax] * 2 + [forms.feedback, _NEST, _NEST]


def prologue(d):
    d.write(f"{', '.join(d.axes)} = program_id(0), program_id(1), program_id(2)")
    d.write(f"row, col, lane = pm * {d.bm}, pn * {d.bn}, arange({d.bm})")
    d.write("block = (program_id(2) * num_programs(1) + program_id(1)) * num_programs(0) + program_id(0)")
    if d.odd(0.15):  # A persistent block must go on to its next tile.
        with d.block(f"if {condition(d)}:"):
            d.write("return")


def _accumulator(d):
    acc, tile = d.name("acc"), f"{d.acc_dtype}[{d.bm}, {d.bn}]"
    if d.chance(0.15):
        d.write(f"{acc} = {operand(d, d.rows, d.columns, d.acc_dtype, plain=True)}")
    else:
        d.write(f"{acc} = {d.pick([f'zeros({tile})'] * 3 + [f'full({tile}, 3)'])}")
    return acc


def _loop(d, may_nest=True):
    form = d.pick(_FORMS)
    if form is _NEST and may_nest:
        _nest(d)
    else:
        with perhaps_branch(d, 0.15):
            (forms.matmul if form is _NEST else form)(d)


def _nest(d):
    """An outer loop, so that the inner one starts again with its rings partly used."""
    acc, count = d.accumulators[0], d.pick(["2", "3", "pn", "pm % 3", looked_up(d, 0, 2)])
    j = d.name("j")
    with d.block(f"for {j} in range({count}):", j):
        if d.chance(0.3):
            d.write(f"{acc} = zeros({d.acc_dtype}[{d.bm}, {d.bn}])")
        _loop(d, may_nest=False)
        perhaps_leave(d, 0.3)
        if d.chance(0.3):
            _lone_product(d, f"{j} * {d.bk}")
        perhaps_side_effect(d, acc)


def _lone_product(d, start):
    """A `dot` after a loop, on an accumulator that the loop's last MMA may still be writing."""
    acc, depth = d.accumulators[0], Window(start, d.bk, "K")
    d.write(f"{acc} = {forms.dot(d, operand(d, d.rows, depth), operand(d, depth, d.columns), acc)}")


@dataclass(frozen=True)
class LoopKernel:
    seed: int
    source: str
    draft: Draft
    caution: Caution = Caution.NONE
    """The least with which it is compiled."""
    any_schedule: bool = False
    """Whether its loops get a random schedule of those that the scheduler lists, and not the best."""

    def case(self):
        draft = self.draft

        def inputs(_):
            rng, arrays = np.random.default_rng(self.seed), {}
            for name, tensor in draft.tensors.items():
                arrays[name] = arrays[tensor.same_as] if tensor.same_as else tensor.make(rng, draft.sizes)
            return arrays | {name: value for name, (_, value) in draft.scalars.items()}

        def expected(**arguments):
            reference.run(self.source, draft.grid, draft.sizes, arguments)
            return {name: arguments[name] for name, tensor in draft.tensors.items() if tensor.storage != "shape only"}

        return Case(f"loop_seed_{self.seed}", self.source, inputs, expected, target=draft.target)

    def tolerance(self, name):
        return self.draft.tensors[name].tolerance


def loop_kernel(seed, large=False, target=None):
    """The source is the same with a `large` grid, which suits a GPU, and for a `target` other than the seed's own."""
    d = Draft(seed, large)
    d.target = target or d.target
    prologue(d)
    has_room_for_two = d.bm * d.bn <= 64 * 32 * d.warps
    d.accumulators = [_accumulator(d) for _ in range(2 if has_room_for_two and d.chance(0.25) else 1)]
    for _ in range(d.pick([1, 1, 1, 2, 2])):
        _loop(d)
        if d.chance(0.1):
            output(d, d.accumulators[0])
    if d.chance(0.12):
        _lone_product(d, "0")
    for acc in d.accumulators:
        with perhaps_branch(d, 0.15):
            output(d, acc)
    return LoopKernel(seed, d.source(), d)


def softmax_kernel(seed, large=False):
    """One softmax for Hopper, in the spelling whose scale the emitter folds into the exponent."""
    d = Draft(seed, large)
    d.target, d.dtype, d.acc_dtype = "sm_90a", d.pick(["f16", "bf16"]), "f32"
    prologue(d)
    forms.softmax(d, scales_twice=True)
    return LoopKernel(seed, d.source(), d)
