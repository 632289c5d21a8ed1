"""Turns PTX into a cubin with ptxas, and its notes into warnings in plain words."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import signal
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import Error, error
from tilewright.lang.interrupts import import_whole
from tilewright.lang.source import Span
from tilewright.lowering.backends.common.assembled import Assembled, spill_warnings
from tilewright.targets import Target, Version, dotted

_SERIALIZED = "ptxas made the `wgmma`s wait for one another, so the kernel will be much slower than it reads"
_IGNORED = "ptxas ignored the roles' `registers=`, so every role has only what the launch gives it"
_ADVISED = "ptxas expects the kernel to be slow on this target"
_DRIVER_CALL = "this target has no instruction for a `tma_load` into another block, so each is a slow driver call"
_PTX_VERSIONS = [(7, minor) for minor in range(9)] + [(8, minor) for minor in range(8)]
"""These are tried in turn when ptxas refuses a line and names no version. `inline_ptx` may use all of the last."""
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_CANNOT_WRITE = re.compile(r"(?im)^ptxas fatal\s*: .*\b(outp\w*|temporary) file\b.*")
LEAST_PTXAS = (13, 1)
"""13.0 is reported to miscompile a Hopper kernel. An older one is used only where there is no other."""


@cache
def _candidates() -> list[Path]:
    """Every ptxas: that of `nvidia-cuda-nvcc`, that of conda or a toolkit, and the one on the path."""
    packages = spec.submodule_search_locations if (spec := importlib.util.find_spec("nvidia")) else None
    found = [shutil.which(os.path.join(folder, "cu13", "bin", "ptxas")) for folder in packages or ()]
    with suppress(ImportError):
        found.append(import_whole("cuda.pathfinder").find_nvidia_binary_utility("ptxas"))
    if not any(found := [*found, shutil.which("ptxas")]):
        raise Error(
            "ptxas was not found, so no cubin can be built; `pip install nvidia-cuda-nvcc` provides it on Linux"
        )
    return list(dict.fromkeys(Path(path).resolve() for path in found if path))


@cache
def ptxas() -> Path:
    """The first ptxas found that is new enough, or else the newest."""
    if len(found := _candidates()) == 1:
        return found[0]
    sound = (path for path in found if release_of(path) >= LEAST_PTXAS)
    return next(sound, None) or max(found, key=release_of)


def release_of(path: Path) -> Version:
    """The CUDA release of a ptxas, or (0, 0) if it does not say."""
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run([path, "--version"], capture_output=True, errors="replace", timeout=30)
        return max(_versions("release", done.stdout), default=(0, 0))
    return 0, 0


def _versions(after: str, text: str) -> list[Version]:
    return [(int(major), int(minor)) for major, minor in re.findall(rf"{after} (\d+)\.(\d+)", text)]


@cache
def libdevice() -> Path:
    """NVIDIA's math functions, as LLVM bitcode."""
    with suppress(ImportError, RuntimeError):
        return Path(import_whole("cuda.pathfinder").find_bitcode_lib("device"))
    if (beside := ptxas().parents[1] / "nvvm" / "libdevice" / "libdevice.10.bc").exists():
        return beside
    raise Error("libdevice was not found, and this kernel's math needs it; `pip install nvidia-cuda-nvcc` provides it")


