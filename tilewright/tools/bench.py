"""`tile bench`: how long a kernel takes, at one size or over a sweep, and how near that is to the GPU's limits."""

from __future__ import annotations

import json
import re
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import click
import numpy as np

from tilewright import api
from tilewright.lang.errors import CompileError, Error
from tilewright.lang.files import write_file
from tilewright.runtime.devices.cuda import peaks
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.tuning import timing
from tilewright.semantic.checker import evaluate_constant
from tilewright.semantic.ir.dtypes import U8
from tilewright.tools import charts, options, run
from tilewright.tools.inputs import gather

_MAX_POINTS = 1000
Point = dict[str, str]


@dataclass(frozen=True)
class Measured:
    place: str
    inputs: str
    seconds: list[float]
    bytes: float
    flops: float | None
    peak_bytes_per_second: float
    peak_flops_per_second: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def rates(self) -> list[tuple[float, str, float]]:
        """Each rate with its unit and the GPU's limit, which is 0 if unknown. The last is the one to plot."""
        each = 1 / self.median if self.median else 0
        rates = [(self.bytes * each / 1e9, "GB/s", self.peak_bytes_per_second / 1e9)]
        if self.flops is not None:
            rates.append((self.flops * each / 1e12, "TFLOP/s", self.peak_flops_per_second / 1e12))
        return rates


