"""The launcher's declarations against HIP's headers, and what must hold in a process that has HIP or lacks a part.

`ROCM_PATH` names the folder with `include/hip` and `lib/libamdhip64.so`.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import skips
from cases import EXAMPLES

from tilewright.runtime.devices.hip import api, inventory

STRUCTS = api.hipDeviceProp_tR0600, api.hipMemPoolProps, api.hipMemLocation
HEADER = "#define __HIP_PLATFORM_AMD__\n#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n"
ON_THE_HOST = f"""
import sys, numpy as np, tilewright as tw
x = np.arange(1 << 20, dtype="f4")
add = tw.load({str(EXAMPLES / "add.tile")!r}, target="sm_80").add
assert (add(x, x) == 2 * x).all() and add.build().cubin
assert "mlir" not in sys.modules and "/libLLVM.so\\n" not in open("/proc/self/maps").read()
"""


def is_like(value, kind):
    """GCC's classes of types are 5 for a pointer and 8 for a float."""
    is_pointer = kind in (ctypes.c_void_p, ctypes.c_char_p) or hasattr(kind, "contents")
    group = f"__builtin_classify_type({value})"
    claim = f"sizeof({value}) == {ctypes.sizeof(kind)} && ({group} == 5) == {is_pointer:d}"
    claim += f" && ({group} == 8) == {kind is ctypes.c_float:d}"
    return f"{claim} && {is_like(f'*{value}', kind._type_)}" if hasattr(kind, "contents") else claim


def constants_and_structs():
    yield " || ".join(f"HIP_VERSION_MAJOR == {major}" for major in api.MAJOR_VERSIONS)
    yield "HIP_VERSION / 100000 == HIP_VERSION_MAJOR * 100 + HIP_VERSION_MINOR && hipStreamCaptureStatusNone == 0"
    yield from (f"{name} == {x}" for name, x in vars(api).items() if name.startswith("hip") and type(x) is int)
    for struct in STRUCTS:
        yield f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}"
        for name in (name for name, _ in struct._fields_ if name[0] != "_"):
            yield f"offsetof({struct.__name__}, {name}) == {getattr(struct, name).offset}"
            yield f"sizeof((({struct.__name__} *)0)->{name}) == {getattr(struct, name).size}"


def asserted(claims):
    return "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)


def signature_check(name, declarations):
    """A function with the header's own parameters, whose body compares each with ours."""
    listed = re.search(rf"\b{name}\s*\(([^)]*)\)\s*;", declarations)[1]
    names = [x for x in re.findall(r"(\w+)\s*(?:,|$)", listed) if x != "void"]
    claims = [is_like(*pair) for pair in zip(names, api.FUNCTIONS[name], strict=True)]
    claims.append(is_like(f"{name}({', '.join(names)})", api.result_type(name)))
    return f"void check_{name}({listed}) {{\n{asserted(claims)}}}\n"


def python(code, **variables):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_declarations_agree_with_the_headers():
    if not ((folder := Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")) / "hip/hip_runtime_api.h").exists():
        pytest.skip(skips.NO_HIP)

    def gcc(text, flag):
        done = subprocess.run(["gcc", flag, f"-I{folder}", "-xc", "-"], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    declarations = gcc(HEADER, "-E")
    checks = "".join(signature_check(name, declarations) for name in api.FUNCTIONS)
    gcc(HEADER + asserted(constants_and_structs()) + checks, "-fsyntax-only")


def test_the_real_library_has_every_function_and_leaves_room_for_the_cpu(tmp_path):
    if not inventory.library_path():
        pytest.skip(skips.NO_HIP)
    start = "from tilewright.runtime.devices.hip import driver; driver.device_count()"
    python(start + ON_THE_HOST, TILEWRIGHT_CACHE=str(tmp_path))


def test_where_hip_may_come_no_llvm_of_mlir_is_loaded(tmp_path):
    (tmp_path / "_rocm_sdk_core/lib").mkdir(parents=True), (tmp_path / "_rocm_sdk_core/lib/libamdhip64.so.7").touch()
    python(f"import sys; sys.path.append({str(tmp_path)!r})" + ON_THE_HOST, TILEWRIGHT_THREADS="2")


def test_only_building_needs_the_extra():
    code = f"""
import importlib.metadata as m, sys
from click.testing import CliRunner
from tilewright.tools.cli import tile
sys.modules.update(llvmlite=None, msgpack=None, ziglang=None)
m.version = lambda name, version=m.version: version("absent" if sys.modules.get(name, 1) is None else name)
for words in ("check", "explain", "run --simulate", "build"):
    done = CliRunner().invoke(tile, [*words.split(), {str(EXAMPLES / "add.tile")!r}, "--target", "gfx942"])
    assert bool(done.exit_code) == (words == "build"), done.output
print(done.output)
"""
    assert "pip install 'tilewright[amd]'" in python(code)
