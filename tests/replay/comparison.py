"""Whether two texts of PTX or LLVM IR are the same code, and what each costs."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

from tilewright.lowering.backends.nvidia.assembler import ptxas

_LINE_INFO = re.compile(r"\s*(\.loc\b|\.file\b|\$L__tmp\d+:|//|;|$)")
_SASS_INSTRUCTION_BYTES = 16


def without_names(code):
    """Without comments, source positions and the kernel's own name, none of which changes the machine code."""
    if entry := re.search(r"\.entry (\w+)\(", code):
        code = re.sub(rf"\b{entry[1]}(?=\b|_param_)", "kernel", code)
    return "\n".join(line for line in code.splitlines() if not _LINE_INFO.match(line))


def differing(old, new):
    """The names of the builds whose code differs, or that only one side has."""
    names = dict.fromkeys([*old, *new])
    return [x for x in names if x not in old or x not in new or without_names(old[x]) != without_names(new[x])]


def cost(code):
    """Both sides go through the same ptxas, so a difference here is a difference in the PTX."""
    if code is None or code.startswith("refused"):
        return code or "absent"
    lines = without_names(code).splitlines()
    if not (target := re.search(r"(?m)^\.target (\w+)", code)):
        return f"{sum(line.startswith('  ') for line in lines):,} LLVM instructions"
    cubin, log = _assemble(code, target[1])
    if cubin is None:
        return f"ptxas rejects it: {log.splitlines()[0]}"
    registers, spilled = (int(re.search(x, log)[1]) for x in (r"Used (\d+) registers", r"(\d+) bytes spill stores"))
    in_ptx = sum(line.rstrip().endswith(";") and not line.lstrip().startswith(".") for line in lines)
    in_sass = _text_bytes(cubin) // _SASS_INSTRUCTION_BYTES
    return f"{registers} registers, {spilled:,} bytes spilled, {in_ptx:,} PTX and {in_sass:,} SASS instructions"


def _assemble(ptx, target):
    """As the compiler does, it asks for one block an SM where ptxas would otherwise spill to fit more."""
    ptx = re.sub(r"(?m)^\.version \S+", ".version 8.7", ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        for flags in ([], ["--minnctapersm=1"]):
            command = [ptxas(), "-v", f"-arch={target}", *flags, "kernel.ptx", "-o", "kernel.cubin"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                return None, done.stderr
            if ".minnctapersm" in ptx or " 0 bytes spill stores" in done.stderr:
                break
        return Path(folder, "kernel.cubin").read_bytes(), done.stderr


def _text_bytes(cubin):
    """The size of the executable sections of a 64-bit ELF file."""
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = [struct.unpack_from("<8xQ16xQ", cubin, table + at * entry_bytes) for at in range(entries)]
    return sum(size for flags, size in sections if flags & 4)
