"""`Target` is the one place for a chip's numbers, and the compiler reads them from there."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.layouts.shapes import LayoutError
from tilewright.layouts.specs import Blocked, MmaLayout
from tilewright.lowering.schedule.mma_selection import suits_tensor_cores
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import F16, F32
from tilewright.semantic.ir.ops import Dot
from tilewright.semantic.ir.types import Tile
from tilewright.targets import TARGETS, Target
from tilewright.targets.target import MmaShape

PACKAGE = Path(tw.__file__).parent
GENERIC = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py") if "targets" not in path.parts}
FORMER_GLOBALS = "LANES LANE_BITS WARP_SIZE BANKS BANK_BYTES LINE_BYTES SECTOR_BYTES BARRIER_BYTES REGISTER_STEP"


def test_no_module_holds_a_number_of_the_chip_as_a_global():
    names = "|".join([*FORMER_GLOBALS.split(), *(field.name.upper() for field in fields(Target)[4:])])
    defined = re.compile(rf"^(?:\w+, )*_?({names})\b[\w, ]*[:=]", re.MULTILINE)
    assert not [(path.name, name) for path, text in GENERIC.items() for name in defined.findall(text)]


def test_every_field_is_read():
    text = "".join(GENERIC.values())
    unread = {each.name for each in fields(Target) if f".{each.name}" not in text}
    assert unread <= {"features", "chosen_for"}, "only `targets/` itself reads these two"


def test_a_layout_is_held_to_the_lanes_of_the_chip():
    wide = Blocked((2,), (64,), (2,), (0,))
    wide.check_lanes(64)
    assert (wide.bind((256,)).lanes, wide.bind((256,)).warps) == (64, 2)
    with pytest.raises(tw.CompileError, match="makes 64 lanes; a warp has 32"):
        tw.bank_conflicts(str(wide), "swizzled(1, 1, 1, [0])", [256], 32, target="sm_90a")
    with pytest.raises(tw.CompileError, match="makes 16 lanes; a warp has 32"):
        tw.layout("blocked([2], [16], [2], [0])")
    with pytest.raises(LayoutError, match="has 32 lanes; a warp has 64"):
        MmaLayout(2, (1, 1), (16, 8)).check_lanes(64)


def test_dot_follows_the_mma_shape_of_the_target():
    dot = Dot(*(Value(Tile(F16, (16, 16))) for _ in range(2)), Value(Tile(F32, (16, 16))), span=None)
    assert suits_tensor_cores(dot, TARGETS["sm_80"])
    assert not suits_tensor_cores(dot, replace(TARGETS["sm_80"], warp_mma=MmaShape(32, 32, 16)))
