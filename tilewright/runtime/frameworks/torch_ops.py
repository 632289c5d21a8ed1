"""A kernel as a `torch.library` custom op.

`kernel scale(x: &mut f32[N], by: f32 = 2) -> (y: f32[N])` has the schema `(Tensor(a0!) x, float by=2.0) -> Tensor`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from tilewright.lang.errors import CompileError, Error, LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.lang.syntax import names_in
from tilewright.runtime import frameworks
from tilewright.runtime.calls.arguments import static_value
from tilewright.runtime.calls.launchers import Launcher
from tilewright.runtime.calls.result_shapes import ResultShapes
from tilewright.runtime.frameworks.torch_op_names import OPS, free_name, stem_of
from tilewright.semantic.checker.constants import evaluate_with
from tilewright.semantic.checker.modules import KernelDefinition
from tilewright.semantic.checker.signature import Argument, bind
from tilewright.semantic.ir.dtypes import BOOL, DType
from tilewright.semantic.ir.formulas import Formula


def make_op(
    run: Launcher,
    kernel: KernelDefinition,
    identity: object,
    name: str | None,
    backward: Callable[..., Any] | None,
    given: Mapping[str, object],
) -> Any:
    """Registers the op. `identity` covers the sources and settings, so the default name changes with the code."""
    try:
        torch = import_whole("torch")
    except ImportError as error:
        raise Error(f"a custom op needs PyTorch ({error}); run `pip install torch`") from None
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise Error(f"the name of an op is of the form `my_project::{kernel.name}`, and this is {name!r}")
    signature, given = kernel.signature, {key: static_value(value) for key, value in given.items()}
    statics = evaluated_statics(kernel, given)
    mutated = [x.name for x in signature.arguments if x.mutable]
    if backward is not None and (mutated or not signature.results):
        why = f"it writes to `{mutated[0]}`" if mutated else "it has no result"
        raise Error(f"PyTorch takes no backward for `{kernel.name}`, because {why}; write to a result instead")
    names = [x.name for x in signature.arguments]
    optional = {x.name for x in signature.arguments if x.optional or x.has_default}

    def passed(arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        values = dict(zip(names, arguments)) | named
        return {key: value for key, value in values.items() if value is not None or key not in optional}

    def real(*arguments: Any, **named: Any) -> Any:
        return run(**passed(arguments, named), **given)

    def fake(*arguments: Any, **named: Any) -> Any:
        results = empty_results(torch, kernel, statics, passed(arguments, named))
        return results[0] if len(results) == 1 else tuple(results) or None

    if name is None:
        name = free_name(stem := stem_of(kernel.name, identity, sorted(given.items()), backward), backward)
        if backward is not None:  # An exported program may know the op by its stem, and then means the latest.
            make_op(run, kernel, identity, stem, backward, given)
    op = torch.library.custom_op(name, real, mutates_args=mutated, schema=schema_of(kernel, statics))
    OPS[name] = op, backward
    op.register_fake(fake)
    op.register_vmap(partial(frameworks.torch_tracing.in_a_loop, _overload(torch, name)))
    if not (mutated or signature.results):
        frameworks.torch_tracing.keep_in_order(_overload(torch, name))
    if backward is not None:
        _register_backward(op, kernel, backward)
    elif signature.results and not mutated:
        frameworks.torch_op_gradients.register(op, run, lambda *both: passed(*both) | given)
    if hasattr(torch.library, "get_kernel"):  # from PyTorch 2.9 on
        _refuse_lost_derivatives(torch, op._lib, name, kernel)
    return op


def evaluated_statics(kernel: KernelDefinition, given: Mapping[str, object]) -> dict[str, object]:
    """The values of compile-time parameters, which may be given as text."""
    bound = bind(kernel, given, {}, sample=True).statics
    return {name: bound[name] for name in given}


def schema_of(kernel: KernelDefinition, statics: Mapping[str, object]) -> str:
    signature, items = kernel.signature, list[str]()
    for at, argument in enumerate(signature.arguments):
        if argument.is_tensor:
            kind = f"Tensor(a{at}!)" if argument.mutable else "Tensor"
            kind, default = (f"{kind}?", "None") if argument.optional else (kind, None)
        else:
            kind, default = _scalar_schema(kernel, argument, statics)
        is_last = all(x.optional or x.has_default for x in signature.arguments[at:])
        items.append(f"{kind} {argument.name}" + (f"={default}" if default and is_last else ""))
    seen = {node.name for x in signature.arguments for node in names_in(*x.extents)}
    sure = {node.name for x in signature.arguments if not x.optional for node in names_in(*x.extents)}
    wanted = {node.name for x in signature.results for node in names_in(*x.extents)}
    if free := [name for name in signature.dimensions if name in wanted - sure]:
        items += ["*", *(f"SymInt? {name}=None" if name in seen else f"SymInt {name}" for name in free)]
    results = ", ".join("Tensor" for _ in signature.results)
    return f"({', '.join(items)}) -> {results if len(signature.results) == 1 else f'({results})'}"


def _scalar_schema(kernel: KernelDefinition, argument: Argument, statics: Mapping[str, object]) -> tuple[str, Any]:
    """A scalar's schema type and default. One that a schema cannot hold becomes `None`, and the kernel applies it."""
    dtype = default = None
    with suppress(CompileError):  # either may depend on a parameter that only a call gives
        dtype = evaluate_with(argument.dtype, kernel.namespace, dict(statics))
    with suppress(CompileError):
        default = argument.node.default and evaluate_with(argument.node.default, kernel.namespace, dict(statics))
    kind = "Scalar"
    if isinstance(dtype, DType):
        kind = "bool" if dtype is BOOL else "float" if dtype.is_float else "SymInt"
    if not argument.has_default:
        return kind, None
    if not isinstance(default, int | float) or not math.isfinite(default) or abs(default) >= 1 << 53:
        return f"{kind}?", "None"
    return kind, repr(float(default) if kind == "float" else bool(default) if kind == "bool" else default)


