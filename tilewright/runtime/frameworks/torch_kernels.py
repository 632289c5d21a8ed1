"""A bare call of a kernel as a PyTorch op, for traces, transforms and tensors with no memory.

A few ops serve every kernel. Their first argument is a recipe: the kernel's name, the recipe's version, and a pickle of
the kernel, its compile-time parameters and the names of the other arguments. So an exported program holds its kernels'
source. This module is imported only once PyTorch is.
"""

from __future__ import annotations

import base64
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

from tilewright.lang.errors import Error, LaunchError
from tilewright.runtime.calls.arguments import Call, static_value
from tilewright.runtime.calls.launchers import LAUNCHERS, Launcher
from tilewright.runtime.frameworks.differentiation import check_differentiable
from tilewright.runtime.frameworks.libraries import needs_torch_op
from tilewright.runtime.frameworks.torch_gradients import (
    Formula,
    KernelCallee,
    check_all_tensors,
    recorded,
    share_memory,
)
from tilewright.runtime.frameworks.torch_ops import empty_results, empty_tensors, evaluated_statics
from tilewright.runtime.frameworks.torch_tracing import (
    are_tensors,
    constant,
    define_op,
    infos_of,
    joined_numbers,
    keep_in_order,
    split_numbers,
    torch,
    types_of,
    untraced,
    wanted_of,
)
from tilewright.runtime.layout_values import Layout
from tilewright.runtime.tracing import constant_in_trace

_VERSION = "1"


class _Recipe(NamedTuple):
    kernel: Launcher
    statics: dict[str, Any]
    tensors: Sequence[str]
    """The names of those that are read, and then of those that are written."""
    numbers: Sequence[str]
    kinds: str
    """As `split_numbers` gives them."""

    def values(self, tensors: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.tensors, tensors)) | dict(zip(self.numbers, joined_numbers(self.kinds, integers, floats)))


_RECIPES: dict[str, _Recipe] = {}


