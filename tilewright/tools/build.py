"""`tile build`: what the compiler makes of a kernel."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from tilewright.lang.files import write_file, write_files
from tilewright.lowering.pipeline import Options
from tilewright.runtime.aot.specializations import usual_specialization
from tilewright.runtime.builds.ascend import AscendBuild
from tilewright.runtime.builds.build import AmdBuild, Build
from tilewright.runtime.builds.cpu import HostBuild
from tilewright.runtime.settings import CPU, NOT_GPUS, Settings
from tilewright.targets import DEFAULT_TARGET
from tilewright.targets.ascend import ASCEND
from tilewright.tools import options, shipping

_STAGES = tuple(dict.fromkeys([*HostBuild.stages, *Build.stages, *AmdBuild.stages, *AscendBuild.stages, "c"]))
_SUFFIXES = {f".{stage}": stage for stage in _STAGES} | {".ll": "llvm", ".s": "asm"}
_NPU_SUFFIXES = {".mlir": "linalg", ".o": "npubin"}
_BINARIES = {"cubin": "a cubin", "hsaco": "a code object", "npubin": "an NPU's object file"}
_LIST = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", type=options.SOURCE)
@options.common_options
@options.debug_option
@click.option(
    "--emit",
    type=click.Choice(_STAGES),
    help="By default OUT's suffix, else ptx, asm for AMD, linalg for Ascend, or llvm for the CPU.",
)
@click.option("--timings", is_flag=True, help="Print the time that each stage takes to standard error.")
@click.option("-o", "--output", metavar="OUT", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--configs", metavar="LIST.json", type=_LIST, help="Write a bundle with a build for each entry.")
@click.option("--symbol", metavar="NAME", help="The function that --emit c defines; by default tile_KERNEL.")
@click.option("-X", "--npu-option", "npu_options", metavar="OPTION", multiple=True, help="For bishengir-compile.")
def build(
    file: Path,
    emit: str | None,
    output: Path | None,
    timings: bool,
    configs: Path | None,
    symbol: str | None,
    npu_options: tuple[str, ...],
    **choices: Any,
) -> None:
    """Compile a kernel, for aligned, row-major tensors, or a list of configurations. Needs no GPU."""
    is_for_npu = choices["target"] == ASCEND.name
    asked = emit or (_SUFFIXES | _NPU_SUFFIXES if is_for_npu else _SUFFIXES).get(output.suffix if output else "")
    if npu_options and asked != "npubin":
        raise click.UsageError("--npu-option goes with --emit npubin")
    if asked in ("ptx", "cubin", "c") and choices["target"] is None and asked not in _stages_of(None)[0]:
        choices["target"] = DEFAULT_TARGET.name  # The GPU here is AMD's.
    stages, usual = _stages_of(choices["target"])
    if configs and choices["target"] in NOT_GPUS:
        raise click.UsageError(f"--configs builds for GPUs, and not for `--target {choices['target']}`")
    if configs and not emit and (output is None or output.suffix not in _SUFFIXES):
        if timings or symbol or output == Path("-"):
            raise click.UsageError("a bundle is written to a file, and takes neither --timings nor --symbol")
        shipping.write_bundle(file, configs, output, **choices)
        return
    if output and output.suffix == ".twb" and not emit:
        raise click.UsageError("a bundle needs --configs, the list of the builds that it holds")
    stage = asked or usual
    if stage not in stages:
        others = " or ".join(f"`--target {name}`" for name in NOT_GPUS if stage in _stages_of(name)[0])
        hint = f"it needs {others}" if others and not is_for_npu else f"it has {', '.join(stages)}"
        raise click.UsageError(f"this target has no stage `{stage}`; {hint}")
    if output == Path("-"):
        output = None
    if output:
        options.check_not_input(output, [file, *([configs] if configs else [])])
    elif stage in _BINARIES and sys.stdout.isatty():
        raise click.UsageError(f"{_BINARIES[stage]} is binary; name a file with -o, or pipe it")
    if symbol is not None and stage != "c":
        raise click.UsageError("--symbol goes with --emit c")
    compiled = shipping.configured(file, configs, **choices) if configs else built(file, **choices)
    if not asked and stage not in compiled.stages:  # An AMD GPU here cannot take the kernel.
        stage = "ptx"
    if stage == "c" and not configs:
        compiled = compiled.instance.build(usual_specialization(compiled.instance.program))
    for name, seconds in compiled.timings().items() if timings else ():
        click.echo(f"{name:<14}{1e3 * seconds:8.1f} ms", err=True)
    if stage == "c":
        shipping.write_c(compiled, output, symbol)
        return
    if isinstance(compiled, AscendBuild) and stage == "npubin":
        _write_npubin(compiled, output, npu_options)
        return
    made = compiled.emit(stage)
    if isinstance(compiled, AmdBuild) and stage in ("asm", "hsaco"):
        click.echo(_resources(compiled), err=True)
    data = made if isinstance(made, bytes) else made.removesuffix("\n").encode() + b"\n"
    if output:
        write_file(output, data)
    else:
        click.echo(data, nl=False)


def _stages_of(target: str | None) -> tuple[tuple[str, ...], str]:
    """The target's stages, and the one that is emitted by default."""
    if target == CPU:
        return HostBuild.stages, "llvm"
    if target == ASCEND.name:
        return AscendBuild.stages, "linalg"
    is_amd = Settings.of(target, Options()).host_target().is_amd
    return (AmdBuild.stages, "asm") if is_amd else ((*Build.stages, "c"), "ptx")


def _write_npubin(build: AscendBuild, output: Path | None, npu_options: tuple[str, ...]) -> None:
    made = build.compile(*npu_options)
    if output is None:
        if made.host_library:
            raise click.ClickException("the binary comes with a library for the host, so name a file with -o")
        click.echo(made.code, nl=False)
    elif made.host_library:
        write_files([(output, made.code), (library := output.with_name(f"lib{output.stem}.so"), made.host_library)])
        click.echo(f"wrote {output}, and its library for the host, {library}", err=True)
    else:
        write_file(output, made.code)


def _resources(build: AmdBuild) -> str:
    figures = f"{build.registers} VGPRs, {build.spilled_bytes:,} bytes spilled, {build.shared_bytes:,} bytes of LDS"
    return f"{build.title}: {figures}, occupancy {build.occupancy} (waves on each SIMD)"


def built(file: Path, name: str | None, defines: tuple[str, ...], **settings: Any) -> Build:
    kernel, values = options.kernel_and_values(file, name, defines, **settings)
    return kernel.build(**values)
