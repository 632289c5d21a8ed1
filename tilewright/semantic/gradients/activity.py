"""Finds the values that lie between a wanted argument and a result, and refuses what cannot be differentiated there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.stages import Write
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, reachable
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.ops.values import formula_of
from tilewright.semantic.ir.size_expressions import free_names

BY_HAND = "write the kernel plainly, or give it a backward pass with `torch_op(backward=...)` or `jax.custom_vjp`"


def active_values(body: Region, wanted: Iterable[Value], written: Collection[Value]) -> set[Value]:
    """The values and tensors that depend on what is wanted, and on which one of the written tensors depends."""
    onward, back = defaultdict[Value, list[Value]](list), defaultdict[Value, list[Value]](list)
    for op in body.walk():
        for source, target in _flows(op):
            onward[source].append(target)
            back[target].append(source)
    return reachable(wanted, onward) & reachable(written, back)


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """An integer passes a dependence on only if it holds a float's bits."""
    sources, targets = op.operands, op.results
    match op:
        case traits.ControlFlow():
            for *passed, result in op.ties():
                yield from ((x, result) for x in passed)
                yield from [(result, passed[1])] if isinstance(op, ops.Loop) else ()
            return
        case ops.StopGradient():
            sources = [op.through] if op.through else []
        case ops.CustomGradient():
            yield from zip(op.values, op.results)
            sources = list(op.inputs)
        case ops.Load():
            sources = [root_buffer(op.view.memory), op.other]
        case ops.Store():
            sources, targets = [op.value], [root_buffer(op.view.memory)]
        case ops.Atomic():
            yield from ((root_buffer(op.view.memory), x) for x in op.results)
            sources, targets = list(op.values), [root_buffer(op.view.memory)]
        case traits.Combines() | ops.InlinePtx() if op.regions:
            (function,) = op.regions
            yield from zip(op.operands * 2, function.arguments)
            yield from zip(function.results, op.results)
            if isinstance(op, ops.InlinePtx):
                return
            yield from zip(function.results * 2, function.arguments)
            yield from zip(op.operands, op.results)
            return
    keeps_bits = formula_of(op) is Formula.BITCAST or isinstance(op, ops.InlinePtx)
    for source in sources:
        for target in targets:
            kinds = source.dtype, target.dtype
            if all(x.is_float for x in kinds) or all(x.is_integer for x in kinds) or keeps_bits:
                yield source, target


def differentiable_results(cx: Context, wanted: Collection[Value]) -> list[Value]:
    """The results that depend on what is wanted. Raises `CompileError` if a gradient would be lost on the way."""
    program = cx.program
    for op in program.body.walk():
        if not (op.portable or isinstance(op, ops.Print | ops.Assert | ops.Mark)):
            what = "it has roles of its own" if isinstance(op, ops.Specialize) else f"it uses `{op.name}`"
            raise cx.refusal(op.span, what, BY_HAND)
    if program.cluster_size > 1:
        raise cx.refusal(program.span, "it runs in clusters", BY_HAND)
    tensors = [x for x in program.passed if getattr(x.value.type, "mutable", False)]
    outputs = [x.value for x in tensors if x.value.dtype.is_float]
    active, used = active_values(program.body, wanted, outputs), used_values(program.body)
    for parameter in program.parameters:
        filled_by = [] if parameter.fill is None else free_names(parameter.fill)
        if names := [x.name for x in wanted if x.name in filled_by]:
            what = f"`{parameter.name}` is filled from `{names[0]}`"
            raise cx.refusal(parameter.span, what, "store that value in the kernel's body instead")
    results = [x.value for x in tensors if x.is_result and x.value in active]
    for op in program.body.walk():
        if isinstance(op, Write):
            _check_write(cx, op, active, results, wanted)
        if isinstance(op, ops.Load | ops.Atomic) and not used.isdisjoint(op.results) and op.result in active:
            memory = root_buffer(op.view.memory)
            if memory in active and memory not in wanted:
                help = "keep the value in a variable, or split the kernel in two"
                raise cx.refusal(op.span, f"a gradient would pass through {_named(memory)}, which it reads back", help)
        why = op.why_no_derivative if isinstance(op, traits.Differentiable) else None
        if why and any(x in active and x.dtype.is_float for x in op.results):
            raise cx.refusal(op.span, f"a gradient would pass through {why[0]}", why[1])
    return results


def _check_write(cx: Context, op: Write, active: set[Value], results: list[Value], wanted: Collection[Value]) -> None:
    tensor = root_buffer(op.view.memory)
    is_argument = any(x.value is tensor and not x.is_result for x in cx.program.passed)
    if is_argument and (tensor in wanted or not active.isdisjoint(op.operands[1:])):
        help = "write to a result instead; if no gradient should pass, store `stop_gradient(...)` of the value"
        raise cx.refusal(op.span, f"it overwrites `{tensor.name}` in place", help)
    if tensor not in results:
        return
    if isinstance(op, ops.Atomic) and op.kind is not ops.AtomicKind.ADD:
        help = "write a result for each block, and combine those in another kernel"
        raise cx.refusal(op.span, f"`atomic_{op.kind.spelling}` has no derivative", help)
    others = (x for x in cx.program.body.walk() if isinstance(x, Write) and x.view.memory is tensor)
    if isinstance(op, ops.Store) and any(isinstance(x, ops.Atomic) for x in others):
        help = f"use only `atomic_add`, and declare the result as `{tensor.name}: ... = 0`"
        raise cx.refusal(op.span, f"it both stores to `{tensor.name}` and adds to it", help)


def _named(memory: Value) -> str:
    return f"`{memory.name}`" if memory.name else "a buffer"
