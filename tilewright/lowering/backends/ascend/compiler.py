"""Runs the vendor's `bishengir-compile`, and turns its failures into diagnostics."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, Error, error
from tilewright.lang.records import record
from tilewright.lowering.backends.ascend.kernel import Module

_COMPILER, _LAST_STAGE = "bishengir-compile", "hivmc"
_OPTIONS = ("--target=Ascend910B1", "--enable-hfusion-compile=true", "--enable-triton-kernel-compile=true")
_INPUT, _OUTPUT, _HOST_LIBRARY = "kernel.mlir", "kernel.o", "libkernel.so"
_MOST_LINES = 8
_NOISE = re.compile(r"Cannot find hivmc|hivmc --version|hivmc version|Failed to run BiSheng|PLEASE submit|^\[NOTE\]")
"""What the log says whatever the cause."""


class MissingLastStage(Error):
    """The whole open pipeline took the kernel."""


@record
class NpuBinary:
    code: bytes
    host_library: bytes | None
    """The functions from which a launcher gets the sizes of the workspace and the locks."""


def find_compiler() -> str:
    """CANN's comes first, since it was released with the `hivmc` beside it. The wheel puts none on the path."""
    package = importlib.util.find_spec("ascendnpuir")
    folders = [os.path.join(folder, "bin") for folder in (package and package.submodule_search_locations) or ()]
    if found := shutil.which(_COMPILER, path=os.pathsep.join([*os.get_exec_path(), *folders])):
        return os.path.abspath(found)
    advice = "put CANN's on the PATH, or run `pip install ascendnpu-ir`; `--emit linalg` needs neither"
    raise Error(f"a binary for Ascend needs `{_COMPILER}`, which is not installed; {advice}")


def compile_module(module: Module, options: Sequence[str]) -> NpuBinary:
    """Of an option that is given twice, the vendor's compiler takes the last, so the user's come after ours."""
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        source, output, library = (Path(folder, name) for name in (_INPUT, _OUTPUT, _HOST_LIBRARY))
        source.write_text(module.text, encoding="utf-8")
        command = [compiler, str(source), *_OPTIONS, *options, "-o", str(output)]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
            )
        except OSError as failure:
            raise Error(f"cannot run {compiler}: {failure.strerror}") from None
        log = done.stdout.replace(f"{folder}{os.sep}", "")
        if done.returncode == 0 and output.is_file() and (code := output.read_bytes()):
            return NpuBinary(code, library.read_bytes() if library.is_file() else None)
    if f"External {_LAST_STAGE} run fails" in log and f"Cannot find {_LAST_STAGE}" in log:
        raise MissingLastStage(
            f"`{_COMPILER}` took `{module.program.name}` through its open pipeline, but its last stage, "
            f"`{_LAST_STAGE}`, is not installed; put CANN's on the PATH, or name its folder in BISHENG_INSTALL_PATH"
        )
    raise _failure(module, done.returncode, log)


def _failure(module: Module, status: int, log: str) -> CompileError:
    lines = [line[:300] for line in log.splitlines() if line.strip() and not _NOISE.search(line)]
    errors = [line for line in lines if re.search(r"(?i)\berror\b", line)] or lines
    span, advice = module.program.span, "check any options for the compiler; `--emit linalg` shows what it was given"
    for number in re.findall(rf'{_INPUT}"?:(\d+)', "\n".join(errors)):
        if 0 < int(number) <= len(module.lines) and span is module.program.span:
            span = module.lines[int(number) - 1][1]
    if status == 0:
        message = f"`{_COMPILER}` wrote no binary"
    elif status < 0:
        message = f"`{_COMPILER}` crashed, with signal {-status}"
    elif found := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", log):
        memory = {"ub": "unified buffer", "cbuf": "L1 buffer", "cc": "L0C buffer"}.get(found[1], found[1])
        needed, available = (int(bits) // 8 for bits in found.group(2, 3))
        message = f"the tiles need {needed:,} bytes of the NPU's {memory}, which has {available:,}"
        advice = "use smaller tiles"
    elif f"External {_LAST_STAGE} run fails" in log:
        message = f"`{_LAST_STAGE}`, the last stage of `{_COMPILER}`, rejected the kernel"
    else:
        message = f"`{_COMPILER}` rejected {'the kernel' if _INPUT in log else 'the kernel or an option'}"
    notes = ["\n".join(list(dict.fromkeys(errors))[:_MOST_LINES])] if errors else []
    return error(Code.ASSEMBLER, message, span, notes=notes, help=advice)
