"""`tile check`: every static check, with no GPU and no MLIR."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click

from tilewright import api
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label, plural
from tilewright.lang.errors import CompileError, LaunchError
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.semantic.checker.signature import Binding
from tilewright.targets import Target
from tilewright.tools import options
from tilewright.tools.samples import sample_binding


@dataclass
class _Findings:
    diagnostics: dict[str, Diagnostic] = field(default_factory=dict)
    """Keyed by their text, so that an error in a function that two kernels call is reported once."""
    checked: list[dict[str, object]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def add(self, diagnostics: list[Diagnostic]) -> None:
        self.diagnostics.update({str(found): found for found in diagnostics})


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.SOURCE)
@options.common_options
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, on standard output.")
def check(
    files: tuple[Path, ...], name: str | None, defines: tuple[str, ...], target: str | None, strict: bool, as_json: bool
) -> None:
    """Run every static check, on one instance of each kernel. Needs no GPU."""
    values, findings = options.assignments(defines), _Findings()
    modules: dict[Path, Module] = {}
    for path in files:
        try:
            modules[path] = api.load(path, target=target, strict=strict)
        except CompileError as error:
            findings.add(error.diagnostics)
    kernels = [(path, kernel) for path, module in modules.items() for kernel in module]
    chosen = [(path, kernel) for path, kernel in kernels if name in (None, kernel.name)]
    if not findings.diagnostics:  # a file that did not load may hold the names
        options.check_known([name] if name else [], (kernel.name for _, kernel in kernels), "a kernel")
        known = dict.fromkeys(known for _, kernel in chosen for known in options.definable(kernel))
        options.check_known(values, known, "a compile-time parameter or a dimension")
    findings.lines += [f"{path}: ok, and has no kernel" for path, module in modules.items() if not list(module)]
    for path, kernel in chosen:
        _check_kernel(path, kernel, options.defined(kernel, values), findings)

    errors = sum(found.severity == "error" for found in findings.diagnostics.values())
    if as_json:
        diagnostics = [found.to_json() for found in findings.diagnostics.values()]
        click.echo(json.dumps({"ok": not errors, "diagnostics": diagnostics, "checked": findings.checked}, indent=2))
    else:
        for text in findings.diagnostics:
            click.echo(f"{text}\n", err=True)
        for line in findings.lines:
            click.echo(line)
        if errors:
            click.echo(f"found {plural(errors, 'error')}", err=True)
    raise SystemExit(1 if errors else 0)


def _check_kernel(path: Path, kernel: Kernel, values: dict[str, object], findings: _Findings) -> None:
    target = kernel.settings.checked_target()
    statics: dict[str, str] = {}
    dimensions: dict[str, int] = {}
    ok = False
    try:
        binding = sample_binding(kernel, values)
        dimensions = binding.dimensions
        if kernel.settings.target is None:
            with suppress(CompileError):  # It comes up again below, after the notes.
                target = kernel.settings.on_host(partial(_lowered_for, kernel, binding))
        instance = kernel.instance(binding, target, show_notes=False)
        statics = instance.program.statics
        findings.add(instance.program.notes)
        findings.add(instance.build().checked().notes)
        ok = True
    except CompileError as error:
        findings.add(error.diagnostics)
    except LaunchError as error:
        findings.add([Diagnostic(Code.PARAMETER, str(error), Label(kernel.span), help="set it with `-D NAME=VALUE`")])
    findings.checked.append(
        {
            "file": str(path),
            "kernel": kernel.name,
            "target": target.name,
            "parameters": statics,
            "dimensions": dimensions,
            "ok": ok,
        }
    )
    instance_name = kernel.name + (f"[{_listed(statics)}]" if statics else "")
    sizes = f", with {_listed(dimensions)}" if dimensions else ""
    findings.lines.append(f"{path}: {'ok' if ok else 'failed'}: {instance_name} for {target.name}{sizes}")


def _lowered_for(kernel: Kernel, binding: Binding, target: Target) -> Target:
    kernel.instance(binding, target, show_notes=False).build().checked()
    return target


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
