"""Checks the IR's own invariants. A failure here is a bug in the compiler, never in the user's program."""

from __future__ import annotations

from tilewright.semantic.ir.core import Region, Value, types_of
from tilewright.semantic.ir.program import Program


def verify(program: Program) -> None:
    declared = {parameter.value for parameter in program.parameters} | set(program.dimensions.values())
    assert set(program.body.arguments) == declared and not program.body.results
    _verify_region(program.body, set())


def _verify_region(region: Region, visible: set[Value]) -> None:
    defined = list(region.arguments)
    visible.update(defined)
    for op in region.ops:
        try:
            assert visible.issuperset(op.operands), "an operand is not in scope"
            assert types_of(op.results) == list(op.result_types()), "the result types are stale"
            for value in op.results:
                assert value.producer is op and value not in visible
                assert value.layout is None or value.layout.shape == value.shape
            op.verify()
        except AssertionError as failure:
            failure.add_note(f"in {op!r}")
            raise
        for inner in op.regions:
            _verify_region(inner, visible)
        defined += op.results
        visible.update(op.results)
    assert all(value in visible for value in region.results), f"a result of {region.results} is not in scope"
    visible.difference_update(defined)