@click.command()
@click.argument("file", type=options.SOURCE)
@run.arguments_option
@options.common_options
@run.seed_option
@click.option("--repeats", type=click.IntRange(1, 10_000), help="Calls to time: 50 on a GPU, and 3 on the CPU.")
@click.option("--sweep", "sweeps", metavar="N=256..4096", multiple=True, help="Also N=1,2,3; N=0..8+2; M=N=64,128.")
@click.option("--flops", metavar="EXPR", help="The work of one call, such as '2*M*N*K'.")
@click.option("--bytes", "moved", metavar="EXPR", help="The traffic of one call; by default each tensor once.")
@click.option("--plot", metavar="FILE.svg", type=click.Path(dir_okay=False, path_type=Path), help="Chart the sweeps.")
@click.option("--json", "as_json", is_flag=True, help="A list with one object for each point.")
def bench(
    file: Path,
    arguments: tuple[str, ...],
    name: str | None,
    defines: tuple[str, ...],
    seed: int,
    repeats: int | None,
    sweeps: tuple[str, ...],
    flops: str | None,
    moved: str | None,
    plot: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time a kernel: device time from a cold L2. With no GPU that can run it, this times it on the CPU."""
    given, values = options.assignments(arguments), options.assignments(defines)
    axes = list(map(_axis, sweeps))
    _check_sweeps(axes, [*given, *values], plot)
    kernel = options.one_kernel(api.load(file, **settings), name, file)
    points = [{name: text for part in parts for name, text in part.items()} for parts in product(*axes)]

    def measure(kernel: Kernel, point: Point) -> Measured:
        return _measure(kernel, given, values | point, seed, repeats, flops, moved)

    # A sweep falls back as a whole, so that no table mixes times of the GPU with those of the CPU.
    outcomes = options.with_fallback(kernel, lambda kernel: _sweep(partial(measure, kernel), points))
    measured = [each for each in outcomes if isinstance(each, Measured)]
    if as_json:
        click.echo(json.dumps(list(map(_record, points, outcomes)), indent=1))
    elif axes:
        click.echo(f"timed `{kernel.name}` {measured[0].place}\n{_table(points, outcomes)}")
    else:
        click.echo(_paragraph(kernel, measured[0], moved is None))
    if plot:
        chart = _chart(f"{kernel.name} {measured[0].place}", axes, outcomes)
        write_file(plot, f"{chart}\n".encode())
    if len(measured) < len(outcomes):
        raise SystemExit(1)


def _sweep(measure: Callable[[Point], Measured], points: Sequence[Point]) -> list[Measured | Error]:
    """Measures each point, and keeps its error if it fails. If all fail, the first error is raised."""
    outcomes: list[Measured | Error] = []
    shown = any(points) and sys.stderr.isatty()
    with click.progressbar(points, label="timing", show_pos=True, file=sys.stderr, hidden=not shown) as pending:
        for point in pending:
            try:
                outcomes.append(measure(point))
            except Error as error:  # One size that does not fit should not cost the rest of the sweep.
                outcomes.append(error)
    if len(errors := [each for each in outcomes if isinstance(each, Error)]) == len(outcomes):
        raise errors[0]
    return outcomes


def _axis(text: str) -> list[Point]:
    *names, listed = (part.strip() for part in text.split("="))
    if not names or not all(map(str.isidentifier, names)) or not listed:
        raise click.UsageError(f"--sweep takes NAME=1,2,3 or NAME=256..4096, not `{text}`")
    if ".." not in listed:
        values = [value.strip() for value in listed.split(",")]
    elif (found := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})(?:\+([1-9]\d{0,17}))?", listed)) is None:
        values = []
    elif found[3]:
        values = list(map(str, range(int(found[1]), int(found[2]) + 1, int(found[3]))[: _MAX_POINTS + 1]))
    else:
        values = [str(x) for i in range(64) if 0 < (x := int(found[1]) << i) <= int(found[2])]
    if not values or not all(values):
        raise click.UsageError(f"`{listed}` is not a list of values; 256..4096 doubles, and 0..8+2 counts in twos")
    return [dict.fromkeys(names, value) for value in values]


def _check_sweeps(axes: Sequence[list[Point]], taken: list[str], plot: Path | None) -> None:
    for name in (name for axis in axes for name in axis[0]):
        if name in taken:
            raise click.UsageError(f"`{name}` is swept, and also given elsewhere")
        taken.append(name)
    if prod(map(len, axes)) > _MAX_POINTS:
        raise click.UsageError(f"the sweep has more than {_MAX_POINTS:,} points")
    if plot and (not axes or plot.suffix.lower() != ".svg"):
        raise click.UsageError("--plot needs a --sweep, and a file that ends in .svg")


def _measure(
    kernel: Kernel, given: Point, values: Point, seed: int, repeats: int | None, flops: str | None, moved: str | None
) -> Measured:
    inputs = gather(kernel, given, values, seed)
    place, call = run.placed(kernel, inputs)
    binding = kernel.header.bind(kernel.header.classify((), call))
    known = {**binding.texts, **{name: x for name, x in call.items() if isinstance(x, int | float)}}
    work, traffic = (text and _amount(text, known) for text in (flops, moved))
    call = call | run.results_of(kernel, kernel(**call))
    limits = 0.0, 0.0
    if options.uses_gpu(kernel):
        flush = DeviceArray(U8, (timing.FLUSH_BYTES,))
        times = timing.device_seconds(lambda: kernel(**call), repeats or 50, flush.device, flush.memory.address)
        if isinstance(device := flush.device, CudaDevice):
            fastest = peaks.flops_per_second(device, kernel.build(**call).lowered.program) if flops else 0
            limits = peaks.bytes_per_second(device), fastest
    else:
        times = timing.host_seconds(lambda: kernel(**call), repeats or 3)
    tensors = sum(x.nbytes for x in call.values() if isinstance(x, np.ndarray | DeviceArray))
    size = float(traffic or 0) if moved else tensors
    return Measured(place, run.described(kernel, inputs), times, size, float(work or 0) if flops else None, *limits)


def _amount(text: str, known: Mapping[str, object]) -> float:
    """Evaluates an expression of the language, over the call's dimensions and parameters."""
    options.check_known(re.findall(r"\b[^\W\d]\w*\b(?!\()", text), known, f"a size or parameter, in `{text}`")
    try:
        value = evaluate_constant(re.sub(r"\b[^\W\d]\w*\b(?!\()", lambda name: f"({known[name[0]]})", text))
    except CompileError as error:
        raise click.UsageError(f"cannot work out `{text}`: {error.diagnostics[0].message}") from None
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise click.UsageError(f"`{text}` is not an amount")
    return value


def _paragraph(kernel: Kernel, found: Measured, counts_tensors: bool) -> str:
    low, median, high = map(timing.duration, (min(found.seconds), found.median, max(found.seconds)))
    lines = [f"timed `{kernel.name}` {found.place}{found.inputs}"]
    lines.append(f"{median}, the median of {len(found.seconds)} calls (from {low} to {high})")
    for rate, unit, limit in found.rates():
        share = f", {rate / limit:.0%} of the GPU's {limit:,.0f}" if limit else ""
        lines.append(f"{rate:.4g} {unit}{share}" + ", counting each tensor once" * (counts_tensors and unit == "GB/s"))
    return "\n".join(lines)


def _table(points: Sequence[Point], outcomes: Sequence[Measured | Error]) -> str:
    measured = [each for each in outcomes if isinstance(each, Measured)]
    shares = [any(limit for _, _, limit in column) for column in zip(*(each.rates() for each in measured))]
    head, most = [*points[0], "time"], max(each.rates()[-1][0] for each in measured)
    for (_, unit, _), has_share in zip(measured[0].rates(), shares):
        head += [unit, "of limit"][: 1 + has_share]
    rows = [(head, "")]
    for point, found in zip(points, outcomes):
        if isinstance(found, Error):
            rows.append(([*point.values()], f"failed: {_first_line(found)}"))
            continue
        cells = [*point.values(), timing.duration(found.median)]
        for (rate, _, limit), has_share in zip(found.rates(), shares):
            cells += [f"{rate:.4g}", f"{rate / limit:.0%}" if limit else ""][: 1 + has_share]
        rows.append((cells, charts.bar(found.rates()[-1][0], most)))
    widths = [max(len(cells[i]) for cells, _ in rows if i < len(cells)) for i in range(len(head))]
    return "\n".join("  ".join([*map(str.rjust, cells, widths), tail]).rstrip() for cells, tail in rows)


def _first_line(error: Error) -> str:
    return str(error).partition("\n")[0]


def _record(point: Point, found: Measured | Error) -> dict[str, object]:
    values = {name: options.value_of(text) for name, text in point.items()}
    if isinstance(found, Error):
        return {"point": values, "error": _first_line(found)}
    figures = {name: value for name, value in asdict(found).items() if name != "inputs"}
    return {"point": values, "median_seconds": found.median, **figures}


def _chart(title: str, axes: Sequence[list[Point]], outcomes: Sequence[Measured | Error]) -> str:
    """The first sweep is the x axis, and each point of the other sweeps is a line."""
    rates = [each.rates()[-1] if isinstance(each, Measured) else None for each in outcomes]
    others = [", ".join(f"{k}={v}" for part in parts for k, v in part.items()) for parts in product(*axes[1:])]
    series = {name: [x[0] if x else None for x in rates[i :: len(others)]] for i, name in enumerate(others)}
    limits, unit = {x[2] for x in rates if x}, next(x[1] for x in rates if x)
    ticks = [next(iter(point.values())) for point in axes[0]]
    return charts.line_chart(
        title, " = ".join(axes[0][0]), ticks, unit, series, limits.pop() if len(limits) == 1 else 0
    )
