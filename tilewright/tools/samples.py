"""Sample sizes, for the dimensions that a command was not given."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, Error
from tilewright.runtime.kernels import Kernel
from tilewright.semantic.checker.signature import SAMPLE_EXTENT, Binding
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.size_expressions import evaluate, free_names

_SMALL = {1: 1024, 2: 256, 3: 32}
"""The sample size for each highest rank in a signature, small enough for the simulator to finish quickly."""
_SMALLEST = 8
_OTHERS = (128, 64, 32, 16, 8, 4, 2, 1, 256, 512, 1024, 2048, 4096)


def sample_binding(kernel: Kernel, values: Mapping[str, object], small: bool = False) -> Binding:
    """A binding of every dimension. Those not given share one size: the first that meets every `require`, if any."""
    call = kernel.header.classify((), values, complete=False)
    first = kernel.header.bind(call, sample=True)
    free = [name for name in kernel.header.dimensions if name not in first.dimensions or name in first.sampled]
    if not free:
        return first

    def sized(size: int) -> Binding:
        return kernel.header.bind(replace(call, dimensions=call.dimensions | dict.fromkeys(free, size)), sample=True)

    preferred = _SMALL.get(kernel.header.highest_rank, _SMALLEST) if small else SAMPLE_EXTENT
    with suppress(Error):  # The caller runs into the same error, and reports it.
        for size in (preferred, *_OTHERS):
            if _meets_requirements(kernel, binding := sized(size)):
                return binding
    return sized(preferred)


def _meets_requirements(kernel: Kernel, binding: Binding) -> bool:
    try:
        program = kernel.instance(binding, kernel.settings.host_target(), show_notes=False).program
    except CompileError as error:
        if all(found.code is Code.REQUIRE for found in error.diagnostics):
            return False
        raise
    sizes = {name: (size, I64) for name, size in binding.dimensions.items()}
    conditions = [requirement.condition for requirement in program.requirements]
    return all(evaluate(condition, sizes) for condition in conditions if sizes.keys() >= set(free_names(condition)))
