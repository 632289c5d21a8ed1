"""`tile grad`: the backward pass of a kernel, as a file of kernels. `tile explain --grad` shares its options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from tilewright.lang.errors import LaunchError
from tilewright.runtime.builds.build import KernelInstance
from tilewright.runtime.gradients import plan_of, request_for
from tilewright.runtime.kernels import Kernel
from tilewright.semantic.checker.signature import Binding
from tilewright.semantic.gradients import Plan, Request
from tilewright.tools import options
from tilewright.tools.samples import sample_binding


class Chosen(NamedTuple):
    """One instance of a kernel, and the gradients that are asked of it."""

    kernel: Kernel
    binding: Binding
    instance: KernelInstance
    request: Request

    def plan(self) -> Plan:
        if not self.request.wanted:
            hint = "name a float scalar or an optional tensor with --wrt"
            raise LaunchError(f"`{self.kernel.name}` has no float tensor among its arguments; {hint}")
        return plan_of(self.kernel, self.binding, self.instance.program.target, self.request)


def chosen(
    file: Path, name: str | None, defines: tuple[str, ...], wrt: Sequence[str], deterministic: bool, **settings: Any
) -> Chosen:
    """The sizes are rounded as for a call, so the plan is the one that such a call runs."""
    kernel, values = options.kernel_and_values(file, name, defines, **settings)
    binding = sample_binding(kernel, values)
    binding = replace(binding, absent=binding.absent - {*wrt})
    instance = kernel.instance(binding, kernel.settings.host_target(), show_notes=False)
    floats = [x for x in instance.program.passed if x.value.dtype.is_float and not x.is_result]
    known = [*(x.name for x in floats), *sorted(binding.absent)]
    options.check_known(wrt, known, f"a float argument of `{kernel.name}`")
    tensors = [x.name for x in floats if x.name in kernel.header.tensors]
    wanted = wrt or [x for x in tensors if x not in kernel.header.written] or tensors
    return Chosen(kernel, binding, instance, request_for(binding, wanted, deterministic=deterministic))


@click.command(cls=options.TakesNames)
@click.argument("file", type=options.SOURCE)
@options.common_options
@options.gradient_options
@click.option("-o", "--output", metavar="OUT", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
def grad(file: Path, output: Path | None, **choices: Any) -> None:
    """Print the backward pass of a kernel, as plain kernels. Needs no GPU."""
    output = None if output == Path("-") else output
    if output:
        options.check_not_input(output, [file])
    plan = (found := chosen(file, **choices)).plan()
    for name in found.request.wanted:
        if name not in plan.gradients:
            click.echo(f"note: no result depends on `{name}`, so no kernel writes its gradient, which is 0", err=True)
    options.write_report(plan.text.rstrip("\n"), "text", output)
