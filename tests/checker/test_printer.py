"""The printed IR is source that checks again and gives the same results."""

from dataclasses import dataclass
from unittest import mock

import pytest
from cases import EXAMPLES, all_cases
from running import check, kernel_named, simulated
from sampling import in_sample

from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import F32
from tilewright.semantic.ir.printer import print_program
from tilewright.semantic.ir.printer.spellings import spelling
from tilewright.semantic.ir.printer.text import call
from tilewright.semantic.ir.types import Tile
from tilewright.simulator import NUM_SMS
from tilewright.targets import DEFAULT_TARGET

CASES = [x for x in {case.source: case for case in reversed(all_cases())}.values() if in_sample(x.name, 4)]


@pytest.mark.parametrize("lowered", [False, True], ids=["checked", "lowered"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_printed_case_gives_its_results(case, lowered):
    def run(case, arguments):
        kernel = kernel_named(case.source, case.kernel)
        plan = kernel.plan(kernel.header.classify((), arguments | case.statics), DEFAULT_TARGET, NUM_SMS)
        text = print_program(plan.instance.build(plan.specialization).lowered.program if lowered else plan.program)
        print(text)
        return simulated(kernel_named(text), arguments, {})

    case.check(run)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.tile")), ids=lambda path: path.stem)
def test_a_printed_example_has_the_same_effects(path):
    def effects(program):
        return [op.name for op in program.body.walk() if not op.pure]

    for program in check(path.read_text()):
        (again,) = check(print_program(program))
        assert effects(again) == effects(program)
        assert (again.grid, again.warps, again.cluster) == (program.grid, program.warps, program.cluster)
        assert [x.condition for x in again.requirements] == [x.condition for x in program.requirements]


def test_a_new_op_is_spelled_as_a_call_of_its_name():
    @dataclass(eq=False)
    class Roll(Op):
        name = "roll"
        x: Value
        axis: int
        wrap: bool
        fill: Value | None = None

    x, scope = Value(Tile(F32, (8,))), mock.Mock(typed=lambda _: "x", call=call)
    assert spelling(Roll(x, 0, False, span=None), scope).text == "roll(x, axis=0)"


def test_it_keeps_the_users_names():
    text = print_program(check((EXAMPLES / "attention.tile").read_text())[0])
    for line in ("query = load(q[b, h, row +: 128, :])", "for col in range(0, S, 128):", "decay = exp(top - new_top)"):
        assert line in text


def test_it_shows_inferred_layouts():
    text = print_program(kernel_named((EXAMPLES / "softmax.tile").read_text()).build(BLOCK=512).lowered.program)
    assert "const LAYOUT = linear(" in text and "v: f32[512] @ LAYOUT = load(" in text


def test_a_parameter_may_hide_a_builtin_and_text_may_hold_anything():
    source = r"""
kernel k(full: &f32[8], inf: f32 = -0.0) -> (where: f32[8] = inf):
    launch grid=1
    require inf <= 0, "it's \"too\" large \\ \n"
    print("a \" ' é", inf)
    store(where, maximum(load(full), zeros(f32[8]) + ones(f32[8])) + 1 / 0)
"""
    (program,) = check(source)
    (again,) = check(print_program(program))
    assert print_program(again).partition("kernel")[2].count("full_1(") == 1
    assert again.requirements[0].message == 'it\'s "too" large \\ \n'
    assert [op.items[0] for op in again.body.walk() if op.name == "print"] == ["a \" ' é"]
    assert repr(again.parameters[1].default) == "-0.0"
