"""Which values change from one iteration of an innermost loop to the next."""

from __future__ import annotations

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value


def varying_values(body: Region) -> set[Value]:
    """Any other value inside such a loop is computed by pure ops from values outside it."""
    varying = set[Value]()
    for loop in body.walk():
        if isinstance(loop, ops.Loop) and loop.is_innermost:
            varying.update(loop.body.arguments)
            for op in loop.body.walk():
                if not op.pure or op.regions or not varying.isdisjoint(op.operands):
                    varying.update(op.results, *(region.arguments for region in op.regions))
    return varying