@cache
def toolchain_version() -> str:
    """A string that changes whenever MLIR or ptxas does. It is found without running either."""
    found = [f"ptxas:{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in _candidates()]
    if (mlir := importlib.util.find_spec("mlir")) and mlir.submodule_search_locations:
        files = sorted(Path(next(iter(mlir.submodule_search_locations)), "_mlir_libs").glob("*.so*"))
        found += [f"{file.name}:{file.stat().st_size}" for file in files]
    return " ".join(found)


def assemble(ptx: str, target: Target, span: Span) -> Assembled:
    """Runs ptxas rather than nvJitLink, which builds relocatable code and then drops `setmaxnreg`."""
    found = _assemble(ptx, target.least_ptx, target, span)
    # Left to guess, ptxas may spill a few registers to fit one more block on an SM, though the kernel fits.
    if ".minnctapersm" not in ptx and any(warning.code is Code.SPILL for warning in found.warnings):
        return _assemble(ptx, _versions(r"\.version", found.assembly)[0], target, span, "--minnctapersm=1")
    return found


def _assemble(ptx: str, version: Version, target: Target, span: Span, *flags: str) -> Assembled:
    """A driver refuses PTX that is newer than itself, so `version` is raised only as far as ptxas asks.

    ptxas refuses an instruction that is too new as soon as it has parsed it, so a try that fails is quick.
    """
    ptx = re.sub(r"(?m)^\.version \S+", f".version {dotted(version)}", ptx, count=1)
    cubin, log = _run_ptxas(ptx, f"-arch={target.name}", *flags)
    if cubin is None:
        named = sorted(_versions(r"requires PTX ISA \.version", log))[-1:]
        if "kernel.ptx, line" in log and (later := [x for x in named + _PTX_VERSIONS if x > version]):
            return _assemble(ptx, later[0], target, span, *flags)
        lines = [line for line in log.splitlines() if not line.startswith("ptxas info")][:8]
        advice = "check any `inline_ptx`; otherwise this is a bug in Tilewright"
        raise error(Code.ASSEMBLER, "ptxas rejected the kernel", span, notes=["\n".join(lines)], help=advice)
    used, warnings = re.search(r"Used (\d+) registers", log), warnings_in(log, span)
    if b"__cuda_syscall_cp_async_bulk" in cubin and "Advisory" not in log:  # ptxas mentions only multicasts.
        warnings.append(Diagnostic(Code.SERIALIZED, _DRIVER_CALL, Label(span)))
    return Assembled(ptx, cubin, int(used[1]) if used else 0, tuple(warnings), _spilled_bytes(log))


def _run_ptxas(ptx: str, *flags: str) -> tuple[bytes | None, str]:
    """Returns the cubin (None if ptxas refused the kernel) and the log. A system failure is no `CompileError`."""
    command = [str(ptxas()), "-v", "-lineinfo", *flags, "kernel.ptx", "-o", "kernel.cubin"]
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            done = _run(command, folder)
            cubin = None if done.returncode else Path(folder, "kernel.cubin").read_bytes()
    except OSError as failure:
        raise _no_room(failure.strerror or str(failure)) from None
    if refusal := _CANNOT_WRITE.search(done.stderr):
        raise _no_room(refusal[0])
    if done.returncode == -signal.SIGXFSZ or (cubin is not None and not _is_whole(cubin)):
        raise _no_room("the cubin was cut short")
    if -done.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        raise Error(f"ptxas was stopped by {signal.Signals(-done.returncode).name} before it had assembled the kernel")
    return cubin, done.stderr


def _run(command: list[str], folder: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as failure:
        raise Error(f"{command[0]} cannot be run: {failure.strerror}") from None


def _no_room(reason: str) -> Error:
    where = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
    return Error(
        f"the assembler's temporary files cannot be written{where} ({reason}); "
        "if the disk is full, free some space or set TMPDIR to a folder on another"
    )


def _is_whole(cubin: bytes) -> bool:
    """On a full disk, ptxas 13.0 writes what fits and exits with 0. A cubin ends with its ELF tables of headers."""
    if len(cubin) < _ELF_HEADER.size:
        return False
    segments_at, sections_at, segment_bytes, segments, section_bytes, sections = _ELF_HEADER.unpack_from(cubin)
    return len(cubin) >= max(segments_at + segments * segment_bytes, sections_at + sections * section_bytes)


def _spilled_bytes(log: str) -> int:
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0)


def warnings_in(log: str, span: Span) -> list[Diagnostic]:
    """Finds the spills and performance advisories in the log. ptxas exits with 0 after all of these."""
    advice = "use smaller tiles or more warps; if you wrote roles, one of them may need more `registers=`"
    found = spill_warnings(_spilled_bytes(log), span, advice)
    for code, text in dict(re.findall(r"\((C75\d\d)\) (.*)", log)).items():
        note = f"ptxas says ({code}): {re.sub(r' in (the )?function .*', '', text)}"
        message = _IGNORED if "setmaxnreg" in text else _SERIALIZED if re.search("(?i)gmma", text) else _ADVISED
        found.append(Diagnostic(Code.SERIALIZED, message, Label(span), notes=(note,)))
    for text in dict.fromkeys(re.findall(r"(?<!\(C75\d\d\) )(?:Advisory|Potential Performance Loss): (.*)", log)):
        found.append(Diagnostic(Code.SERIALIZED, _ADVISED, Label(span), notes=(f"ptxas says: {text}",)))
    return found