def empty_results(torch: Any, kernel: KernelDefinition, statics: Mapping[str, object], values: dict[str, Any]) -> Any:
    """A list of the results that are not among the `values`."""
    given = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    numbers = {name: value for name, value in values.items() if name not in given and value is not None}
    formulas = {Formula.MINIMUM: torch.sym_min, Formula.MAXIMUM: torch.sym_max}
    results = ResultShapes(kernel, statics, frameworks.torch_tracing.types_of(given), numbers, formulas).results()
    return empty_tensors(torch, results, next((tensor.device for tensor in given.values()), "cpu"))


def empty_tensors(torch: Any, types: Iterable[tuple[DType, Sequence[Any]]], device: object) -> list[Any]:
    return [torch.empty(shape, dtype=getattr(torch, dtype.numpy_name), device=device) for dtype, shape in types]


def _register_backward(op: Any, kernel: KernelDefinition, backward: Callable[..., Any]) -> None:
    arguments, several = kernel.signature.arguments, len(kernel.signature.results) > 1
    tensors = [at for at, argument in enumerate(arguments) if argument.is_tensor]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any, keyword_only_inputs: object = None) -> None:
        ctx.scalars = [None if at in tensors else value for at, value in enumerate(inputs)]
        ctx.save_for_backward(*(inputs[at] for at in tensors), *(output if several else (output,)))

    def gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        inputs, results = dict(enumerate(ctx.scalars)) | dict(zip(tensors, saved)), tuple(saved[len(tensors) :])
        found = backward(grads if several else grads[0], results if several else results[0], *inputs.values())
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(tensors):
            names = ", ".join(f"`{arguments[at].name}`" for at in tensors)
            raise LaunchError(
                f"the backward of `{kernel.name}` must return a gradient or `None` for each of {names}, "
                f"and returned {len(found)}"
            )
        by_place = dict(zip(tensors, found))
        # The dispatcher leaves out the last arguments where they have their defaults.
        return tuple(by_place.get(at) if wanted else None for at, wanted in enumerate(ctx.needs_input_grad))

    op.register_autograd(gradients, setup_context=save)


def _refuse_lost_derivatives(torch: Any, library: Any, name: str, kernel: KernelDefinition) -> None:
    """Autograd drops the tangents that reach a custom op, and differentiates what one writes as if it had never run.

    So a written tensor that requires grad first gets a step in its history that refuses to be differentiated. PyTorch
    then also applies its own rules for writes in place, such as that a leaf takes none.
    `library` is the op's own, so all this goes when another op takes its name.
    """
    overload, refuse = _overload(torch, name), _refusing_op(torch)
    refuse_tangents = frameworks.torch_tracing.refuse_tangents
    mutates = any(x.mutable for x in kernel.signature.arguments)

    def forward(ctx: Any, argument: str, written: Any) -> Any:
        ctx.argument = argument
        ctx.mark_dirty(written)
        return written

    def backward(ctx: Any, grad: Any) -> tuple[None, Any]:
        message = (
            f"the gradient passes through `{ctx.argument}`, which `{kernel.name}` wrote in place; write to a result "
            "instead, or call it under `torch.no_grad()`"
        )
        return None, refuse(grad, message)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    overwrite: Any = type("Overwrite", (torch.autograd.Function,), methods)

    def tracked(usual: Any, keys: Any, /, *arguments: Any, **named: Any) -> Any:
        if mutates:
            refuse_tangents(overload, arguments)
        for argument, value in zip(kernel.signature.arguments, arguments):
            if argument.mutable and value is not None and value.requires_grad and torch.is_grad_enabled():
                overwrite.apply(argument.name, value)
        found = usual.call_boxed(keys, *arguments, **named)
        results = (found,) if isinstance(found, torch.Tensor) else found or ()
        if any(x.is_floating_point() for x in results):
            refuse_tangents(overload, arguments)
        return found

    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(overload, partial(tracked, torch.library.get_kernel(overload, key)), key, with_keyset=True)


def _overload(torch: Any, name: str) -> Any:
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short).default


@cache
def _refusing_op(torch: Any) -> Any:
    """An op that raises when run but not when traced, since `torch.compile` traces even a backward that never runs."""

    def refuse(grad: Any, message: str) -> Any:
        raise LaunchError(message)

    schema = "(Tensor grad, str message) -> Tensor"
    op = torch.library.custom_op("tilewright::refuse_gradient", refuse, mutates_args=(), schema=schema)
    op.register_fake(lambda grad, message: torch.empty_like(grad))
    return op
