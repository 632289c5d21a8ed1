"""What the checker promises the passes about the form of the IR."""

from textwrap import dedent, indent

import pytest
from running import check

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of


def program_of(body, launch="launch grid=1"):
    header = f"kernel k(x: &mut f32[M, N], n: &mut i32[N]):\n    {launch}\n"
    return check(header + indent(dedent(body), "    "))[0]


def found(kind, body):
    return [op for op in program_of(body).body.walk() if isinstance(op, kind)]


def test_a_plain_loop_never_leaves_early_and_carries_only_what_it_must():
    body = """
    width, total, scratch = 8, 0, zeros(f32[8])
    for i in range(N):
        scratch = load(x[i, 0 +: width])
        if width > 8:
            width = 16
        total += sum(scratch, axis=0)
    store(x[0, 0], total)
    """
    (loop,) = found(ops.Loop, body)
    assert constant_of(loop.leave) is False
    assert [(value.name, str(value.type)) for value in loop.results] == [("total", "f32")]


def test_a_variable_that_is_not_read_afterwards_does_not_merge():
    body = """
    if N > 8:
        v = load(x[0, 0 +: 8])
    else:
        v = load(x[1, 0 +: 8])
    """
    assert [op.results for op in found(ops.If, body)] == [[]]


def test_a_literal_counter_is_an_i64_even_where_it_meets_an_i32():
    (loop,) = found(ops.Loop, "c = 0\nfor i in range(N):\n    store(n[arange(8) + c], 1)\n    c += 1\n")
    assert [str(value.type) for value in loop.results] == ["i64"]


@pytest.mark.parametrize(
    ("view", "narrowed"),
    [
        ("x[0 +: 8, M +: 8]", False),
        ("x[:, :][1][0 +: 8]", False),
        ("x[0:M, 0:N][0 +: 8, 0 +: 8]", False),
        ("x[M +: 16, 0][8 +: 8]", False),
        ("x[M +: 16, 0][9 +: 8]", True),
        ("x[M +: 16, 0][N +: 8]", True),
        ("x[0, :M][0 +: 8]", True),
    ],
)
def test_a_view_has_bounds_of_its_own_only_where_it_could_leave_its_parent(view, narrowed):
    assert [op.view.is_narrowed for op in found(ops.Load, f"load({view})")] == [narrowed]


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("v / 3", Formula.DIV_BROADCAST),
        ("v / v[:, 0 +: 1]", Formula.DIV_BROADCAST),
        ("v / v", Formula.DIV),
        ("3 / v", Formula.DIV),
        ("div_exact(v, 3)", Formula.DIV),
    ],
)
def test_only_a_tile_over_a_broadcast_value_may_be_approximate(text, formula):
    assert [op.formula for op in found(ops.Elementwise, f"v = load(x[0 +: 8, 0 +: 8])\n{text}")] == [formula]


def test_a_layout_before_the_launch_is_held_to_its_warps():
    program = program_of("launch grid=1, warps=2", launch="v = zeros(f32[64], layout=blocked([1], [32], [2], [0]))")
    assert [op.layout.warps for op in program.body.walk() if isinstance(op, ops.FixLayout)] == [program.warps] == [2]


def test_a_requirement_goes_to_the_host_and_to_the_body():
    program = program_of("require N % 8 == 0 or M > 1, 'ragged'")
    assert [x.message for x in program.requirements] == ["ragged"]
    assert isinstance(program.body.ops[-1], ops.Assume)


def test_an_inlined_op_knows_the_call_that_brought_it():
    (program,) = check("fn f(x):\n    store(x[0], 1)\n\nkernel k(x: &mut f32[N]):\n    f(x)\n")
    span = program.body.ops[-1].span
    assert (span.line, span.caller.line) == (2, 5)