def call(kernel: Launcher, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """A call that PyTorch must see, or its autograd."""
    return (traced if needs_torch_op((*arguments, *named.values())) else _without_op)(kernel, arguments, named)


def _without_op(kernel: Launcher, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    header = kernel.header
    values = header.by_name(arguments, named)
    tensors = {name: x for name, x in values.items() if name in header.tensors and x is not None}
    if not wanted_of(tensors):
        return kernel.launch_directly(arguments, named)
    if torch._C._are_functorch_transforms_active():
        raise LaunchError(f"`torch.func` cannot differentiate `{kernel.name}` unless its scalars are Python's numbers")
    check_all_tensors(tensors)
    others = {name: x for name, x in values.items() if name not in tensors}
    return recorded(KernelCallee(kernel, [*tensors], others), [*tensors.values()])


def traced(kernel: Launcher, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Calls the ops. `torch.compile` traces this function."""
    header = kernel.header
    values = header.by_name(arguments, named)
    tensors = {name: x for name, x in values.items() if name in header.tensors and x is not None}
    read = [name for name in tensors if name not in header.written]
    written = [name for name in tensors if name in header.written]
    new = [name for name in header.results if name not in tensors]
    if wanted := wanted_of(tensors):
        check_differentiable(kernel, tensors, wanted)
    encoded = encode(kernel, values, (*read, *written, *new))
    if encoded is None or not are_tensors(tensors):
        return untraced(_without_op, kernel, arguments, named)
    recipe, integers, floats = encoded
    given = [tensors[name] for name in (*read, *written)]
    made = []
    if wanted and written:  # An op that writes to its arguments can have no autograd formula.
        made = _LAUNCH_ON_COPIES(recipe, given, integers, floats)
        for name, value in zip(written, made[len(new) :]):
            tensors[name].copy_(value.detach())
    elif written:  # PyTorch cannot trace an op that both writes to its arguments and returns a list.
        made = _ALLOCATE(recipe, given, integers, floats) if new else []
        _LAUNCH_IN_PLACE(recipe, given[: len(read)], [*given[len(read) :], *made], integers, floats)
    elif new:
        made = _LAUNCH(recipe, given, integers, floats)
    else:
        _REPORT(recipe, [x.detach() for x in given] if wanted else given, integers, floats)
    results = [tensors[name] if name in tensors else made[new.index(name)] for name in header.results]
    return results[0] if len(results) == 1 else tuple(results) if results else None


def encode(kernel: Launcher, values: Mapping[str, Any], tensors: Sequence[str]) -> tuple[str, Any, Any] | None:
    """The recipe, the integers and the floats. None if an op cannot take one of the numbers."""
    header = kernel.header
    statics = {name: x for name, x in values.items() if name in header.statics}
    numbers = {name: x for name, x in values.items() if name not in header.tensors and name not in statics}
    if (split := split_numbers(list(numbers.values()), may_be_u64="u64" in str(header))) is None:
        return None
    kinds, integers, floats = split
    fixed = tuple([(name, str(x) if isinstance(x, Layout) else constant(x)) for name, x in statics.items()])  # noqa: C409
    return _recipe_for(kernel.key, fixed, tensors, tuple(numbers), kinds), integers, floats


@constant_in_trace
def _recipe_for(key: str, statics: Sequence[Any], tensors: Sequence[str], numbers: Sequence[str], kinds: str) -> str:
    kernel = LAUNCHERS[key]
    fields = dict(statics), tuple(tensors), tuple(numbers), kinds
    stored = pickle.dumps(
        (kernel if hasattr(kernel, "definition") and hasattr(kernel, "module") else kernel.identity, *fields), 4
    )
    text = f"{kernel.name} {_VERSION} {base64.b64encode(zlib.compress(stored)).decode()}"
    _RECIPES[text] = _Recipe(kernel, *fields)
    return text


def _recipe(text: str) -> _Recipe:
    if (found := _RECIPES.get(text)) is None:
        name, version, stored = text.split(" ", 2)
        if version != _VERSION:
            raise Error(f"a later Tilewright exported this call of `{name}`, in version {version}; upgrade to run it")
        found = _Recipe(*pickle.loads(zlib.decompress(base64.b64decode(stored))))
        if not isinstance(found.kernel, Launcher):
            raise LaunchError(f"`{name}` came from a bundle, which an exported program does not hold; export it again")
        _RECIPES[text] = found
    return found


def _launch(text: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> list[Any]:
    recipe = _recipe(text)
    found = recipe.kernel.launch_directly((), recipe.values(tensors, integers, floats) | recipe.statics)
    return list(found) if isinstance(found, tuple) else [found]


def _launch_in_place(text: str, read: Sequence[Any], written: Sequence[Any], *numbers: Sequence[Any]) -> None:
    _launch(text, [*read, *written], *numbers)


def _on_copies(run: Callable[..., list[Any]], text: str, tensors: Sequence[Any], *numbers: Any) -> list[Any]:
    """The results, and then the new value of each tensor that the kernel writes."""
    recipe = _recipe(text)
    given = dict(zip(recipe.tensors, tensors))
    copies = {name: x.clone() for name, x in given.items() if name in recipe.kernel.header.written}
    results = run(text, [*(given | copies).values()], *numbers)
    return [*results[: len(recipe.kernel.header.results)], *copies.values()]


def _launch_on_copies(text: str, tensors: Sequence[Any], *numbers: Any) -> list[Any]:
    recipe = _recipe(text)
    given = dict(zip(recipe.tensors, tensors))
    for name, other in permutations(given, 2):
        if name in recipe.kernel.header.written and share_memory(given, name, other):
            raise LaunchError(
                f"`{name}` shares memory with `{other}`, and a traced call of `{recipe.kernel.name}` that needs a "
                "gradient writes a copy of it; pass separate tensors"
            )
    return _on_copies(_launch, text, tensors, *numbers)


def _report(*arguments: Any) -> None:
    _launch(*arguments)


def _allocate(text: str, tensors: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
    """The results that the call does not pass, unwritten."""
    kernel, statics, *_ = recipe = _recipe(text)
    values, statics = recipe.values(tensors, integers, floats), {name: static_value(x) for name, x in statics.items()}
    types = types_of(dict(zip(recipe.tensors, tensors)))
    kernel.header.check_complete(values)
    if definition := getattr(kernel, "definition", None):
        has_text = any(isinstance(x, str) for x in statics.values())
        return empty_results(torch, definition, evaluated_statics(definition, statics) if has_text else statics, values)
    call = Call(dict.fromkeys(types), statics=statics)  # A bundle has no signature to evaluate, only its entries.
    for name, info in infos_of(dict(zip(recipe.tensors, tensors))).items():
        call.tensors[name] = info._replace(device=info.device or 0)
    for name in recipe.numbers:
        kernel.header.add_value(call, name, constant(values[name]))
    plan = kernel.plan_for(call)
    return empty_tensors(torch, [plan.tensors[x][:2] for x in plan.results if x not in types], tensors[0].device)


def _callee(text: str, integers: Sequence[Any], floats: Sequence[Any]) -> KernelCallee:
    recipe = _recipe(text)
    return KernelCallee(recipe.kernel, recipe.tensors, recipe.values((), integers, floats) | recipe.statics)


_NUMBERS = "SymInt[] integers, float[] floats"
GRADIENT = Formula("launch", f"str recipe, Tensor[] tensors, {_NUMBERS}", _callee)
_LAUNCH = define_op(
    f"launch(str recipe, Tensor[] tensors, {_NUMBERS}) -> Tensor[]", _launch, _allocate, differentiable=GRADIENT
)
_LAUNCH_ON_COPIES = define_op(
    f"launch_on_copies(str recipe, Tensor[] tensors, {_NUMBERS}) -> Tensor[]",
    _launch_on_copies,
    partial(_on_copies, _allocate),
    differentiable=GRADIENT,
)
_ALLOCATE = define_op(f"allocate(str recipe, Tensor[] tensors, {_NUMBERS}) -> Tensor[]", _allocate, _allocate)
_LAUNCH_IN_PLACE = define_op(
    f"launch_in_place(str recipe, Tensor[] read, Tensor(a!)[] written, {_NUMBERS}) -> ()",
    _launch_in_place,
    lambda *arguments: None,
)
_REPORT = define_op(f"report(str recipe, Tensor[] tensors, {_NUMBERS}) -> ()", _report, lambda *arguments: None)
keep_in_order(_REPORT)
