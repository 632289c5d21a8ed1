"""The generated gradient of a kernel or an expression, under PyTorch's autograd. Imported only once PyTorch is.

An eager call is recorded directly. Under a trace or a transform, the same record is the autograd formula of the call's
op. If the sizes are symbols, the gradient is one opaque op, which is planned when it runs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.lang.errors import LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.fast_paths import value_key
from tilewright.runtime.calls.overlap import overlap
from tilewright.runtime.frameworks.differentiation import extras_of, gradient_for, second_derivative, title_of
from tilewright.runtime.frameworks.libraries import pytorch
from tilewright.runtime.frameworks.torch_tracing import define_op, infos_of, torch, untraced

if TYPE_CHECKING:
    from tilewright.runtime.calls.launchers import Launcher
    from tilewright.runtime.gradients import Gradient

Tensors = Sequence[Any]


class Callee(ABC):
    """A call, apart from its tensors."""

    @abstractmethod
    def resolve(self, tensors: Tensors) -> tuple[Launcher, dict[str, Any]]:
        """The kernel, and its arguments by name. These begin with the tensors, in order."""

    @abstractmethod
    def title(self) -> str: ...

    def count_written(self) -> int:
        """How many of the tensors it writes. In an op they come last, and so do their new values among its outputs."""
        return 0

    def gradient(self, kernel: Launcher, call: Call, wanted: Sequence[str], may_save: bool) -> Gradient:
        return gradient_for(kernel, call, wanted, may_save)


class KernelCallee(Callee):
    def __init__(self, kernel: Launcher, names: Sequence[str], others: Mapping[str, Any]) -> None:
        self._kernel, self._names, self._others = kernel, names, others

    def resolve(self, tensors: Tensors) -> tuple[Launcher, dict[str, Any]]:
        return self._kernel, dict(zip(self._names, tensors), **self._others)

    def title(self) -> str:
        return title_of(self._kernel)

    def count_written(self) -> int:
        header = self._kernel.header
        return sum(name in header.written and name not in header.results for name in self._names)


class _Plan:
    """The gradient for one form of call."""

    def __init__(
        self, callee: Callee, kernel: Launcher, values: Mapping[str, Any], wants: Sequence[bool], may_save: bool
    ) -> None:
        header, tensors = kernel.header, dict(list(values.items())[: len(wants)])
        call = Call(dict(values), infos_of(tensors))
        for name in values.keys() - tensors.keys():
            header.add_value(call, name, values[name])
        wanted = [name for name, is_wanted in zip(tensors, wants) if is_wanted]
        self.written = [name for name in tensors if name in header.written]
        self.gradient = callee.gradient(kernel, call, wanted, may_save and not self.written)
        self.results, self.outputs = header.results, (*header.results, *extras_of(kernel, self.gradient))
        self.scalars = [name for name in values if name in header.scalars]
        self.zeros = {name: _zeros_like(x) if name in wanted else None for name, x in tensors.items()}


_PLANS: BoundedCache[Hashable, _Plan] = BoundedCache(1024)


class Tape(ABC):
    """What the backward pass of one call needs, besides the tensors that autograd saves."""

    callee: Callee

    @abstractmethod
    def kept(self, tensors: Tensors, outputs: Tensors) -> Tensors: ...

    @abstractmethod
    def gradients(self, kept: Tensors, grads: Tensors) -> Tensors:
        """One or None for each of the call's tensors. `grads` has None for an output that nothing depends on."""

    def forward(self, run: Callable[[], Tensors] | None, tensors: Tensors) -> tuple[Tensors, int]:
        """The outputs, and how many of them the caller gets. `run` is the call's op, if it has one."""
        assert run
        return (outputs := run()), len(outputs)

    def backward(self, kept: Tensors, grads: Tensors) -> Tensors:
        """Under `create_graph`, each gradient gets a history that refuses to be differentiated."""
        if not torch.is_grad_enabled():
            return self.gradients(kept, grads)
        with torch.no_grad():
            found = self.gradients(kept, grads)
        present = [x for x in found if x is not None]
        sources = [x for x in (*kept, *grads) if x is not None]
        final = iter(_Final.apply(self.callee, len(present), *present, *sources) if present else ())
        return [None if x is None else next(final) for x in found]


