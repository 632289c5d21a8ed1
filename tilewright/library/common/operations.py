"""An operation of the library, in three steps: its results' shapes, a launch plan, and the plan's execution.

Only the last sees an address. PyTorch and JAX trace the first, and make the others an op of their own: see
`with_torch.py` and `with_jax.py`. An eager call keeps its route, for later calls with such options and arrays.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilewright.lang.errors import LaunchError
from tilewright.library import common
from tilewright.library.common.kinds import Kind
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import Array, Operand, Result
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.calls.arguments import not_an_array
from tilewright.runtime.calls.codegen import FunctionBuilder
from tilewright.runtime.calls.fast_paths import MISS
from tilewright.runtime.calls.launch_plans import Scalar
from tilewright.runtime.calls.overlap import check_overlaps
from tilewright.runtime.calls.planned_calls import PlannedCall, Run, runner
from tilewright.runtime.frameworks.arrays import ArrayInfo, check_one_device
from tilewright.runtime.frameworks.libraries import is_foreign, library_of, with_borrowed
from tilewright.runtime.tracing import is_for_jax

Call = SimpleNamespace
"""An operation's arrays, options and scalars, by name. An absent array is None."""
Results = tuple[Array, ...]
"""An absent one is None, or under a trace of PyTorch an empty tensor."""
Matcher = Callable[..., bool]

OPERATIONS: dict[str, Operation] = {}
"""By name, those whose families have been imported."""
_ROUTES_FOR_SHAPES = 8


class Route(NamedTuple):
    run: Run
    matchers: Sequence[Matcher] | None = None
    """A predicate for each array that is present, then any that take nothing. Without them, the route serves once."""


class Autocast(NamedTuple):
    """Where PyTorch autocasts its op `like`, the arrays are cast."""

    like: str
    arrays: tuple[str, ...]
    to: str
    """`"lower"` for autocast's own dtype, `"f32"`, or the name of the array whose dtype they take."""


