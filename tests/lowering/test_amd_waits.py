"""The waits in AMD's final assembly. No emulator models them, and LLVM drops some that it should keep."""

import re

import pytest
from cases import EXAMPLES
from sampling import THOROUGH

import tilewright as tw
from tilewright.targets import amd

CHIPS = [chip.name for chip in amd.CHIPS if THOROUGH or chip.name != "gfx950"]
BARRIER = r"s_barrier(_signal|$)"
LDS = r"ds_(read|write|load|store)", r"lgkmcnt\(0\)|dscnt 0x0$"
LOADS = r"(buffer|global)_load", r"vmcnt\(0\)|s_wait_loadcnt\w* 0x0$"
"""What starts an access, and what waits for all of its kind."""


def stores_on(chip):
    wait = {"gfx1100": r"vscnt null, 0x0$", "gfx1201": r"s_wait_storecnt\w* 0x0$"}.get(chip, r"vmcnt\(0\)")
    return r"(buffer|global)_(store|wb)", wait


def is_in_flight(assembly, kind, at):
    """Whether some path reaches such an instruction from an access of that kind, with no wait between them."""
    lines = [line.partition(";")[0].strip() for line in assembly.splitlines()]
    assert any(re.match(kind[0], line) for line in lines) and any(re.match(at, line) for line in lines)
    seen, paths = set(), [number + 1 for number, line in enumerate(lines) if re.match(kind[0], line)]
    while paths:
        if (number := paths.pop()) in seen or re.search(kind[1], line := lines[number]) or line == "s_endpgm":
            continue
        if re.match(at, line):
            return True
        seen.add(number)
        paths += [lines.index(f"{line.split()[1]}:")] if re.match("s_c?branch", line) else []
        paths += [] if line.startswith("s_branch") else [number + 1]
    return False


def assembly_of(chip, *lines):
    head = "kernel k(y: &mut f32[N, 256], flags: &mut f32[N], at: &i32[1]):\n    launch grid=1\n"
    return tw.compile(head + "".join(f"    {line}\n" for line in lines), target=chip).k.build().asm


@pytest.mark.parametrize("chip", CHIPS)
def test_lds_is_awaited_at_a_barrier_at_the_top_of_a_loop(chip):
    assembly = tw.load(EXAMPLES / "matmul.tile", target=chip).matmul.build(T="f16", BM=64, BN=64).asm
    assert not is_in_flight(assembly, LDS, BARRIER)
    assert is_in_flight(re.sub(r".*(lgkmcnt|dscnt).*", "", assembly), LDS, BARRIER)


@pytest.mark.parametrize("chip", ["gfx1100", "gfx1201"])
def test_rdna_awaits_global_memory_at_a_barrier_that_orders_it(chip):
    assembly = assembly_of(chip, "for i in range(1, N):", "    store(y[i, :], load(y[i - 1, 255 - arange(256)]) + 1)")
    assert not any(is_in_flight(assembly, kind, BARRIER) for kind in (stores_on(chip), LOADS))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("update", ["atomic_exchange", "atomic_max"])
def test_a_release_awaits_the_stores_and_the_write_back(chip, update):
    release = f'    {update}(flags[load(at[0]) + i], 1, order="release")'
    assembly = assembly_of(chip, "for i in range(N):", release, "    store(y[i, :], full(f32[256], 1))")
    assert not is_in_flight(assembly, stores_on(chip), "global_atomic")


@pytest.mark.parametrize("chip", CHIPS[:2])
def test_a_volatile_load_stays_in_its_loop(chip):
    assembly = assembly_of(chip, 'while load(at[0], cache="cv") == 0:', "    pass", "store(flags[0], 1)")
    loops = re.findall(r"(?ms)^(\.LBB\w+):(.*?)s_c?branch\w* \1$", assembly)
    assert any("_load_" in body for _, body in loops)
