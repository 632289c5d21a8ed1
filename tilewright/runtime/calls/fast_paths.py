"""The fast path: recognizes a call that matches a prepared launch, without building its fingerprint.

For `add(x, y, out=z, BLOCK=128)` the fast path is, with `c0` and so on standing for constants:

    if len(arguments) != 2 or len(named) != 2: return MISS
    try:
        v0, v1, = arguments
        v2, v3 = named["out"], named["BLOCK"]
        if not (type(v3) is int and v3 == 128 and like_x(v0) and like_y(v1) and like_z(v2)): return MISS
        a0, a1, a2 = address(v0), address(v1), address(v2)
    except ...: return MISS
    if not (a0 and a0 & 15 == 0 and ... and a0 != a2 and a1 != a2): return MISS
    return launch.run(v0, v1, v2, v3, a0, a1, a2)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

from tilewright.runtime.calls.codegen import FunctionBuilder
from tilewright.runtime.calls.scalars import python_number
from tilewright.runtime.devices.gpu.launch import GpuLaunch

FastPath = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""Takes the positional and the named arguments, and returns the results or `MISS`."""
MISS = object()


def value_key(value: object) -> Hashable:
    """A key that tells apart values which compare equal, such as 1, 1.0 and True, or 0.0 and -0.0."""
    return type(value), value if (number := python_number(value)) is None else repr(number)


def make_fast_path(launch: GpuLaunch, values: Sequence[Any], count: int, free: Set[str], narrow: bool) -> FastPath:
    """`values` are the arguments of a matching call, `count` of them positional. `free` scalars may have any value.

    For `narrow`, see `DeviceLibrary.matcher`.
    """
    code = FunctionBuilder("fast_path", ("arguments", "named"))
    constant, variables = code.constant, [f"v{at}" for at in range(len(values))]
    miss = f"return {constant(MISS)}"
    code.add(f"if len(arguments) != {count} or len(named) != {len(values) - count}: {miss}", "try:")
    code.add(f"    [{', '.join(variables[:count])}] = arguments")
    code.add(*(f"    v{at} = named[{constant(launch.names[at])}]" for at in range(count, len(values))))

    matches, reads, address_checks = list[str](), list[str](), list[str]()
    for name, variable, value in zip(launch.names, variables, values):
        if library := launch.libraries.get(name):
            address, address_of = f"a{len(reads)}", library.address_getter()
            matches.append(code.call(library.matcher(value, narrow), variable))
            reads.append(f"    {address} = {constant(address_of)}({variable})")
            if not library.memory(name, value).is_empty:
                address_checks.append(f"{address} and {address} & 15 == {address_of(value) & 15}")
        elif name in free:
            continue
        elif type(value) in (int, bool) or python_number(value) is None:
            matches.insert(0, f"type({variable}) is {constant(type(value))} and {variable} == {constant(value)}")
        else:
            matches.insert(0, f"{constant(value_key)}({variable}) == {constant(value_key(value))}")
    matches += [code.call(holds) for x in set(launch.libraries.values()) if (holds := x.state_matcher())]
    address_checks += [f"a{i} {'==' if same else '!='} a{j}" for i, j, same in launch.pairs]

    code.add(f"    if not ({' and '.join(matches)}): {miss}", *reads)
    code.add(f"except (KeyError, RuntimeError): {miss}")  # another keyword, or a tensor with no strides or address
    code.add(f"if not ({' and '.join(address_checks) or True}): {miss}")
    code.add(f"return {constant(launch.run)}({', '.join([*variables, *(f'a{i}' for i in range(len(reads)))])})")
    return code.function()
