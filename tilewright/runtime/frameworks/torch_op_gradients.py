"""The generated gradient of a kernel's own op. This module is imported only once PyTorch is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.runtime.calls.launchers import Launcher
from tilewright.runtime.frameworks.torch_gradients import KernelCallee, Planned, Tape, is_symbolic
from tilewright.runtime.frameworks.torch_kernels import GRADIENT, encode
from tilewright.runtime.frameworks.torch_op_names import GENERATED


def register(op: Any, kernel: Launcher, by_name: Callable[..., dict[str, Any]]) -> None:
    """`by_name` makes the kernel's arguments of the op's positional and named ones."""
    header = kernel.header

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any, keyword_only_inputs: Any = None) -> None:
        values = by_name(inputs, {name: x for name, x in (keyword_only_inputs or {}).items() if x is not None})
        tensors = {name: x for name, x in values.items() if name in header.tensors}
        ctx.names, ctx.tape = [*tensors], _tape(kernel, tensors, {x: values[x] for x in values if x not in tensors})
        ctx.save_for_backward(*ctx.tape.kept([*tensors.values()], output if header.results[1:] else (output,)))
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = dict(zip(ctx.names, ctx.tape.backward(ctx.saved_tensors, grads)))
        # The dispatcher leaves out the last arguments where they have their defaults.
        return tuple(map(found.get, header.positional[: len(ctx.needs_input_grad)]))

    op.register_autograd(gradients, setup_context=save)
    GENERATED.add(gradients)


def _tape(kernel: Launcher, tensors: Mapping[str, Any], others: Mapping[str, Any]) -> Tape:
    """An op whose kernel has no gradient still runs. The deferred op raises the error, if a backward pass comes."""
    given, wants = [*tensors.values()], [x.requires_grad for x in tensors.values()]
    if not is_symbolic(given, others.values()):
        with suppress(LaunchError):
            return Planned(KernelCallee(kernel, [*tensors], others), given, wants, may_save=False)
    encoded = encode(kernel, others, (*tensors, *kernel.header.results))
    assert encoded, "the numbers came through an op's schema"
    return GRADIENT.deferred((encoded[0], given, *encoded[1:]), wants)
