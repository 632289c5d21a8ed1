"""What the ops of kernels, expressions and the library share. This module is imported only once PyTorch is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.frameworks.arrays import ArrayInfo, made_up_address, unsupported_dtype
from tilewright.runtime.frameworks.libraries import dtype_of
from tilewright.runtime.tracing import constant_in_trace
from tilewright.semantic.ir.dtypes import DType

torch: Any = import_whole("torch")
import_whole("torch.fx.experimental.symbolic_shapes")
LIBRARY = torch.library.Library("tilewright", "FRAGMENT")


def define_op(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    batched: Callable[..., Any] | None = None,
    differentiable: Callable[..., Any] | None = None,
) -> Any:
    """Registers `torch.ops.tilewright.NAME`. Without a rule for `vmap`, it is called for each index.

    `differentiable(run, arguments)` serves a call that autograd must record, where `run()` makes the call itself.
    """
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.tilewright, name).default
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    LIBRARY.impl(name, partial(_under_autograd, op, differentiable), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    torch.library.register_vmap(op, batched or partial(in_a_loop, op), lib=LIBRARY)
    return op


def keep_in_order(op: Any) -> None:
    """For the op of a kernel that writes nothing, and so is there to print or to assert. A trace would drop it."""
    effects = import_whole("torch._higher_order_ops.effects")
    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def _under_autograd(op: Any, differentiable: Callable[..., Any] | None, keys: Any, *arguments: Any) -> Any:
    """Each level of a transform comes here with its own tensors. PyTorch would drop a derivative that an op lacks."""

    def run() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    refuse_tangents(op, arguments)
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
        return run()
    if differentiable is None:
        raise LaunchError(f"a tensor has `requires_grad`, and `{op.name()}` has no gradient; detach the tensor")
    return differentiable(run, arguments)


def refuse_tangents(op: Any, arguments: Sequence[Any]) -> None:
    if torch.autograd.forward_ad._current_level >= 0:
        tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise LaunchError(f"`{op.name()}` has no forward-mode derivative; use reverse mode, or detach the tensor")


def types_of(tensors: Mapping[str, Any]) -> dict[str, tuple[DType, tuple[Any, ...]]]:
    """Each tensor's dtype and shape, once they are seen to be on one device."""
    found, first = {}, next(iter(tensors), "")
    for name, tensor in tensors.items():
        if tensor.device != tensors[first].device:
            raise LaunchError(f"`{name}` is on {tensor.device}, and `{first}` is on {tensors[first].device}")
        if (dtype := dtype_of(tensor.dtype)) is None:
            raise unsupported_dtype(name, tensor.dtype)
        found[name] = dtype, tuple(tensor.shape)
    return found


def infos_of(tensors: Mapping[str, Any]) -> dict[str, ArrayInfo]:
    """As if the tensors had memory, aligned and apart. This specializes a trace on their sizes."""
    found = {}
    for at, (name, (dtype, shape)) in enumerate(types_of(tensors).items()):
        x = tensors[name]
        device = (x.device.index or 0) if x.is_cuda else None
        found[name] = ArrayInfo.of(dtype, (*map(int, shape),), (*map(int, x.stride()),), made_up_address(at), device)
    return found


def are_tensors(arrays: Mapping[str, Any]) -> bool:
    """Whether an op can take the arrays."""
    return len(arrays) > 0 and all([isinstance(x, torch.Tensor) for x in arrays.values()])  # noqa: C419


def wanted_of(arrays: Mapping[str, Any]) -> list[str]:
    """The names of those whose gradients autograd may ask for."""
    if not torch.is_grad_enabled():
        return []
    return [name for name, x in arrays.items() if isinstance(x, torch.Tensor) and x.requires_grad]


def constant(value: Any) -> Any:
    """The value of a number that a trace may hold as a symbol. The trace then serves only that value."""
    if isinstance(value, torch.SymInt | torch.SymFloat) or (
        torch.compiler.is_dynamo_compiling() and isinstance(value, int | float)
    ):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def split_numbers(numbers: Sequence[Any], may_be_u64: bool = False) -> tuple[str, list[Any], list[Any]] | None:
    """A letter for the kind of each number, the integers, and the floats. None if an op cannot take one of them."""
    kinds, integers, floats, shapes = "", [], [], torch.fx.experimental.symbolic_shapes
    # A guard makes `torch.compile` trace again for a huge number, but is an error for a size that is to have no bound.
    holds = shapes.guard_or_false if may_be_u64 and not _is_exporting() else shapes.statically_known_true
    for number in numbers:
        if isinstance(number, (float, torch.SymFloat)):
            kinds += "f"
            floats.append(number)
        elif isinstance(number, bool):
            kinds += "b"
            integers.append(int(number))
        elif isinstance(number, (int, torch.SymInt)) and not (holds(number >= 2**64) or holds(number < -(2**63))):
            is_huge = holds(number >= 2**63)
            kinds += "u" if is_huge else "i"
            integers.append(number - 2**63 if is_huge else number)
        else:
            return None
    return kinds, integers, floats


@constant_in_trace
def _is_exporting() -> bool:
    """PyTorch 2.11 says that it is whenever the question itself is traced."""
    return torch.compiler.is_exporting()


def joined_numbers(kinds: str, integers: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
    whole, real = iter(integers), iter(floats)
    return [
        next(real) if x == "f" else bool(next(whole)) if x == "b" else next(whole) + 2**63 * (x == "u") for x in kinds
    ]


def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function outside any graph of `torch.compile`, for arrays that no op takes."""
    return (torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function)(*arguments)


def moved_first(values: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    """Makes the axis that `vmap` maps the first of each tensor. A list of values has a list of axes."""
    return _mapped(lambda x, axis: x.movedim(axis, 0), values, axes)


def in_a_loop(op: Any, info: Any, axes: Sequence[Any], /, *arguments: Any, **named: Any) -> tuple[Any, Any]:
    """The rule of `vmap` that calls the op for each index."""
    size, values = info.batch_size, moved_first(arguments, axes)
    for argument, value, axis in zip(op._schema.arguments, values, axes):
        if argument.alias_info and value is not None and None in (axis if isinstance(axis, list) else [axis]):
            raise LaunchError("a tensor that is written under `vmap` must be mapped too")
    if size:
        each = [op(*_mapped(lambda x, _, at=at: x[at], values, axes), **named) for at in range(size)]
    else:  # One call on zeros gives the shapes.
        each = [op(*_mapped(lambda x, _: x.new_zeros(x.shape[1:]), values, axes), **named)]
    if each[0] is None:
        return None, None
    if isinstance(each[0], torch.Tensor):
        return torch.stack(each)[:size], 0
    return type(each[0])(torch.stack(parts)[:size] for parts in zip(*each)), type(each[0])([0] * len(each[0]))


def _mapped(change: Callable[..., Any], values: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    return [
        x if axis is None else _mapped(change, x, axis) if isinstance(axis, list) else change(x, axis)
        for x, axis in zip(values, axes)
    ]
