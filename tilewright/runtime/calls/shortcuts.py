"""Recognizes a call as one that a prepared launch serves, without building its fingerprint.

For `add(x, y, out=z, BLOCK=128)` the shortcut is, with `c0` and so on standing for constants:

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

from tilewright.runtime.calls.scalars import python_number
from tilewright.runtime.calls.scripts import Script
from tilewright.runtime.devices.cuda.launch import CudaLaunch

Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""From the arguments, by position and by name, to the results or `MISS`."""
MISS = object()


def value_key(value: object) -> Hashable:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0. Their keys are not."""
    return type(value), value if (number := python_number(value)) is None else repr(number)


def make_shortcut(launch: CudaLaunch, values: Sequence[Any], count: int, free: Set[str], narrow: bool) -> Shortcut:
    """`values` are of a call that the launch serves, `count` of them by position. `free` scalars may have any value.

    For `narrow`, see `DeviceLibrary.matcher`.
    """
    script = Script("shortcut", ("arguments", "named"))
    constant, variables = script.constant, [f"v{at}" for at in range(len(values))]
    miss = f"return {constant(MISS)}"
    script.add(f"if len(arguments) != {count} or len(named) != {len(values) - count}: {miss}", "try:")
    script.add(f"    [{', '.join(variables[:count])}] = arguments")
    script.add(*(f"    v{at} = named[{constant(launch.names[at])}]" for at in range(count, len(values))))

    alike, reads, placed = list[str](), list[str](), list[str]()
    for name, variable, value in zip(launch.names, variables, values):
        if library := launch.libraries.get(name):
            address, address_of = f"a{len(reads)}", library.address_getter()
            alike.append(f"{constant(library.matcher(value, narrow))}({variable})")
            reads.append(f"    {address} = {constant(address_of)}({variable})")
            if not library.memory(name, value).is_empty:
                placed.append(f"{address} and {address} & 15 == {address_of(value) & 15}")
        elif name in free:
            continue
        elif type(value) in (int, bool) or python_number(value) is None:
            alike.insert(0, f"type({variable}) is {constant(type(value))} and {variable} == {constant(value)}")
        else:
            alike.insert(0, f"{constant(value_key)}({variable}) == {constant(value_key(value))}")
    placed += [f"a{i} {'==' if same else '!='} a{j}" for i, j, same in launch.pairs]

    script.add(f"    if not ({' and '.join(alike)}): {miss}", *reads)
    script.add(f"except (KeyError, RuntimeError): {miss}")  # another name, or a tensor with no strides or address
    script.add(f"if not ({' and '.join(placed) or True}): {miss}")
    script.add(f"return {constant(launch.run)}({', '.join([*variables, *(f'a{i}' for i in range(len(reads)))])})")
    return script.function()
