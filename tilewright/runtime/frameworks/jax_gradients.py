"""The generated gradient of a kernel, as a `custom_vjp`. This module is imported only once JAX is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.frameworks.differentiation import extras_of, gradient_for, second_derivative, title_of
from tilewright.runtime.frameworks.jax_calls import jax, varying_like

if TYPE_CHECKING:
    from tilewright.runtime.calls.launchers import Launcher
    from tilewright.runtime.gradients import Gradient

Named = dict[str, Any]
_EXTRAS = 8
"""How many tensors a forward pass may save besides its arguments and results. With more, they are computed again."""


class Differentiable:
    """Call it as `launch`, with JAX's arrays and scalars by name. It returns by name all that the kernel writes.

    JAX 0.10 pairs the residuals of one trace of the forward rule with the tree of the latest, so all trees must be
    alike, whatever is wanted. The residuals are therefore every operand, a padded list of the other tensors that are
    kept, and an empty array whose extent is the number of the gradient. XLA drops the operands that are not read.
    """

    def __init__(
        self, kernel: Launcher, call: Call, constants: Mapping[str, Any], launch: Callable[[Named], Named]
    ) -> None:
        """`constants` are the arguments that are not JAX's."""
        self._kernel, self._call, self._constants, self._launch = kernel, call, constants, launch
        self._written = [name for name in call.tensors if name in kernel.header.written]
        self._gradients: list[Gradient] = []
        self._function = jax.custom_vjp(lambda operands: launch(operands))
        self._function.defvjp(self._forward, self._backward, symbolic_zeros=True)
        self._final = jax.custom_jvp(lambda values: values)
        self._final.defjvp(self._refuse)

    def __call__(self, operands: Named) -> Named:
        if not (self._kernel.header.results or self._written):
            return self._launch(jax.lax.stop_gradient(operands))
        found = self._function(varying_like(operands, operands))
        # A gradient that would pass through one of these is refused, so they are constants.
        return found | {name: jax.lax.stop_gradient(found[name]) for name in self._written}

    def _refuse(self, primals: Any, tangents: Any) -> None:
        raise second_derivative(title_of(self._kernel))

    def _forward(self, primals: Named) -> tuple[Named, Any]:
        kernel, operands = self._kernel, {name: x.value for name, x in primals.items()}
        values = self._final(operands)
        floats = [name for name, x in operands.items() if jax.numpy.issubdtype(x.dtype, jax.numpy.floating)]
        wanted = [name for name in floats if primals[name].perturbed]
        traced = [name for name in operands if name in kernel.header.scalars]
        gradient = gradient_for(kernel, self._call, wanted, not self._written, traced)
        if len(extras_of(kernel, gradient)) > _EXTRAS:
            gradient = gradient_for(kernel, self._call, wanted, False, traced)
        found = gradient.forward({**values, **self._constants}) if gradient.saves else self._launch(values)
        results = {name: found[name] for name in (*kernel.header.results, *self._written)}
        if gradient not in self._gradients:
            self._gradients.append(gradient)
        marker = jax.numpy.zeros((0, self._gradients.index(gradient)))
        made = [found[name] for name in gradient.kept if name not in operands]
        made += [jax.numpy.zeros(0) for _ in range(len(results) + _EXTRAS - len(made))]
        return results, (marker, operands, made)

    def _backward(self, residuals: Any, cotangents: Named) -> tuple[Named]:
        marker, operands, made = residuals
        gradient, grads = self._gradients[marker.shape[-1]], {}
        is_zero = {name: isinstance(cotangents[name], jax.custom_derivatives.SymbolicZero) for name in gradient.results}
        if all(is_zero.values()):
            return (dict.fromkeys(operands),)
        for name in gradient.results:
            if not is_zero[name]:
                grads[name] = cotangents[name]
            elif gradient.saves:
                grads[name] = jax.numpy.zeros(cotangents[name].shape, cotangents[name].dtype)
        values = operands | dict(zip((name for name in gradient.kept if name not in operands), made))
        values, grads = self._final((values, grads))
        # An eager `jax.grad` hands back a Python number where an array of no axes was traced.
        values |= {name: jax.numpy.asarray(x) for name, x in values.items() if name in self._call.tensors}
        found = gradient.backward({**values, **self._constants}, grads)
        return (
            {
                name: found[name].reshape(jax.numpy.shape(x)).astype(x.dtype) if name in found else None
                for name, x in operands.items()
            },
        )
