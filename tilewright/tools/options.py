"""The options that the commands share, and what they come to: a kernel, and its compile-time values."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from tilewright import api
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import CompileError, LaunchError
from tilewright.lang.files import write_file
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import CPU, NOT_GPUS, TARGET_NAMES, unsupported_gpu
from tilewright.targets import DEFAULT_TARGET, TARGETS, Version, compatibility
from tilewright.targets.ascend import ASCEND
from tilewright.targets.nvidia import CHIPS

Command = TypeVar("Command", bound=Callable[..., object])
_Done = TypeVar("_Done")


class _Source(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        if api.is_bundle(str(path)):
            self.fail(f"{value} is a bundle, which only `tw.load` opens; name its `.tile` file", param, ctx)
        return path


SOURCE = _Source(exists=True, dir_okay=False, path_type=Path)

_COMMON = (
    click.option("-k", "--kernel", "name", metavar="KERNEL", help="The kernel, where the file has several."),
    click.option("-D", "--define", "defines", metavar="NAME=VALUE", multiple=True, help="A parameter or a dimension."),
    click.option("--target", type=click.Choice(TARGET_NAMES), help="By default the GPU present, else sm_90a."),
    click.option("--strict", is_flag=True, help="Refuse layout conversions that the source does not ask for."),
)
debug_option = click.option("--debug", is_flag=True, help="Bound every wait on the GPU, so that a hang is reported.")


def common_options(command: Command) -> Command:
    for option in reversed(_COMMON):
        command = option(command)
    return command


def gradient_options(command: Command) -> Command:
    """For a command of the class `TakesNames`."""
    same_bits = "Sum each gradient in a way that gives the same bits in each run."
    command = click.option("--deterministic", is_flag=True, help=same_bits)(command)
    wanted = "The arguments that need gradients; by default the float tensors."
    return click.option("--wrt", metavar="NAME...", multiple=True, help=wanted)(command)


class TakesNames(click.Command):
    """Reads `--wrt x w` and `--wrt x,w` as `--wrt x --wrt w`, since an option of click's takes a fixed count."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            names, is_first = word.split(","), words[-1:] == ["--wrt"]
            if all(map(str.isidentifier, names)) and (is_first or words[-2:-1] == ["--wrt"]):
                words += [part for name in names for part in ("--wrt", name)][is_first:]
            else:
                words.append(word)
        return super().parse_args(ctx, words)


def report_options(page: str) -> Callable[[Command], Command]:
    """`--json`, `--html` and `-o`, for a command that prints a report. `page` is the help of `--html`."""

    def add(command: Command) -> Command:
        path = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
        command = click.option("-o", "--output", metavar="OUT", type=path, help="A file for the report.")(command)
        command = click.option("--html", "as_html", is_flag=True, help=page)(command)
        return click.option("--json", "as_json", is_flag=True, help="One object, for programs.")(command)

    return add


def report_form(as_json: bool, as_html: bool, output: Path | None) -> tuple[str, Path | None]:
    """`json`, `html` or `text`, by the flags or else by the output's suffix, and the file to write if there is one."""
    if as_json and as_html:
        raise click.UsageError("choose one of --json and --html")
    by_suffix = {".json": "json", ".html": "html", ".htm": "html"}.get(output.suffix if output else "", "text")
    return "json" if as_json else "html" if as_html else by_suffix, None if output == Path("-") else output


def write_report(text: str, form: str, output: Path | None) -> None:
    if output:
        write_file(output, f"{text if form == 'html' else click.unstyle(text)}\n".encode())
    else:
        click.echo(text.encode() if form == "html" else text)  # The page says that it is UTF-8, whatever the terminal.