class Planned(Tape):
    """For tensors whose sizes are known. Make it with autograd off."""

    def __init__(self, callee: Callee, tensors: Tensors, wants: Sequence[bool], may_save: bool) -> None:
        kernel, values = callee.resolve(tensors)
        header, key = kernel.header, [kernel, may_save, tensors[0].device, *values, *wants]
        key += [(x.dtype, x.shape) for x in tensors]
        for name, value in list(values.items())[len(tensors) :]:
            if name not in header.scalars or name in header.signature_scalars:
                key.append(value_key(value))
        make = partial(_Plan, callee, kernel, values, wants, may_save)
        try:
            plan = _PLANS.get(whole := tuple(key))
        except TypeError:  # An unhashable value: the full checks report it.
            plan = make()
        self.callee, self._plan, self._values = callee, plan or _PLANS.add(whole, make()), values

    def forward(self, run: Callable[[], Tensors] | None, tensors: Tensors) -> tuple[Tensors, int]:
        plan, values = self._plan, self._values
        for written in plan.written:
            for name in plan.gradient.kept:
                if name in values and share_memory(values, name, written):
                    raise LaunchError(
                        f"{self.callee.title()} writes `{written}`, and its gradient reads the same memory as "
                        f"`{name}`; pass a copy"
                    )
        if run and not plan.gradient.saves:
            return super().forward(run, tensors)
        found = plan.gradient.forward(values)
        return [found[name] for name in plan.outputs], len(plan.results)

    def kept(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        """From here on the tape holds no tensor, so that checkpointing and offloading can free them."""
        plan, values = self._plan, self._values
        self._values = {name: copy(values[name]) for name in plan.scalars}
        values.update(zip(plan.outputs, outputs))
        self._required = {name: _zeros_like(values[name]) for name in plan.gradient.results if plan.gradient.saves}
        return [values[name] for name in plan.gradient.kept]

    def gradients(self, kept: Tensors, grads: Tensors) -> Tensors:
        plan, gradient, found = self._plan, self._plan.gradient, {}
        if given := {name: x for name, x in zip(plan.results, grads) if x is not None and name in gradient.results}:
            given = {name: x.to_dense() if x.is_sparse else x.resolve_neg() for name, x in given.items()}
            if gradient.has_dots:
                given = {name: x.contiguous() if 0 in x.stride() else x for name, x in given.items()}
            given |= {name: zeros() for name, zeros in self._required.items() if name not in given}
            values = dict(zip(gradient.kept, kept), **self._values)
            found = gradient.backward(values, given, torch.are_deterministic_algorithms_enabled())
        return [zeros and (found[name] if name in found else zeros()) for name, zeros in plan.zeros.items()]


class _Deferred(Tape):
    """It keeps every argument and result, for an op that takes them, the gradients, and the places of those wanted."""

    def __init__(self, callee: Callee, op: Callable[..., Tensors], wants: Sequence[bool]) -> None:
        self.callee, self._op, self._wants = callee, op, wants

    def kept(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        """A tensor that is about to be overwritten cannot be saved. Only its type matters, which its new value has.

        The copies let the caller change what the gradient turns out not to read. Inductor does not make them.
        """
        written = self.callee.count_written()
        kept = [*tensors[: len(tensors) - written], *outputs[len(outputs) - written :], *outputs]
        return [x.clone() for x in kept] if is_symbolic(tensors, ()) else kept

    def gradients(self, kept: Tensors, grads: Tensors) -> Tensors:
        count, wanted = len(self._wants), [at for at, is_wanted in enumerate(self._wants) if is_wanted]
        found = iter(self._op([*kept[:count]], [*kept[count:]], [*grads], wanted))
        return [next(found) if is_wanted else None for is_wanted in self._wants]


class _Kernel(torch.autograd.Function):
    """The saved tensors are outputs too, so that a second derivative cannot miss the way through them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Any, ...]:
        make_tape, run, results = call
        ctx.tape = tape = make_tape(tensors, ctx.needs_input_grad[1:])
        outputs, count = tape.forward(run, tensors)
        results += outputs[:count]
        ctx.save_for_backward(*tape.kept(tensors, outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.tape.backward(ctx.saved_tensors, grads)


class _Final(torch.autograd.Function):
    """Returns the first `count` tensors, as depending on all of them. Every level of a transform sees that."""

    generate_vmap_rule = True

    @staticmethod
    def forward(callee: Callee, count: int, *tensors: Any) -> tuple[Any, ...]:
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.callee = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> None:
        raise second_derivative(ctx.callee.title())

    jvp = backward


def _applied(make_tape: Callable[..., Tape], run: Callable[[], Tensors] | None, tensors: Tensors) -> list[Any]:
    """`Function.apply` would hand the call to all the levels of a transform, which an op visits one by one."""
    results: list[Any] = []
    outputs = super(torch.autograd.Function, _Kernel).apply((make_tape, run, results), *tensors)
    return [*outputs[: len(results)]]


def recorded(callee: Callee, tensors: Tensors) -> Any:
    """Makes an eager call that autograd records."""
    if torch.compiler.is_dynamo_compiling():  # Where a trace ended in an error, it tries each function further in.
        return untraced(recorded, callee, tensors)
    results = _applied(partial(Planned, callee, may_save=True), None, tensors)
    return results[0] if len(results) == 1 else tuple(results) or None


class Formula:
    """The autograd formula of an op whose last arguments are its tensors, integers and floats, for `define_op`."""

    def __init__(self, name: str, parameters: str, callee: Callable[..., Callee]) -> None:
        """`callee` takes the op's arguments but for the tensors."""
        self._callee = callee
        schema = f"{name}_backward({parameters}, Tensor[] results, Tensor?[] grads, int[] wanted) -> Tensor[]"
        self._op = define_op(schema, self._real, self._fake)

    def __call__(self, run: Callable[[], Tensors], arguments: Sequence[Any]) -> list[Any]:
        if not torch._C._are_functorch_transforms_active():
            return _applied(partial(self._tape, arguments, True), run, arguments[-3])

        def run_at_lower_levels() -> Tensors:
            with torch.enable_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(True):
                return run()

        with import_whole("torch._functorch.utils").enable_single_level_autograd_function():
            return _applied(partial(self._tape, arguments, False), run_at_lower_levels, arguments[-3])

    def _tape(self, arguments: Sequence[Any], may_save: bool, tensors: Tensors, wants: Sequence[bool]) -> Tape:
        *head, _, integers, floats = arguments
        if is_symbolic(tensors, integers):
            return self.deferred(arguments, wants)
        return Planned(self._callee(*head, integers, floats), tensors, wants, may_save)

    def deferred(self, arguments: Sequence[Any], wants: Sequence[bool]) -> Tape:
        *head, _, integers, floats = arguments
        callee = self._callee(*head, integers, floats)
        return _Deferred(callee, lambda tensors, *rest: self._op(*head, tensors, integers, floats, *rest), wants)

    def _real(self, *arguments: Any) -> list[Any]:
        *head, tensors, integers, floats, results, grads, wanted = arguments
        wants = [at in wanted for at in range(len(tensors))]
        tape = Planned(self._callee(*head, integers, floats), tensors, wants, may_save=False)
        found = tape.gradients(tape.kept(tensors, results), grads)
        return [found[at].contiguous() for at in wanted]

    def _fake(self, *arguments: Any) -> list[Any]:
        tensors, wanted = arguments[-6], arguments[-1]
        return [tensors[at].new_empty(tensors[at].shape) for at in wanted]


def is_symbolic(tensors: Tensors, numbers: Iterable[Any]) -> bool:
    sizes = (size for x in tensors for size in (*x.shape, *x.stride()))
    return any(isinstance(x, torch.SymInt) for x in (*sizes, *numbers))


def check_all_tensors(arrays: Mapping[str, Any]) -> None:
    for name, x in arrays.items():
        if not isinstance(x, torch.Tensor):
            raise LaunchError(f"`{name}` must be a PyTorch tensor too, since autograd keeps the arrays of this call")


def _zeros_like(x: Any) -> Callable[[], Any]:
    return partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)


def share_memory(values: Mapping[str, Any], first: str, second: str) -> bool:
    library, a, b = pytorch(), values[first], values[second]
    if library.needs_op(a) or library.needs_op(b):
        return torch._C._is_alias_of(a, b)
    return overlap(library.memory(first, a), library.memory(second, b))
