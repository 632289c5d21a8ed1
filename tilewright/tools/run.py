"""`tile run` and `tile tune`. They use the GPU through the driver alone."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from tilewright import api
from tilewright.lang.files import write_file, write_files
from tilewright.layouts.shapes import show
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.kernels import Kernel
from tilewright.semantic.ir.dtypes import FROM_NUMPY
from tilewright.tools import npy, options
from tilewright.tools.inputs import Inputs, gather

arguments_option = click.argument("arguments", metavar="[x=in.npy scale=0.5 ...]", nargs=-1)
seed_option = click.option("--seed", type=click.IntRange(min=0), default=0, help="For the inputs that are not given.")


@click.command()
@click.argument("file", type=options.SOURCE)
@arguments_option
@options.common_options
@options.debug_option
@seed_option
@click.option("--simulate", is_flag=True, help="Run on the CPU, with every check on.")
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Simulate, and write a Chrome trace.")
@click.option("-o", "--output", "folder", type=click.Path(file_okay=False, path_type=Path), help="For DIR/NAME.npy.")
def run(file: Path, simulate: bool, trace: Path | None, folder: Path | None, **choices: Any) -> None:
    """Run a kernel: on the GPU if there is one that can, else on the CPU. Inputs not given are seeded random."""
    kernel, inputs_for = requested(file, **choices)
    options.with_fallback(kernel, lambda kernel: _run(kernel, file, inputs_for(kernel), simulate, trace, folder))


def requested(
    file: Path, arguments: tuple[str, ...], name: str | None, defines: tuple[str, ...], seed: int, **settings: Any
) -> tuple[Kernel, Callable[[Kernel], Inputs]]:
    """The kernel that the command line names, and a function that gathers its inputs for any target."""
    given, values = options.assignments(arguments), options.assignments(defines)
    kernel = options.one_kernel(api.load(file, **settings), name, file)
    return kernel, lambda kernel: gather(kernel, given, values, seed)


def _run(kernel: Kernel, file: Path, inputs: Inputs, simulate: bool, trace: Path | None, folder: Path | None) -> None:
    paths = {name: folder / f"{name}.npy" for name in inputs.outputs} if folder else {}
    for path in [*paths.values(), *([trace] if trace else [])]:
        options.check_not_input(path, [file, *inputs.files.values()])
    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    if simulate or trace:
        place, call = "in the simulator, with every check on", inputs.values
        returned = _simulate(kernel, call, trace)
    else:
        place, call = placed(kernel, inputs)
        returned = kernel(**call)
    found = call | results_of(kernel, returned)
    arrays = {name: _on_host(found[name]) for name in inputs.outputs}
    write_files((path, npy.encode(arrays[name])) for name, path in paths.items())
    click.echo(f"ran `{kernel.name}` {place}{described(kernel, inputs)}")
    for name, array in arrays.items():
        where = f" -> {paths[name]}" if folder else ""
        click.echo(f"{name}: {FROM_NUMPY[array.dtype]}{show(array.shape)}{where}")
        if not folder:
            shown = array.astype(np.float32) if FROM_NUMPY[array.dtype] in npy.UNNAMED else array
            click.echo(np.array2string(shown, max_line_width=120, precision=4, threshold=64))


@click.command()
@click.argument("file", type=options.SOURCE)
@arguments_option
@options.common_options
@seed_option
def tune(**choices: Any) -> None:
    """Time the candidates of a kernel's `tune` lines on the GPU, and store the winner for later calls."""
    kernel, inputs_for = requested(**choices)
    options.require_gpu(kernel, "tuning times")
    inputs = inputs_for(kernel)
    place, call = placed(kernel, inputs)
    made_up = {name for candidate in kernel.candidates for name in candidate} - inputs.given
    passed: dict[str, Any] = {name: value for name, value in call.items() if name not in made_up}
    found = kernel.tune(**passed)
    click.echo(f"tuned `{kernel.name}` {place}{described(kernel, inputs)}\n{found}")


def placed(kernel: Kernel, inputs: Inputs) -> tuple[str, dict[str, object]]:
    """Where the call will run, in words, and its arguments."""
    if not options.uses_gpu(kernel):
        why = options.gpu_mismatch(kernel)
        return f"on the CPU, as {why}" if why else "on the CPU", inputs.values
    copies = {name: DeviceArray.of(x, 0, name) for name, x in inputs.values.items() if isinstance(x, np.ndarray)}
    if not copies:  # only a tensor can take a call to the GPU, so a result stands in
        call = kernel.header.classify((), inputs.values)
        plan = kernel.plan(call, kernel.settings.host_target(), vendors.device(0).num_sms)
        copies = {
            name: DeviceArray(info.dtype, info.shape) for name, info in plan.tensors.items() if name in plan.results
        }
    return f"on {vendors.device(0)}" if copies else "on the CPU", inputs.values | copies


def _simulate(kernel: Kernel, call: Mapping[str, object], trace: Path | None) -> object:
    """The trace is written after an error too, which is when it is most wanted."""
    sorted_call = kernel.header.classify((), call)
    if trace is None:
        return kernel.run_on_host(sorted_call, checks=True)
    events: list[dict] = []
    try:
        return kernel.run_on_host(sorted_call, checks=True, trace=events)
    finally:
        write_file(trace, json.dumps({"traceEvents": events}).encode())


def results_of(kernel: Kernel, returned: Any) -> dict[str, object]:
    names: Sequence[str] = kernel.header.results
    return dict(zip(names, [returned] if len(names) == 1 else returned or ()))


def _on_host(array: Any) -> np.ndarray:
    return array.to_numpy() if isinstance(array, DeviceArray) else array


def described(kernel: Kernel, inputs: Inputs) -> str:
    sizes = [f"{name}={inputs.values[name]}" for name in kernel.header.dimensions if name in inputs.values]
    random = [f"{name}={inputs.values[name]:g}" if name in kernel.header.scalars else name for name in inputs.random]
    return (f", with {', '.join(sizes)}" if sizes else "") + (f"; random: {', '.join(random)}" if random else "")