def assignments(items: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        name, _, value = (part.strip() for part in item.partition("="))
        if not name.isidentifier() or not value:
            raise click.UsageError(f"`{item}` is not of the form NAME=VALUE")
        if found.setdefault(name, value) != value:
            raise click.UsageError(f"`{name}` is given twice, as `{found[name]}` and `{value}`")
    return found


def check_known(given: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known) or f"there {'are ' + ', '.join(known) if known else 'are none'}"
            raise click.UsageError(f"`{name}` is not {what}; {hint}")


def one_kernel(module: Module, name: str | None, path: Path) -> Kernel:
    kernels: Sequence[str] = [kernel.name for kernel in module]
    if not kernels:
        raise click.ClickException(f"{path} has no kernel")
    if name is None and len(kernels) > 1:
        raise click.UsageError(f"{path} has several kernels ({', '.join(kernels)}); choose one with -k")
    check_known([name or kernels[0]], kernels, f"a kernel of {path}")
    return module[name or kernels[0]]


def kernel_and_values(
    file: Path, name: str | None, defines: Iterable[str], **settings: Any
) -> tuple[Kernel, dict[str, Any]]:
    values = assignments(defines)
    kernel = one_kernel(api.load(file, **settings), name, file)
    check_known(values, definable(kernel), f"a compile-time parameter or dimension of `{kernel.name}`")
    return kernel, defined(kernel, values)


def driver_cuda() -> Version | None:
    """The newest version of CUDA that the driver supports, if there is a driver."""
    number = ctypes.c_int()
    try:
        driver.library().cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return number.value // 1000, number.value % 1000 // 10


def uses_gpu(kernel: Kernel) -> bool:
    return kernel.settings.target not in NOT_GPUS and vendors.has_gpu() and not gpu_mismatch(kernel)


def require_gpu(kernel: Kernel, purpose: str) -> None:
    if not uses_gpu(kernel):
        why = gpu_mismatch(kernel) or ("the target is `cpu`" if vendors.has_gpu() else "there is none here")
        raise LaunchError(f"{purpose} `{kernel.name}` on a GPU, and {why}")


def gpu_mismatch(kernel: Kernel) -> str | None:
    """The reason why the first GPU cannot run the chosen target, or any target. None if it can."""
    if kernel.settings.target == ASCEND.name:
        return f"{ASCEND.name} has no launcher"
    if kernel.settings.target == CPU or not vendors.has_gpu():
        return None
    if not isinstance(device := vendors.device(0), driver.CudaDevice):
        if device.target is None:
            return unsupported_gpu(device)
        name = kernel.settings.target or device.target.name
        return None if device.runs(TARGETS[name]) else f"{device} cannot run {name}"
    target = TARGETS[kernel.settings.target or CHIPS[0].name]
    if device.runs(target):
        return None
    if not compatibility.is_cuda(target) or device.capability > target.capability:
        return f"{device} cannot run {target.name}"
    return f"{device} is too old for {'' if kernel.settings.target else 'even '}{target.name}"


def with_fallback(kernel: Kernel, work: Callable[[Kernel], _Done]) -> _Done:
    """With no `--target`, a kernel that needs a feature that the GPU lacks is taken for a target that has it.

    The GPU cannot run such a target, so `work` then uses the CPU.
    """
    try:
        return work(kernel)
    except CompileError as error:
        is_for_gpu = vendors.has_gpu() or vendors.current() is vendors.HIP  # AMD's sets the target even without HIP.
        if kernel.settings.target or not is_for_gpu or not (lack := _missing_feature(error)):
            raise
        for target in sorted(CHIPS, key=lambda target: target is not DEFAULT_TARGET):
            if vendors.has_gpu() and vendors.device(0).runs(target):
                continue
            try:
                done = work(kernel.for_target(target.name))
            except CompileError as other:
                if not _missing_feature(other):
                    raise other from None
            else:
                click.echo(f"note: {lack}; the target is {target.name} instead", err=True)
                return done
        raise


def _missing_feature(error: CompileError) -> str | None:
    return next((found.message for found in error.diagnostics if found.code is Code.TARGET), None)


def definable(kernel: Kernel) -> list[str]:
    return [*kernel.header.statics, *kernel.header.dimensions]


def defined(kernel: Kernel, defines: dict[str, str]) -> dict[str, object]:
    """Those of the `-D` values that the kernel knows."""
    return {name: value_of(text) for name, text in defines.items() if name in definable(kernel)}


def value_of(text: str) -> object:
    """A number or a truth value, and otherwise the text, which may name a dtype, a layout or a function."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for read in (int, lambda text: int(text, 0), float):
        try:
            return read(text)
        except ValueError:
            continue
    return text


def check_not_input(output: Path, inputs: Iterable[Path]) -> None:
    if output.exists() and any(map(output.samefile, inputs)):
        raise click.UsageError(f"{output} is an input, and would be overwritten; write somewhere else")
