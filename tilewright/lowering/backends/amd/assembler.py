"""Turns LLVM IR into assembly and a code object, with llvmlite's LLVM and Zig's copy of lld."""

from __future__ import annotations

import importlib.metadata
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.lang.errors import Error
from tilewright.lang.interrupts import import_whole
from tilewright.lang.source import Span
from tilewright.lowering.backends.common.assembled import Assembled, spill_warnings
from tilewright.targets import Target

PACKAGES = ("llvmlite", "msgpack", "ziglang")
LLVMLITE_RELEASE = "0.50"
"""It has LLVM 22, which reads MLIR's output, and whose faults the back end works around."""
_INSTALL = "run `pip install 'tilewright[amd]'`"
_TRIPLE = "amdgcn-amd-amdhsa"
_VERSION_FLAG = '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
"""LLVM's default is version 6, which ROCm loads only from 6.3 on."""
_NOTE_OWNER, _NOTE_HEADER = b"AMDGPU\0\0", struct.Struct("<III")


@cache
def toolchain_version() -> str:
    """A string that changes whenever one of the packages does. It is found without importing any."""
    try:
        versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    except importlib.metadata.PackageNotFoundError as error:
        raise Error(f"building for an AMD GPU needs {error.name}; {_INSTALL}") from None
    if not versions["llvmlite"].startswith(f"{LLVMLITE_RELEASE}."):
        raise Error(
            f"building for an AMD GPU needs llvmlite {LLVMLITE_RELEASE}, not {versions['llvmlite']}; {_INSTALL}"
        )
    return repr(versions)


def assemble(text: str, target: Target, unrolls: bool, span: Span) -> Assembled:
    """Leaves the assembly empty. LLVM would generate all the code a second time for it, and a launch needs none."""
    machine, module = _optimized(text, target, unrolls)
    code = _link(machine.emit_object(module))
    notes = metadata(code)
    # Scalar registers spill into the lanes of a vector one. LLVM then still reserves memory, which nothing uses.
    spilled = notes[".private_segment_fixed_size"] if notes[".vgpr_spill_count"] else 0
    warnings = spill_warnings(spilled, span, "use smaller tiles or more warps")
    return Assembled("", code, notes[".vgpr_count"], tuple(warnings), spilled)


def assembly_of(text: str, target: Target, unrolls: bool) -> str:
    machine, module = _optimized(text, target, unrolls)
    return machine.emit_assembly(module)


def _optimized(text: str, target: Target, unrolls: bool) -> tuple[Any, Any]:
    llvm = import_whole("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(
        target.name, opt=3, reloc="pic", codemodel="default"
    )
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\ntarget triple = "{_TRIPLE}"\n{text}')
    module.link_in(llvm.parse_assembly(_VERSION_FLAG))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_unrolling = unrolls
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return machine, module


def _link(relocatable: bytes) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            Path(folder, "kernel.o").write_bytes(relocatable)
            command = [
                sys.executable,
                "-m",
                "ziglang",
                "ld.lld",
                "-shared",
                "-z",
                "defs",
                "kernel.o",
                "-o",
                "kernel.hsaco",
            ]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise Error(f"lld could not link the kernel: {done.stderr.strip()}")
            return Path(folder, "kernel.hsaco").read_bytes()
    except OSError as failure:
        raise Error(f"the linker's temporary files cannot be written ({failure.strerror}); see to TMPDIR") from None


def metadata(code: bytes) -> dict[str, Any]:
    """What a code object's note says of its kernel (LLVM's AMDGPU guide, "Code Object V5 Metadata")."""
    owner = code.index(_NOTE_OWNER)
    _, size, _ = _NOTE_HEADER.unpack_from(code, owner - _NOTE_HEADER.size)
    start = owner + len(_NOTE_OWNER)
    return import_whole("msgpack").unpackb(code[start : start + size])["amdhsa.kernels"][0]