class Operation(ABC):
    """`apply` takes a tuple of arrays, one of options, and one of run-time scalars. It returns a tuple of results."""

    array_names: tuple[str, ...]
    """The first is required. An `out` comes last, and takes the place of the first result."""
    optional: Collection[str] = ()
    written: Collection[str] = ()
    """The arrays that it changes in place, besides `out`."""
    options: Mapping[str, Kind] = {}
    """What a plan depends on."""
    scalars: Mapping[str, Kind] = {}
    result_names: tuple[str, ...] = ("result",)
    differentiable: Collection[str] = ()
    autocast: Autocast | None = None

    def __init__(self, name: str) -> None:
        self.name, OPERATIONS[name] = name, self
        self._routes: BoundedCache[Hashable, tuple[Run, ...]] = BoundedCache(1024)
        self._latest: dict[Hashable, Run] = {}
        """By options, the kept route that last served. Trying it first saves a repeated call the lookup by shapes."""

    @abstractmethod
    def results(self, call: Call) -> Sequence[Result | None]:
        """The first step. It checks what the results depend on, in a call whose arrays are `Typed`."""

    @abstractmethod
    def plan(self, plan: Plan, call: Call) -> None:
        """The second step. The call's arrays are `Operand`s, its scalars `Scalar`s, and it has each result's view."""

    def autocast_of(self, call: Call) -> Autocast | None:
        """The call has only its arrays."""
        return self.autocast

    def training_options(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        """The options with which to run a call that will be differentiated."""
        return options

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        """The arrays and results that `backward` reads. It raises if this call, whose arrays are `Typed`, has none."""
        return ()

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Any) -> Mapping[str, Array]:
        """The gradients, by other operations and `xp`, a `Framework`. What was not saved is `Typed` in the call."""
        raise LaunchError(f"`{self.name}` has no gradient, so the library cannot be differentiated twice here")

    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        """For `vmap`, where the `mapped` arrays have one more leading axis. None means a loop over it.

        Otherwise one call does it all, with these arrays in place of the call's.
        """
        return None

    def unbatched(self, call: Call, result: Array) -> Array:
        """A result of that one call, with the mapped axis first."""
        return result

    def again(self, call: Call, **changes: Any) -> Results:
        """Calls the operation with the arguments of `call`, but for some."""
        values = vars(call) | changes
        arrays, options, scalars = (
            tuple(values[x] for x in names) for names in (self.array_names, self.options, self.scalars)
        )
        return self.apply(arrays, options, scalars)

    @cached_property
    def _key(self) -> Callable[..., Hashable]:
        code, names = FunctionBuilder("key", ("options", "arrays")), self.array_names
        code.add(f"[{', '.join(names)}] = arrays")
        code.add(f"return options, {', '.join(f'{name} is None or {name}.shape' for name in names)}")
        return code.function()

    def forget(self) -> None:
        self._routes.clear()
        self._latest.clear()

    def named(self, arrays: Sequence[Any], options: Sequence[Any], scalars: Sequence[Any] = ()) -> Call:
        pairs = *zip(self.array_names, arrays), *zip(self.options, options), *zip(self.scalars, scalars)
        return Call(**dict(pairs))

    def checked_results(self, call: Call) -> Sequence[Result | None]:
        for name in self.array_names:
            if getattr(call, name) is None and name not in self.optional:
                raise not_an_array(name, None)
        results = self.results(call)
        if (out := getattr(call, "out", None)) and results[0]:
            out.expect((results[0][0],), results[0][1])
        return results

    def planned(self, infos: Sequence[ArrayInfo | None], options: Sequence[Any]) -> PlannedCall:
        """The first two steps, for arrays that lie like these."""
        given = {name: info for name, info in zip(self.array_names, infos) if info}
        check_one_device(given)
        plan, buffers = Plan(next((x.device for x in given.values()), None)), dict[object, int]()
        views = {}
        for name, info in given.items():
            if (place := name if info.is_empty else info.address) not in buffers:
                buffers[place] = plan.add(info).address
            views[name] = info._replace(address=buffers[place])
        operands = [Operand.of(name, views[name]) if name in views else None for name in self.array_names]
        call, results = self.named(operands, options, list(map(Scalar, range(len(self.scalars))))), list[Any]()
        for name, result in zip(self.result_names, self.checked_results(call), strict=True):
            is_given = not results and "out" in views
            view = views["out"] if is_given else result and plan.add(ArrayInfo.row_major(*result, plan.device))
            results.append("out" if is_given else view)
            setattr(call, name, view)
        written = {name for name in (*self.written, "out") if name in given}
        self.plan(plan, call)
        check_overlaps(given, written)
        return PlannedCall(plan, {name: views.get(name) for name in self.array_names}, results, written)

    def apply(
        self, arrays: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = (), last: bool = False
    ) -> Results:
        """If `last`, a framework's op is calling, and the arrays are not to be handed to the framework again.

        This is not `__call__`, which Python reaches by a slower way than a method.
        """
        if (compiler := sys.modules.get("torch.compiler")) and compiler.is_dynamo_compiling():
            return common.with_torch.traced(self, arrays, options, scalars)
        try:
            run = self._latest.get(options)
        except TypeError:
            run = None
        if run and (results := run(arrays, scalars)) is not MISS:
            return results
        try:
            routes = self._routes[self._key(options, arrays)]
        except (KeyError, TypeError, AttributeError, RuntimeError):  # new or invalid: the checks below say how
            routes = ()
        for run in routes:
            if (results := run(arrays, scalars)) is not MISS:
                self._latest[options] = run
                return results
        route = (None if last else self._through_framework(arrays, options, scalars)) or self._direct(arrays, options)
        results = route.run(arrays, scalars)
        if route.matchers is not None:
            with suppress(TypeError):  # an option that cannot be hashed
                key = self._key(options, arrays)
                known = self._routes.pop(key, ())[: _ROUTES_FOR_SHAPES - 1]
                self._routes.add(key, (_guarded(route.run, arrays, route.matchers), *known))
                self._latest.clear()
        return results

    def _through_framework(
        self, arrays: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any]
    ) -> Route | None:
        if is_for_jax([x for x in arrays if x is not None], (*scalars, *options)):
            return common.with_jax.route(self, arrays, options, scalars)
        if (torch := sys.modules.get("torch")) and any(isinstance(x, torch.Tensor) for x in arrays):
            return common.with_torch.route(self, arrays, options)
        return None

    def _direct(self, arrays: Sequence[Any], options: tuple[Any, ...]) -> Route:
        given = {name: x for name, x in zip(self.array_names, arrays) if x is not None}
        if any(map(is_foreign, given.values())):
            return Route(lambda arrays, scalars: self._borrowing(given, options, scalars))
        libraries = {name: library_of(x) or _refuse(name, x) for name, x in given.items()}
        infos = [libraries[name].memory(name, given[name]) if name in given else None for name in self.array_names]
        planned = self.planned(infos, options)
        matchers: list[Matcher] = [libraries[name].matcher(x, narrow=True) for name, x in given.items()]
        if (torch := sys.modules.get("torch")) and any(isinstance(x, torch.Tensor) for x in arrays):
            matchers += common.with_torch.state_matchers(self, arrays)
        return Route(runner(planned, libraries), None if planned.plan.simulated else matchers)

    def _borrowing(self, given: Mapping[str, Any], options: tuple[Any, ...], scalars: Sequence[Any]) -> Results:
        def run(borrowed: dict[str, Any]) -> Results:
            return self.apply(
                tuple(borrowed.get(name, given.get(name)) for name in self.array_names), options, (*scalars,)
            )

        return with_borrowed(run, given, (*self.written, "out"))


def _guarded(run: Run, arrays: Sequence[Any], matchers: Sequence[Matcher]) -> Run:
    """`run` for arrays like these, and `MISS` for anything else."""
    code, rest = FunctionBuilder("guarded", ("arrays", "scalars")), iter(matchers)
    code.add(f"[{', '.join(f'v{at}' for at in range(len(arrays)))}] = arrays")
    tests = [f"v{at} is None" if x is None else code.call(next(rest), f"v{at}") for at, x in enumerate(arrays)]
    tests += map(code.call, rest)
    code.add(f"try: matches = {' and '.join(tests)}")
    code.add("except RuntimeError: matches = False")  # a tensor with no shape or strides
    code.add(f"return {code.constant(run)}(arrays, scalars) if matches else {code.constant(MISS)}")
    return code.function()


def described(name: str, array: Array) -> ArrayInfo:
    """Where an array lies, whether or not it requires gradients."""
    if is_foreign(array):
        return with_borrowed(lambda borrowed: [described(name, borrowed[name])], {name: array}, ())[0]
    return (library_of(array) or _refuse(name, array)).memory(
        name, array.detach() if hasattr(array, "detach") else array
    )


def _refuse(name: str, value: object) -> Any:
    raise not_an_array(name, value)
