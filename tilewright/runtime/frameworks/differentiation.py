"""What PyTorch and JAX share in differentiating a kernel: finding its gradient, and the errors where it has none."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from tilewright.lang.errors import LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.calls.arguments import Call

if TYPE_CHECKING:
    from tilewright.runtime.calls.launchers import Launcher
    from tilewright.runtime.gradients import Gradient


def gradient_for(
    kernel: Launcher, call: Call, wanted: Collection[str], may_save: bool, traced: Collection[str] = ()
) -> Gradient:
    """Of the call's tensors, only the dtypes, the shapes and the device count."""
    check_differentiable(kernel, call.tensors, wanted)
    kernel.header.check_complete(call.values)
    gradient_of = import_whole("tilewright.runtime.gradients").gradient_of  # Most programs never need it.
    return gradient_of(kernel, kernel.header.bind(call), wanted, call.device, may_save, traced)


def check_differentiable(kernel: Launcher, tensors: Collection[str], wanted: Collection[str]) -> None:
    """Refuses what can be seen without the kernel's body. `torch.compile` traces this function."""
    if not hasattr(kernel, "definition"):
        raise LaunchError(
            f"`{kernel.name}` is from a bundle, which has no source to derive a gradient from; load its `.tile` file, "
            "or keep gradients from its arguments"
        )
    for name in tensors:
        if name in kernel.header.results:
            raise LaunchError(
                f"`{name}` is a result buffer, and a call of `{kernel.name}` that is given one has no gradient; "
                "leave it out, or keep gradients from the arguments"
            )
        if name in kernel.header.written and name in wanted:
            raise LaunchError(
                f"`{name}` needs a gradient, and `{kernel.name}` writes it in place; write to a result instead, "
                "or keep gradients from it"
            )


def extras_of(kernel: Launcher, gradient: Gradient) -> list[str]:
    """The tensors that the forward pass makes only for the backward pass."""
    return [name for name in gradient.kept if name not in kernel.header.tensors]


def title_of(kernel: Launcher) -> str:
    return f"`{kernel.name}` at {getattr(kernel, 'span', 'no source')}"


def second_derivative(title: str) -> LaunchError:
    return LaunchError(
        f"{title} cannot be differentiated twice; write this step in the framework's own ops, or detach its gradient"
    )
