"""The arguments of `tile run` and `tile bench`: files, numbers, and seeded random values for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import click
import numpy as np

from tilewright import simulator
from tilewright.lang.errors import Error, LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.runtime.calls.scalars import checked_scalar
from tilewright.runtime.devices import vendors
from tilewright.runtime.kernels import Kernel
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, F64, I64, DType
from tilewright.semantic.ir.program import Parameter
from tilewright.semantic.ir.size_expressions import NUM_SMS, TypedNumber, evaluate
from tilewright.semantic.ir.types import Tensor
from tilewright.tools import npy, options
from tilewright.tools.samples import sample_binding

_SHAPING_SAMPLE = 4


@dataclass(frozen=True)
class Inputs:
    values: dict[str, object]
    """Every argument of the call, by name."""
    given: set[str]
    files: dict[str, Path]
    random: list[str]
    outputs: list[str]
    """The results, and then the `&mut` arguments."""


def gather(kernel: Kernel, given: dict[str, str], defines: dict[str, str], seed: int) -> Inputs:
    header = kernel.header
    known = [*header.positional, *header.results, *options.definable(kernel)]
    options.check_known(given, known, f"an argument of `{kernel.name}`")
    options.check_known(defines, [*options.definable(kernel), *header.scalars], f"a parameter of `{kernel.name}`")
    texts = options.assignments(f"{name}={text}" for name, text in [*given.items(), *defines.items()])
    files = {name: _file(name, text) for name, text in texts.items() if name in header.tensors}
    values = {name: options.value_of(text) for name, text in texts.items() if name not in files}
    arrays = {name: npy.read(name, path) for name, path in files.items()}

    random = [name for name in header.required if name not in texts]
    # A scalar that the signature mentions must be known before any size is.
    values |= {name: _SHAPING_SAMPLE for name in random if name in header.signature_scalars}
    values |= _restored(kernel, values, arrays)
    binding = sample_binding(kernel, values, small=True)
    program = kernel.instance(binding, kernel.settings.host_target(), show_notes=False).program
    for note in program.notes:
        click.echo(note, err=True)
    sizes: dict[str, TypedNumber] = {name: (size, I64) for name, size in binding.dimensions.items()}
    sizes[NUM_SMS] = vendors.device(0).num_sms if options.uses_gpu(kernel) else simulator.NUM_SMS, I64
    for parameter in sorted(program.parameters, key=lambda parameter: not parameter.value.is_scalar):
        name, dtype = parameter.name, parameter.value.dtype
        if name in random and name not in values:
            values[name] = _random(np.random.default_rng([seed, crc32(name.encode())]), parameter, sizes)
        if parameter.value.is_scalar:
            sizes[name] = numerics.to_number(checked_scalar(name, values.get(name, parameter.default), dtype)), dtype
    made_up = {name: text for name, text in binding.texts.items() if name in binding.sampled}
    written = [p for p in program.passed if isinstance(p.value.type, Tensor) and p.value.type.mutable]
    outputs = [parameter.name for parameter in sorted(written, key=lambda parameter: not parameter.is_result)]
    return Inputs(binding.dimensions | made_up | values, set(texts), files, random, outputs)


def _file(name: str, text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise click.UsageError(f"`{name}` is a tensor, and takes a .npy file; there is no file {text}")
    return path


def _restored(kernel: Kernel, values: Mapping[str, object], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`.npy` has no name for bf16 or fp8, so if the files' own dtypes do not fit, the declared ones are tried."""
    with suppress(LaunchError):
        sample_binding(kernel, {**values, **arrays})
        return arrays
    dtypes: dict[str, DType] = {}
    with suppress(Error):
        program = kernel.instance(sample_binding(kernel, values), kernel.settings.host_target(), False).program
        dtypes = {parameter.name: parameter.value.dtype for parameter in program.parameters}
    return {name: npy.restored(name, array, dtypes.get(name)) for name, array in arrays.items()}


def _random(generator: np.random.Generator, parameter: Parameter, sizes: Mapping[str, TypedNumber]) -> object:
    dtype = parameter.value.dtype
    if parameter.value.is_scalar:
        number = generator.uniform(0.5, 1.5) if dtype.is_float else generator.integers(1, 2 if dtype is BOOL else 8)
        return numerics.to_number(np.asarray(number).astype(dtype.numpy))
    shape = tuple(int(evaluate(extent, sizes)) for extent in parameter.extents)
    try:
        return _random_array(generator, dtype, shape)
    except (MemoryError, ValueError):
        raise LaunchError(f"cannot make a random `{parameter.name}` of the shape {show(shape)}") from None


def _random_array(generator: np.random.Generator, dtype: DType, shape: Shape) -> np.ndarray:
    """Integers are small, so that they serve as indices and their sums do not wrap."""
    if dtype is F64:
        return generator.standard_normal(shape)
    if dtype.is_float:
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype.numpy, copy=False)
    return np.asarray(generator.integers(0, 2 if dtype is BOOL else 8, shape, np.uint8)).astype(dtype.numpy)
