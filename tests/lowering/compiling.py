"""Short ways from source text to what the compiler made of it."""

from textwrap import dedent

import pytest

import tilewright as tw
from tilewright.semantic.ir import ops


def build(source, *, target="sm_90a", strict=False, debug=False, **arguments):
    """Of the kernel named `k`."""
    return tw.compile(dedent(source).lstrip("\n"), target=target, strict=strict, debug=debug).k.build(**arguments)


def lowered(source, **options):
    return build(source, **options).lowered


def faults(source, **options):
    with pytest.raises(tw.CompileError) as caught:
        lowered(source, **options)
    return caught.value.diagnostics


def ops_of(kind, region):
    return [op for op in region.walk() if isinstance(op, kind)]


def synchronization(region):
    """The names of the ops that touch memory or synchronize, in program order."""
    kinds = (ops.Load, ops.Store, ops.Atomic, ops.RoleBarrier, ops.ProxyFence, ops.Arrive, ops.Wait, ops.Wgmma)
    return [op.name for op in ops_of((*kinds, ops.TmaLoad, ops.TmaStore, ops.TmaStoreWait), region)]
