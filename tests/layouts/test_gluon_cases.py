"""Answers recorded from Gluon. The data is not part of the project: set TILEWRIGHT_LAYOUT_CASES to its file."""

import json
import os
from pathlib import Path

import pytest
import skips
from layouts.generated import NVIDIA_BANKS

from tilewright.layouts import specs
from tilewright.layouts.conversion import is_trivial
from tilewright.layouts.instructions.nvidia.tmem_access import register_layout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError
from tilewright.layouts.shared_access import bank_conflicts
from tilewright.layouts.tensor_memory import TmemWindow

BESIDE = Path(__file__).parents[3] / "shared" / "layout-cases" / "layouts.jsonl"
FILE = Path(os.environ.get("TILEWRIGHT_LAYOUT_CASES", BESIDE))
CASES = [json.loads(line) for line in FILE.read_text().splitlines()] if FILE.exists() else []
pytestmark = pytest.mark.skipif(not CASES, reason=skips.NO_GLUON_CASES)


def cases(kind):
    return [case for case in CASES if case["kind"] == kind]


def frozen(item):
    if isinstance(item, dict):
        ((name, arguments),) = item.items()
        name = {"slice": "sliced", "mma": "mma_layout", "tmem": "tmem_layout"}.get(name, name)
        return specs.CONSTRUCTORS[name](**{key: frozen(value) for key, value in arguments.items()})
    return tuple(map(frozen, item)) if isinstance(item, list) else item


def bound(case, key="layout"):
    return frozen(case[key]).bind(tuple(case["shape"]))


def expected(case, shape):
    bases = {name: frozen(found) for name, found in case["expect"].items()}
    return RegisterLayout(tuple(shape), tuple(filter(any, bases["register"])), bases["lane"], bases["warp"])


def test_bases():
    for case in cases("bases"):
        assert bound(case) == expected(case, case["shape"]), case


def test_shared_bases():
    for case in cases("shared_bases"):
        assert tuple(bound(case).bases()) == frozen(case["expect"]["offset"]), case


def test_trivial_conversions():
    for case in cases("trivial"):
        source, destination = bound(case, "src").canonical(), bound(case, "dst").canonical()
        assert (source.threads == destination.threads) == case["expect"], case
        assert is_trivial(source, destination) >= case["expect"], case


def test_bank_conflicts():
    for case in cases("bank_conflicts"):
        assert (
            bank_conflicts(bound(case), bound(case, "shared"), case["element_bits"] // 8, NVIDIA_BANKS)
            == case["expect"]
        ), case


def test_op_results():
    for case in cases("op_result"):
        layout, shape, arguments = bound(case), tuple(case["result_shape"]), case["args"]
        match case["op"]:
            case "permute":
                result = layout.permuted(arguments["order"])
            case "reshape" | "expand_dims":
                result = layout.reshaped(shape)
            case "reduce":
                result = layout.reduced(arguments["axis"])
            case "split":
                result = layout.reduced(len(shape))
            case "join":
                result = RegisterLayout.from_threads(shape, [(*basis, 0) for basis in layout.threads], layout.lanes)
        assert result.canonical() == expected(case, shape).canonical(), case


def test_tmem_registers():
    assert cases("tmem_registers")
    for case in cases("tmem_registers"):
        try:
            window = TmemWindow.whole(frozen(case["layout"]).bind(tuple(case["shape"]), case["element_bits"] // 8))
            found = register_layout(window, case["num_warps"], case["variant"])
        except LayoutError:
            found = None
        assert found == (case["expect"] and expected(case, case["shape"])), case
